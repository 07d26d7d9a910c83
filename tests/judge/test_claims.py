"""A report claims only what was judged, and says all that was found."""

import pytest
import torch

import kimi_ref
from kimi_ref.parity.dumps.inputs import INPUTS
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.edits import change_input, change_output
from tests.judge.runs import LAYER, ids, model, only


def faulty(release, mistake, precision="float32", taps="standard", **options):
    port = kimi_ref.plant(model(release, precision), mistake, **options)
    return kimi_ref.trace(port, taps, input_ids=ids())


def test_a_missing_prefix_and_the_other_name_of_the_moe_are_inferred():
    dump = {
        name.removeprefix("language_model.").replace("block_sparse_moe", "mlp"): value
        for name, value in faulty("kimi-k3", "mla-gate-silu").items()
    }
    report = kimi_ref.diff(model(), dump, diagnose=False)
    assert (report.first_failure, report.unrecognised) == ("model.layers.3.self_attn", {})


def test_unread_layers_leave_no_pass():
    embedding = "language_model.model.embed_tokens"
    dump = faulty("kimi-k3", "mla-gate-silu", taps=[embedding, LAYER("?")])
    theirs = {name.replace(LAYER(""), "blk.out."): value for name, value in dump.items()}
    report = kimi_ref.diff(model(), theirs)
    assert report.verdict == "inconclusive" and "no layer was judged" in report.doubt
    assert "blk.out.{0-4}" in report.summary()
    assert kimi_ref.diff(model(), theirs, partial=True).verdict == "inconclusive"
    assert kimi_ref.diff(model(), only(dump, embedding), partial=True).verdict == "pass"


def test_names_that_are_set_aside_are_counted_in_one_line():
    dump = kimi_ref.trace(model("kimi-k2", "float32"), input_ids=ids())
    extra = {f"scratch.{n}.buffer": torch.zeros(3) for n in range(100)}
    report = kimi_ref.diff(model("kimi-k2"), dump | extra, names={"scratch.{n}.buffer": None})
    assert len(report.set_aside) == 100 and "100 set aside" in report.summary().splitlines()[0]
    assert report.summary().count("scratch") == 1 and "scratch.{0-99}.buffer" in report.summary()


def test_a_failure_after_untapped_layers_names_them_all():
    dump = faulty("kimi-k2", "mla-rope-dropped", at="model.layers.1")
    kept = {n: x for n, x in dump.items() if not n.startswith("model.layers.1")}
    report = kimi_ref.diff(model("kimi-k2"), kept, diagnose=False)
    assert report.summary().splitlines()[0] == (
        "FAIL at model.layers.2.input_layernorm, which answers for layers 1-2"
    )


@pytest.mark.parametrize("bug", ["mla-rope-reversed", "router-bias-in-weights"])
def test_a_tiny_deviation_does_not_mask_a_real_bug(bug):
    port = kimi_ref.plant(model("kimi-k2", "float32"), "mla-latent-eps", value=1e-4)
    dump = kimi_ref.trace(kimi_ref.plant(port, bug, at="model.layers.2"), input_ids=ids())
    report = kimi_ref.diff(model("kimi-k2"), dump)
    assert (report.first_failure, report.diagnosis) == (
        "model.layers.0.self_attn",
        ["mla-latent-eps"],
    )
    assert [failure.explanations[0].name for failure in report.failures] == [bug, "mla-latent-eps"]
    (option,) = report.failures[1].passes_with
    assert float(option.removeprefix("--set latent_eps=")) == pytest.approx(1e-4, rel=2e-3)
    assert report.summary().index(bug) < report.summary().index("mla-latent-eps")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_norm_over_n_minus_1_is_not_called_an_eps(precision):
    port = copy_of(model("kimi-k2", precision))
    for norm in (
        port.decoder.layers[0].self_attn.get_submodule(f"{x}_a_layernorm") for x in ("q", "kv")
    ):
        change_output(norm, lambda x: x * (1 - 1 / x.shape[-1]) ** 0.5)
    report = kimi_ref.diff(model("kimi-k2"), kimi_ref.trace(port, input_ids=ids()))
    assert report.first_failure == "model.layers.0.self_attn"
    assert "mla-latent-eps" not in report.diagnosis


def test_without_diagnosis_no_mistake_is_ruled_out():
    report = kimi_ref.diff(model("kimi-k2"), faulty("kimi-k2", "mla-rope-dropped"), diagnose=False)
    assert report.verdict == "fail" and "mistake" not in str(report)


def test_an_fp8_cache_is_told_to_declare_it():
    port = copy_of(model("kimi-k2", "float32"))
    for layer in port.decoder.layers:
        change_input(layer.self_attn.store_latent, lambda x: x.to(torch.float8_e4m3fn).float())
    report = kimi_ref.diff(model("kimi-k2"), kimi_ref.trace(port, input_ids=ids()))
    assert report.failures[0].passes_with[0] == "--declare fp8-kv-cache"


def test_no_declaration_is_offered_to_hide_a_wrong_head():
    port, gains = copy_of(model("kimi-k2", "bfloat16")), torch.tensor([1, 1.2, 1])
    change_input(
        port.decoder.layers[1].self_attn.o_proj, lambda x: (x * gains.repeat_interleave(20)).to(x)
    )
    (failure,) = kimi_ref.diff(model("kimi-k2"), kimi_ref.trace(port, input_ids=ids())).failures
    assert failure.passes_with == () and "only in head 1 of 3" in failure.pattern


def test_edits_to_a_16_bit_model_are_judged():
    edited = kimi_ref.load("kimi-k2-tiny", torch.bfloat16)
    before = kimi_ref.trace(edited, input_ids=ids())
    edited.decoder.layers[1].self_attn.o_proj.weight.mul_(2)
    assert kimi_ref.diff(edited, before, diagnose=False).first_failure == "model.layers.1.self_attn"


def test_flat_taps_are_shaped_and_a_wrong_size_is_named():
    dump = kimi_ref.trace(model("kimi-k3.1", "float32"), input_ids=ids())
    flat = {name: x if name in INPUTS else x.flatten() for name, x in dump.items()}
    assert kimi_ref.diff(model("kimi-k3.1"), flat).verdict == "pass"
    with pytest.raises(kimi_ref.InputError, match="logits: holds 6,143 values"):
        kimi_ref.diff(model("kimi-k3.1"), flat | {"logits": flat["logits"][1:]})
