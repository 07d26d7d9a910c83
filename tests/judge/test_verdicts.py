"""Budgets, subsets of taps, steps and padding."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kimi_ref
from kimi_ref.parity.arithmetic.declarations import to_tf32
from kimi_ref.parity.dumps.inputs import INPUTS
from kimi_ref.parity.mistakes import plant
from kimi_ref.parity.probes.combined import probing_inputs
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.edits import change_input, find, replace_forward, replace_weight
from kimi_ref.presets import RELEASES
from kimi_ref.testing import presets
from tests.judge.runs import LAYER, ids, model, only, probed


def judge(dump, release="kimi-k3", **options):
    return kimi_ref.diff(model(release), dump, diagnose=False, **options)


@pytest.mark.parametrize("release", RELEASES)
def test_the_probing_set_reaches_the_whole_model(release):
    report = judge(probed(release, "bfloat16"), release)
    assert (report.verdict, report.part) == ("pass", None)


def test_short_inputs_are_told_what_they_left_idle():
    idle = " ".join(judge(kimi_ref.trace(model("kimi-k3.1"), input_ids=ids(8)), "kimi-k3.1").idle)
    assert all(word in idle for word in ("vision", "chunks", "key selection", "cache"))
    assert "YaRN" in " ".join(
        judge(kimi_ref.trace(model("kimi-k2"), input_ids=ids(2)), "kimi-k2").idle
    )


@given(presets(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_honest_runs_of_drawn_configs_pass(preset, dtype):
    port = kimi_ref.load(preset, dtype)
    inputs = {"input_ids": ids(9, 2) % preset.config.text.vocab_size}
    report = kimi_ref.diff(kimi_ref.load(preset), kimi_ref.trace(port, **inputs), diagnose=False)
    assert report.verdict == "pass", report


@given(st.data())
def test_one_token_of_one_float32_tap_scaled_by_a_thousandth_fails(data):
    dump = kimi_ref.trace(model("kimi-k2", "float32"), "all", input_ids=ids(6))
    floats = [n for n, value in dump.items() if n not in INPUTS and value.is_floating_point()]
    name, token = data.draw(st.sampled_from(floats)), data.draw(st.integers(0, 5))
    dump[name].view(6, -1)[token] *= 1.001
    assert judge(dump, "kimi-k2").first_failure == name


@given(st.data())
def test_no_subset_of_an_honest_run_fails(data):
    precision = data.draw(st.sampled_from(["float32", "bfloat16"]))
    dump = kimi_ref.trace(model("kimi-k3.1", precision), "all", input_ids=ids(16))
    taps = data.draw(st.sets(st.sampled_from(list(dump)[1:]), max_size=12))
    report = judge(only(dump, "logits", *taps), "kimi-k3.1")
    assert report.verdict == "pass" if precision == "float32" else report.verdict != "fail", report


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("tap", ["vision_tower", f"{LAYER(1)}.self_attn", LAYER(1), "logits"])
def test_a_value_that_is_not_finite_fails_at_its_tap(tap, poison):
    dump = probed("kimi-k2.5", "bfloat16")
    dump[tap].view(-1)[7] = poison
    assert judge(dump, "kimi-k2.5").first_failure == tap


def test_padded_rows_may_hold_anything():
    dump = probed("kimi-linear")
    for name, value in dump.items():
        if name not in INPUTS:
            rows = value.view(dump["attention_mask"].numel(), -1)
            rows[dump["attention_mask"].flatten() == 0] = (
                torch.nan if value.is_floating_point() else -7
            )
    assert judge(dump, "kimi-linear").verdict == "pass"


def test_sparse_bfloat16_is_inconclusive_until_the_listed_taps_are_added():
    dump = probed("kimi-k3", "bfloat16")
    report = judge(only(dump, "logits"))
    assert (report.verdict, report.first_failure) == ("inconclusive", None)
    assert judge(only(dump, "logits", *report.taps_to_add)).verdict == "pass"


def test_last_token_logits_are_judged():
    inputs = {"input_ids": ids(), "logit_positions": torch.tensor([-1])}
    port = model("kimi-k2", "float32")
    assert judge(kimi_ref.trace(port, "logits", **inputs), "kimi-k2").verdict == "pass"
    faulty = kimi_ref.trace(plant(port, "yarn-softmax-scale-dropped"), "logits", **inputs)
    assert judge(faulty, "kimi-k2").first_failure == "logits"


def test_one_layer_is_judged_from_its_input_and_the_report_says_so():
    names = ["model.layers.1.input", "model.layers.1.self_attn", "model.layers.1"]
    dump = kimi_ref.trace(model("kimi-k2", "float32"), names, input_ids=ids())
    del dump["input_ids"]
    report = judge(dump, "kimi-k2")
    assert report.verdict == "pass" and "layer 1" in str(report).splitlines()[0]
    dump["model.layers.1.self_attn"] *= 1.01
    assert judge(dump, "kimi-k2").first_failure == "model.layers.1.self_attn"


def test_a_k3_layer_without_its_finished_blocks_is_refused():
    dump = kimi_ref.trace(
        model("kimi-k3", "float32"), [f"{LAYER(3)}.input", LAYER(3)], input_ids=ids()
    )
    del dump["input_ids"]
    with pytest.raises(kimi_ref.InputError, match="earlier block"):
        judge(dump)


@pytest.mark.parametrize("part", [{"layers": "3"}, {"layers": "0,4"}, {"only": "vision"}])
def test_a_part_is_traced_and_judged_on_its_own(part):
    port = kimi_ref.load("kimi-k3-tiny", torch.float32, **part)
    report = judge(kimi_ref.trace(port, **probing_inputs(port.config)), **part)
    assert report.verdict == "pass" and "only part" in str(report).splitlines()[0]


def test_a_fault_outside_the_part_is_not_charged_to_it():
    port = plant(model("kimi-k3", "float32"), "kda-gate-silu", at=LAYER(1))
    dump = kimi_ref.trace(port, input_ids=ids())
    assert judge(dump, layers="2-4").verdict == "pass"
    assert judge(dump, layers="1").first_failure == f"{LAYER(1)}.self_attn"


def _fp8(x):
    scale = x.abs().max() / 448  # one for the whole tensor, unlike the judge's own imitation
    return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale


def _int8(x):
    blocks = x.unflatten(-1, (-1, 4))
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
    return ((blocks / scale).round() * scale).flatten(-2)


def _fp4(x):
    """NVFP4: groups of 16, with an FP8 scale for each."""
    groups, levels = (
        x.unflatten(-1, (-1, 16 if x.shape[-1] % 16 == 0 else 4)),
        x.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
    )
    scale = _fp8(groups.abs().amax(-1, keepdim=True) / 6).clamp(min=1e-20)
    nearest = ((groups.abs() / scale)[..., None] - levels).abs().argmin(-1)
    return (groups.sign() * levels[nearest] * scale).flatten(-2)


def _bfloat16_router(port):
    for layer in port.decoder.layers[1:]:
        replace_forward(layer.mlp.gate.score, _bfloat16_scores)


def _bfloat16_scores(x, weight):
    return (x.bfloat16() @ weight.bfloat16().T).float().sigmoid()


def _cache_in(rounding, port):
    for layer in port.decoder.layers:
        for store in (layer.self_attn.store_latent, layer.self_attn.store_key):
            change_input(store, rounding)


def _matmuls_in(rounding, port, weights=False):
    for linear in find(port.decoder, torch.nn.Linear):
        change_input(linear, rounding)
        if weights:
            linear.weight = torch.nn.Parameter(rounding(linear.weight.detach()), False)


def _experts_in(rounding, port):
    for layer in port.decoder.layers[1:]:
        change_input(layer.mlp.experts.linear, rounding)


ON_PURPOSE = {
    "fp8-kv-cache": partial(_cache_in, _fp8),
    "fp16-kv-cache": partial(_cache_in, lambda x: x.half().float()),
    "fp8-activations": partial(_matmuls_in, _fp8),
    "int8-activations": partial(_matmuls_in, _int8),
    "fp8-expert-activations": partial(_experts_in, _fp8),
    "int8-expert-activations": partial(_experts_in, _int8),
    "fp4-activations": partial(_matmuls_in, _fp4),
    "fp4-expert-activations": partial(_experts_in, _fp4),
    "bf16-router": _bfloat16_router,
    "tf32": partial(_matmuls_in, to_tf32, weights=True),
}


@pytest.mark.parametrize("what", ON_PURPOSE)
def test_deliberate_rounding_fails_until_it_is_declared(what):
    port = copy_of(model("kimi-k2", "float32"))
    ON_PURPOSE[what](port)
    dump = kimi_ref.trace(port, input_ids=ids())
    assert judge(dump, "kimi-k2").verdict == "fail"
    assert judge(dump, "kimi-k2", declare=what).verdict == "pass"
    faulty = kimi_ref.trace(plant(port, "mla-rope-split-halves"), input_ids=ids())
    assert judge(faulty, "kimi-k2", declare=what).first_failure == "model.layers.0.self_attn"


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("what", ["fp4-activations", "fp4-expert-activations"])
def test_swapped_experts_fail_under_four_bit_activations(what, precision):
    port = copy_of(model("kimi-k2", precision))
    ON_PURPOSE[what](port)
    assert judge(kimi_ref.trace(port, input_ids=ids(64)), "kimi-k2", declare=what).verdict == "pass"
    experts, order = port.decoder.layers[1].mlp.experts, [0, 1, 2, 4, 3, 5, 6, 7, 8, 9]
    for name in ("gate_proj", "up_proj", "down_proj"):
        replace_weight(experts, name, getattr(experts, name)[order])
    report = judge(kimi_ref.trace(port, input_ids=ids(64)), "kimi-k2", declare=what)
    assert report.first_failure == "model.layers.1.mlp"


def test_precision_is_read_off_upcast_taps_or_declared():
    dump = probed("kimi-k2", "float16")
    dump = {n: v.double() if v.is_floating_point() else v for n, v in dump.items()}
    assert judge(dump, "kimi-k2").precision == {"text": "float16"}
    assert judge(dump, "kimi-k2", precision="float32").verdict == "fail"


def ending_in(suffixes, precision, mistake=None):
    port = model("kimi-linear", precision)
    dump = kimi_ref.trace(plant(port, mistake) if mistake else port, "all", input_ids=ids())
    return only(dump, *(name for name in dump if name.endswith(suffixes)))


@pytest.mark.parametrize("suffixes", [".topk_weight", (".topk_idx", ".topk_weight"), ".state"])
def test_taps_that_hide_the_precision_raise_no_false_alarm(suffixes):
    assert judge(ending_in(suffixes, "float32"), "kimi-linear", partial=True).verdict == "pass"
    dump = ending_in(suffixes, "float16")
    report = judge(dump, "kimi-linear")
    assert report.verdict == "inconclusive" and "--precision" in report.summary(), report
    assert judge(dump, "kimi-linear", precision="float32").verdict == "fail"
    whole = ending_in("", "float16")
    added = judge(only(whole, *dump, *report.taps_to_add), "kimi-linear")
    assert added.precision == {"text": "float16"} and added.verdict != "fail", added


def test_what_is_wrong_in_every_precision_fails():
    dump = ending_in(".state", "bfloat16")
    dump[state := "model.layers.0.self_attn.cache.state"] *= 2
    assert judge(dump, "kimi-linear").first_failure == state


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_precision_is_read_off_a_dump_of_inputs(precision):
    report = judge(ending_in(".input", precision), "kimi-linear")
    assert (report.verdict, report.precision) == ("pass", {"text": precision}), report
    assert (
        judge(ending_in(".input", precision, "mla-softmax-scale"), "kimi-linear").verdict == "fail"
    )


def test_an_embedding_does_not_loosen_the_budget():
    dump = ending_in(("layers.0.input", "layers.0.input_layernorm.input", ".state"), "float32")
    dump["model.layers.0.self_attn.cache.state"] *= 1.001
    assert judge(dump, "kimi-linear", partial=True).verdict == "inconclusive"


@pytest.mark.parametrize("layers", [None, "1"])
@pytest.mark.parametrize("copies", [(), ("model.layers.1.input_layernorm.input",)])
def test_a_made_up_16_bit_input_does_not_loosen_the_budget(layers, copies):
    port, state = copy_of(model("kimi-linear", "float32")), "model.layers.1.self_attn.cache.state"
    x = torch.randn(1, 24, 96, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    port.get_submodule("model.layers.1").register_forward_pre_hook(lambda _, a: (x, *a[1:]))
    dump = kimi_ref.trace(port, state, input_ids=ids())
    dump |= dict.fromkeys(["model.layers.1.input", *copies], x)
    if layers is None:
        del dump["input_ids"]
    assert judge(dump, "kimi-linear", layers=layers, partial=True).verdict == "pass"
    dump[state] *= 1.001
    assert judge(dump, "kimi-linear", layers=layers, partial=True).verdict == "inconclusive"
    assert judge(dump, "kimi-linear", layers=layers, precision="float32").first_failure == state


def test_the_halves_may_differ_in_precision():
    port = kimi_ref.load("kimi-k2.5-tiny", torch.float32)
    media = {
        k: v for k, v in probed("kimi-k2.5", "bfloat16").items() if k.startswith(("vis", "mm_"))
    }
    port.projector.register_forward_hook(lambda *_: media["mm_projector"].float())
    report = judge(kimi_ref.trace(port, **probing_inputs(port.config)) | media, "kimi-k2.5")
    assert (report.verdict, report.precision) == ("pass", {"vision": "bfloat16", "text": "float32"})


def test_flattened_taps_int32_ids_and_padded_buffers_are_accepted():
    dump = kimi_ref.trace(model("kimi-k2", "float32"), input_ids=ids())
    flat = {n: v.flatten(0, -2) for n, v in dump.items()} | {"input_ids": ids()[0].int()}
    assert judge(flat, "kimi-k2").verdict == "pass"
    flat["model.layers.0"] = torch.cat([flat["model.layers.0"], torch.ones(8, 160)])
    with pytest.raises(kimi_ref.InputError, match="--padded"):
        judge(flat, "kimi-k2")
    assert judge(flat, "kimi-k2", padded=True).verdict == "pass"


def test_unknown_taps_are_listed_with_the_nearest():
    dump = probed("kimi-k2")
    dump["model.layers.1.self_atn"] = dump.pop("model.layers.1.self_attn")
    report = judge(dump, "kimi-k2")
    assert report.unrecognised["model.layers.1.self_atn"][0] == "model.layers.1.self_attn"
    assert "1 not recognised" in str(report).splitlines()[0]


def test_a_wrong_cache_fails_at_its_own_tap():
    dump = kimi_ref.trace(model("kimi-linear", "float32"), "all", input_ids=ids())
    state = "model.layers.1.self_attn.cache.state"
    assert judge(dump | {state: dump[state].mT}, "kimi-linear").first_failure == state


@pytest.mark.parametrize(
    "call", [kimi_ref.trace, partial(kimi_ref.diff, dump={}), partial(kimi_ref.check, target="pt2")]
)
def test_a_name_in_place_of_the_model_is_refused(call):
    with pytest.raises(kimi_ref.InputError, match=r"what kimi_ref\.load returns, got str"):
        call("kimi-k3-tiny")
