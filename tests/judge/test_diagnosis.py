"""Naming a mistake, fitting its constant, and describing a fault that has no name."""

import pytest
import torch

import kimi_ref
from benchmarks.detection.inputs import traffic_inputs
from benchmarks.detection.trials import (
    GROUPED,
    MODELS,
    faulty_trials,
    honest_trial,
    mistakes_of,
    model_of,
)
from kimi_ref.parity.mistakes import MISTAKES, plant
from kimi_ref.parity.run.copies import copy_of, independent_copy
from kimi_ref.parity.run.edits import change_arguments, change_input, change_output
from tests.judge.runs import LAYER, ids, model, only

# Bugs of public ports, by their number in tests/port-bugs.md.
PUBLIC = {
    1: ("kimi-k3", "kda-a-log-per-channel"),
    2: ("kimi-k3", "kda-decay-clamped-softplus"),
    3: ("kimi-linear", "kda-l2-eps-on-mean"),
    4: ("kimi-linear", "kda-state-transposed-between-chunks"),
    7: ("kimi-linear", "conv-history-of-first-sequence"),
    11: ("kimi-linear", "kda-a-log-not-loaded"),
    12: ("kimi-linear", "kda-padding-enters-state"),
    13: ("kimi-k2", "yarn-softmax-scale-dropped"),
    14: ("kimi-k2", "yarn-beta-fast"),
    15: ("kimi-k2", "mla-rope-dropped"),
    16: ("kimi-k2", "mla-latent-eps"),
    17: ("kimi-k2", "mla-merge-with-base-2-logs"),
    19: ("kimi-k2", "mla-attends-to-padding"),
    20: (GROUPED, "router-groups-ranked-by-best"),
    23: ("kimi-k2", "routed-scale-twice"),
    24: ("kimi-k2", "residual-rescaled"),
    25: ("kimi-k3", "moe-latent-norm-dropped"),
    26: ("kimi-k3", "mix-last-block-overwritten"),
    27: ("kimi-vl", "rope2d-row-and-column-blocks"),
    28: ("kimi-vl", "merge-by-channel"),
    29: ("kimi-vl", "rope2d-theta"),
    30: ("kimi-k2.5", "time-embedding-dropped"),
    33: ("kimi-k2.5", "experts-nibbles-in-gguf-order"),
    45: ("kimi-linear", "kda-decay-along-values"),
}


@pytest.mark.parametrize("row", PUBLIC)
def test_public_bug(row):
    release, mistake = PUBLIC[row]
    in_float32, in_bfloat16 = faulty_trials(release, 0, mistake)
    for outcome in [in_float32] + [in_bfloat16] * in_bfloat16.must_show:
        assert outcome.located and mistake in outcome.diagnosis, outcome


def assert_named(golden, dump, tap, mistake):
    report = kimi_ref.diff(golden, dump)
    assert (report.first_failure, report.diagnosis[:1]) == (tap, [mistake])
    return report


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-linear"])
def test_a_step_of_several_tokens_taken_for_a_new_prompt(release):
    mistake, tokens = "multi-token-step-drops-cache", ids(14)
    steps = {"input_ids": tokens, "step_lengths": torch.tensor([8, 1, 1, 3, 1])}
    logits = kimi_ref.trace(plant(model(release), mistake), "logits", **steps)["logits"]
    prompts = [model(release)(prompt).logits for prompt in tokens.split([10, 4], dim=1)]
    torch.testing.assert_close(logits, torch.cat(prompts, dim=1))
    dump = kimi_ref.trace(plant(model(release, "bfloat16"), mistake), **steps)
    assert_named(model(release), dump, "model.layers.0.self_attn", mistake)


def _share_of(experts, split, rank, ranks):
    """The experts with all that the other ranks hold set to zero."""
    share, axis = independent_copy(experts), {"expert": 0, "tensor": 2}[split]
    size = share.down_proj.shape[axis]
    share.down_proj.transpose(0, axis)[torch.arange(size) * ranks // size != rank] = 0
    return share


@pytest.mark.parametrize(("split", "ranks"), [("tensor", 2), ("expert", 4)])
def test_each_rank_normalises_its_own_share_of_the_experts(split, ranks):
    mistake, at = f"moe-latent-norm-per-{split}-rank", f"{LAYER(1)}.block_sparse_moe"
    moe = model().get_submodule(at)
    x = torch.randn(5, 80, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    given = moe.routed_expert_down_proj(x), *moe.gate(x)
    shares = (_share_of(moe.experts, split, n, ranks)(*given) for n in range(ranks))
    routed = moe.routed_expert_up_proj(sum(map(moe.routed_expert_norm, shares)))
    planted = plant(model(), mistake, value=ranks).get_submodule(at)
    torch.testing.assert_close(planted(x), routed + moe.shared_experts(x))

    port = plant(model(precision="bfloat16"), mistake, value=ranks)
    dump = kimi_ref.trace(port, input_ids=ids(8))
    assert assert_named(model(), dump, at, mistake).explanations[0].constant == ranks


def test_rope_frequencies_in_bfloat16_show_between_distant_positions():
    mistake = "mla-rope-frequencies-in-bfloat16"
    port = plant(model("kimi-k2", "bfloat16"), mistake)
    dump = kimi_ref.trace(port, input_ids=ids(64), position_ids=2000 * torch.arange(64)[None])
    assert_named(model("kimi-k2"), dump, "model.layers.0.self_attn", mistake)


def test_a_hidden_state_that_skipped_the_last_mix():
    mistake, hidden = "final-mix-skipped", "language_model.model.norm.input"
    port, taps = model(precision="bfloat16"), ["*.layers.?", hidden]
    last = LAYER(port.config.text.layers - 1)
    planted = kimi_ref.trace(plant(port, mistake), taps, input_ids=ids(8))
    assert torch.equal(planted[hidden], planted[last])
    # In the public bug only the drafter got that state, and the logits were right.
    dump = kimi_ref.trace(port, input_ids=ids(8))
    assert_named(model(), dump | {hidden: dump[last]}, hidden, mistake)


def _with_strong_decay(precision):
    strong = independent_copy(model("kimi-linear", precision))
    strong.decoder.layers[0].self_attn.A_log.add_(6)
    return strong


def test_a_clamp_on_the_summed_decay_shows_where_decays_are_strong():
    mistake, inputs = "kda-summed-decay-clamped", {"input_ids": ids(40, 2)}
    inputs |= {"attention_mask": torch.arange(40) >= torch.tensor([[0], [7]])}
    inputs |= {"step_lengths": torch.tensor([38, 1, 1])}
    mild = model("kimi-linear")
    planted, right = (kimi_ref.trace(m, "logits", **inputs) for m in (plant(mild, mistake), mild))
    real = inputs["attention_mask"]
    torch.testing.assert_close(planted["logits"][real], right["logits"][real])
    dump = kimi_ref.trace(plant(_with_strong_decay("bfloat16"), mistake), **inputs)
    assert_named(_with_strong_decay("float64"), dump, "model.layers.0.self_attn", mistake)


def test_values_seen_in_ports_are_plausible_and_absurd_ones_are_not():
    sites = {
        mistake.name: site
        for golden in (model(name) for name in ("kimi-k2.5", "kimi-linear", "kimi-k3"))
        for mistake in MISTAKES.values()
        if mistake.constant
        for site in mistake.sites(golden, "", golden.config)[:1]
    }
    assert sites.keys() == {name for name in MISTAKES if MISTAKES[name].constant}
    for name, site in sites.items():
        constant = MISTAKES[name].constant
        assert all(constant.plausible(site, x) for x in constant.wrong_values(site)), name
        assert not any(constant.plausible(site, x) for x in (-1, 1e12, torch.nan)), name
    assert not MISTAKES["mla-latent-eps"].constant.plausible(sites["mla-latent-eps"], 0.021)


def _with_router_bias(name, precision, change):
    port = copy_of(model_of(name, 0, precision))
    for router in (layer.mlp.gate for layer in port.decoder.layers[1:]):
        bias = change(router.e_score_correction_bias)
        router.e_score_correction_bias = torch.nn.Parameter(bias, False)
    return port


@pytest.mark.parametrize(
    ("mistake", "shift"),
    [("router-excluded-score-zero", -2), ("router-bias-rounded-to-bfloat16", 9)],
)
def test_router_mistakes_that_need_unusual_biases(mistake, shift):
    golden, port = (
        _with_router_bias(GROUPED, p, lambda b: b + shift) for p in ("float64", "float32")
    )
    report = kimi_ref.diff(golden, kimi_ref.trace(plant(port, mistake), input_ids=ids(64)))
    assert report.first_failure == "model.layers.1.mlp.gate.topk_idx"
    assert report.diagnosis == [mistake]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("seed", "precision"), [(1, "float32"), (2, "bfloat16"), (3, "float16")])
def test_honest_ports_in_other_orders_pass(name, seed, precision):
    assert honest_trial(name, seed, precision).verdict == "pass"


def test_every_mistake_can_be_planted_and_changes_the_model():
    unusual = {"router-excluded-score-zero", "router-bias-rounded-to-bfloat16"}  # tested above
    unusual.add("kda-summed-decay-clamped")  # and this one below
    left = set(MISTAKES) - unusual
    stepped = {"input_ids": ids(16, 2), "step_lengths": torch.tensor([14, 2])}
    by_need = {
        "packing": {"input_ids": ids(9), "cu_seqlens": torch.tensor([0, 4, 9])},
        "padding": {"input_ids": ids(9), "attention_mask": (torch.arange(9) % 4 != 2)[None]},
        "steps": stepped,
        "traffic": traffic_inputs(model_of("kimi-k2", 0).config),
        None: {"input_ids": ids(16).index_fill(1, torch.tensor([1, 3]), 253)},
    }
    pixels = torch.rand(24, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    media = {"pixel_values": pixels, "grid_thws": torch.tensor([[1, 2, 4], [2, 4, 2]])}
    for name in (GROUPED, "kimi-k2.5", "kimi-k3.1"):
        golden, right = model_of(name, 0), {}
        for mistake in sorted(left & set(mistakes_of(name))):
            needs, chunk = MISTAKES[mistake].needs, 8 if mistake.endswith("chunks") else None
            inputs = by_need[needs] | (media if golden.config.vision and not needs else {})
            if needs not in right:
                right[needs] = kimi_ref.trace(golden, "logits", **inputs)["logits"]
            wrong = kimi_ref.trace(plant(golden, mistake, value=chunk), "logits", **inputs)[
                "logits"
            ]
            if (wrong - right[needs]).abs().max() > 1e-9:
                left.remove(mistake)
    assert not left and len(MISTAKES) >= 40


@pytest.mark.parametrize(
    ("release", "mistake", "value"),
    [
        ("kimi-k2", "mla-softmax-scale", 0.123),
        ("kimi-k2", "text-norm-eps", 3e-4),
        ("kimi-k2", "routed-scale", 1.7),
        ("kimi-k2", "mla-rope-theta", 30000),
        ("kimi-k3", "situ-up-cap", 12.5),
        ("kimi-linear", "kda-state-lost-between-chunks", 16),
    ],
)
def test_a_wrong_constant_is_fitted_and_printed(release, mistake, value):
    port = plant(model(release, "float32"), mistake, value=value)
    report = kimi_ref.diff(model(release), kimi_ref.trace(port, input_ids=ids()))
    assert report.diagnosis == [mistake]
    assert report.explanations[0].constant == pytest.approx(value, rel=2e-3)
    assert f"{report.explanations[0].constant:.6g}" in str(report)


def test_a_mistake_in_one_layer_is_named_from_float32_logits_alone():
    port = plant(model("kimi-k2", "float32"), "mla-rope-reversed", at="model.layers.1")
    report = kimi_ref.diff(model("kimi-k2"), kimi_ref.trace(port, "logits", input_ids=ids(8)))
    assert report.diagnosis == ["mla-rope-reversed"]
    assert "only in model.layers.1.self_attn" in report.explanations[0].fix


def _zero_head(x):
    return x.unflatten(-1, (3, -1)).index_fill(-2, torch.tensor(1), 0).flatten(-2)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda m: change_output(m, lambda x: x * 1.5), "times 1.5"),
        (lambda m: change_output(m, lambda x: x.roll(3, -1)), "channels are permuted"),
        (
            lambda m: change_output(m, lambda x: x.roll(1, 1)),
            "rows are shifted by 1|rows are permuted",
        ),
        (lambda m: change_output(m, lambda x: x + 0.5), "off by a constant"),
        (
            lambda m: change_output(m, lambda x: x.index_fill(1, torch.arange(17, 24), 0)),
            "at token 17",
        ),
        (
            lambda m: change_output(m, lambda x: x.index_fill(2, torch.arange(8, 40), 1)),
            "channels 8-39",
        ),
        (lambda m: change_input(m.o_proj, _zero_head), "head 1 of 3"),
    ],
)
def test_an_unknown_fault_is_described_and_not_misnamed(fault, words, precision):
    port = copy_of(model("kimi-k2", precision))
    fault(port.decoder.layers[1].self_attn)
    report = kimi_ref.diff(model("kimi-k2"), kimi_ref.trace(port, input_ids=ids()))
    assert (report.first_failure, report.diagnosis) == ("model.layers.1.self_attn", [])
    assert any(option in " ".join(report.pattern) for option in words.split("|")), report.pattern


def test_state_left_in_a_recycled_slot_fails_from_the_first_token():
    port = copy_of(model("kimi-linear", "bfloat16"))
    stale = torch.randn(1, 3, 24, 24, generator=torch.Generator().manual_seed(0))
    change_arguments(port.decoder.layers[0].self_attn.core, state=lambda _: stale)
    report = kimi_ref.diff(model("kimi-linear"), kimi_ref.trace(port, input_ids=ids(1)))
    assert report.first_failure == "model.layers.0.self_attn"


def test_a_layer_run_on_the_next_one_s_weights_fails_there():
    port = copy_of(model("kimi-k2", "bfloat16"))
    port.decoder.layers[1].self_attn.o_proj.weight = port.decoder.layers[2].self_attn.o_proj.weight
    dump = kimi_ref.trace(port, input_ids=ids())
    assert kimi_ref.diff(model("kimi-k2"), dump).first_failure == "model.layers.1.self_attn"
    assert kimi_ref.diff(model("kimi-k2"), only(dump, "logits"), diagnose=False).verdict != "pass"


def test_planting_leaves_the_original_alone_and_refuses_what_cannot_be():
    golden = model("kimi-k2")
    before = golden(ids()).logits
    for name in mistakes_of("kimi-k2"):
        plant(golden, name)
    assert torch.equal(golden(ids()).logits, before)
    for name in ("no-such-mistake", "kda-gate-silu"):
        with pytest.raises(kimi_ref.InputError, match=name):
            plant(golden, name)
    with pytest.raises(kimi_ref.InputError, match="at least 1"):
        plant(model(), "moe-latent-norm-per-tensor-rank", value=0)
