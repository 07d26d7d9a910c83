"""Faults that hide under one budget for a whole tap, and honest runs that stand out from it."""

import random
from dataclasses import replace
from functools import partial

import numpy
import pytest
import torch

import kimi_ref
from benchmarks.detection.engines import all_reduce
from benchmarks.detection.recipes import recipe_of
from benchmarks.detection.runs import trial
from benchmarks.workloads import image
from kimi_ref.parity.arithmetic.rough import RoughArithmetic
from kimi_ref.parity.arithmetic.rough_kda import rough_kda
from kimi_ref.parity.judge.noise import degrees_of_freedom
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.edits import (
    change_arguments,
    change_input,
    change_output,
    replace_forward,
    replace_weight,
)
from kimi_ref.presets import get_preset
from kimi_ref.text.kda import l2_norm, recurrent_kda
from tests.judge.runs import ids, model, only

ATTENTION, MOE = "model.layers.1.self_attn", "model.layers.1.mlp"


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def judged(edit, precision="bfloat16", both=lambda port: None, **inputs):
    """`both` edits the golden model and the port alike, and `edit` only the port."""
    golden, port = (copy_of(model("kimi-k2", p)) for p in ("float64", precision))
    both(golden), both(port), edit(port)
    return golden, kimi_ref.trace(port, **{"input_ids": ids(64)} | inputs)


@pytest.mark.parametrize("directions", [1, 10, 100])
def test_the_spread_of_an_error_is_read_off_the_twins(directions):
    samples = randn(16, 50, directions) @ torch.linalg.qr(randn(200, directions, seed=1)).Q.T
    assert degrees_of_freedom(samples).median() == pytest.approx(directions, rel=0.3)


def test_equal_rows_are_rerounded_alike_and_twins_differ():
    x = randn(1, 4096).bfloat16().expand(2, -1)
    first, second = (RoughArithmetic(seed).reround(x) for seed in (0, 1))
    assert torch.equal(first[0], first[1]) and (first != second).float().mean() > 0.2
    assert ((first - x).abs() <= x.abs() * 2**-7).all()


@pytest.mark.parametrize("cu_seqlens", [None, torch.tensor([0, 3, 3, 150])])
def test_rough_kda_is_kda(cu_seqlens):
    q, k, v, g = (randn(1, 150, 2, 8, seed=n) for n in range(4))
    inputs = l2_norm(q), l2_norm(k), v, -g.exp(), g[..., 0].sigmoid(), None, cu_seqlens
    rough = rough_kda(*inputs, chunk_size=64, reround=lambda x: x)
    torch.testing.assert_close(rough, recurrent_kda(*inputs))


@pytest.mark.parametrize("name", ["h233", "h319", "h324", "h0", "h25"])
def test_sums_split_over_ranks_pass_where_a_few_channels_dominate(name):
    run = trial(name)
    assert kimi_ref.diff(run.model, run.dump, diagnose=False).verdict != "fail"


@pytest.mark.parametrize("name", ["h287", "h982", "h965"])
def test_honest_runs_with_a_few_scattered_taps_do_not_fail(name):
    """Two hold routing weights without their experts; one carries a massive stream untapped."""
    run = trial(name)
    assert kimi_ref.diff(run.model, run.dump, diagnose=False).verdict != "fail"


@pytest.mark.parametrize("arithmetic", [("all-reduce",), ("fused-norms",)])
def test_the_round_off_of_an_untapped_block_may_reach_the_last_mix(arithmetic):
    """Only the last layer's output is tapped, and the mix's norm has two large gains."""
    run = trial(replace(recipe_of("h20828"), arithmetic=arithmetic))
    assert kimi_ref.diff(run.model, run.dump, diagnose=False).verdict != "fail"


@pytest.mark.parametrize("name", ["h71166", "h72566", "h72830", "h80312", "h82500", "h90582"])
def test_an_excess_that_sparse_taps_may_explain_is_inconclusive(name):
    """In the first, a saturated softmax takes another key in a row where no twin does."""
    report = trial(replace(recipe_of(name), taps="some")).judge()
    assert report.verdict == "inconclusive" and report.budget_used > 1 and report.taps_to_add


def test_a_saturated_softmax_that_takes_another_key_does_not_fail():
    """One row is 21% off. The first five twins keep to the golden model's key."""
    run = trial("h10572")
    assert kimi_ref.diff(run.model, run.dump, diagnose=False).verdict != "fail"


@pytest.mark.parametrize("seed", range(3))
def test_a_bias_that_cancels_a_sum_over_ranks_passes(seed):
    """As in a trained tower. The partial sums are rounded at their own size, not the result's."""
    golden, port = (copy_of(model("kimi-k2.5", p)) for p in ("float64", "bfloat16"))
    for each in (golden, port):
        mlp = each.vision_tower.encoder.blocks[0].mlp
        weight, bias = mlp.fc1.weight.clone(), mlp.fc1.bias.clone()
        weight[:4], bias[:4] = 1 / 4, -len(mlp.fc0.bias) / 4 * 7
        replace_weight(mlp.fc0, "weight", mlp.fc0.weight / 16)
        replace_weight(mlp.fc0, "bias", torch.full_like(mlp.fc0.bias, 7))
        replace_weight(mlp.fc1, "weight", weight)
        replace_weight(mlp.fc1, "bias", bias)
    all_reduce(port, random.Random(seed))
    dump = kimi_ref.trace(port, ["*.blocks.0.norm1", "*.blocks.0.mlp"], **image(64))
    assert kimi_ref.diff(golden, dump, diagnose=False).verdict != "fail"


def test_a_kda_state_rounded_at_every_token_passes_on_one_repeated_token():
    def core(q, k, v, log_decay, beta, state, cu_seqlens):
        outputs = []
        for token in zip(*(x.split(1, dim=1) for x in (q, k, v, log_decay, beta)), strict=True):
            out, state = recurrent_kda(*token, state)
            outputs, state = [*outputs, out], state.bfloat16()
        return torch.cat(outputs, dim=1), state

    port = copy_of(model("kimi-k3", "bfloat16"))
    replace_forward(port.decoder.layers[0].self_attn.core, core)
    taps = ["*.layers.0.input_layernorm", "*.layers.0.self_attn"]
    dump = kimi_ref.trace(port, taps, input_ids=torch.full((1, 256), 36))
    assert kimi_ref.diff(model("kimi-k3"), dump, diagnose=False).verdict == "pass"


def test_float32_sums_in_plain_loops_pass_at_a_real_width():
    """As a port in C takes them: in its norms, its router and its residual mixes."""

    def dot(x, y):
        return torch.from_numpy(numpy.add.accumulate((x * y).numpy(), -1)[..., -1:])

    def norm(module, x):
        return module.weight * x * (dot(x, x) / x.shape[-1] + module.eps).rsqrt()

    def mix(blocks, running, norm_weight, query):
        x = torch.stack([*blocks, running])
        scores = dot(x, norm_weight * query) * (dot(x, x) / x.shape[-1] + 1e-5).rsqrt()
        return (scores.softmax(0) * x).sum(0)

    preset = get_preset("kimi-k3-tiny")
    text = replace(preset.config.text, width=7168, layers=2)
    preset = replace(preset, config=replace(preset.config, text=text, vision=None))
    golden, port = kimi_ref.load(preset), kimi_ref.load(preset, torch.float32)
    for layer in port.decoder.layers:
        replace_forward(layer.mlp_mix, mix)
        for module in (layer.input_layernorm, layer.post_attention_layernorm):
            replace_forward(module, partial(norm, module))
    replace_forward(
        layer.feed_forward.gate.score, lambda x, w: dot(x[:, None], w)[..., 0].sigmoid()
    )
    report = kimi_ref.diff(golden, kimi_ref.trace(port, input_ids=ids()), diagnose=False)
    assert report.verdict == "pass", str(report)


def scaled(x, rows, gain):
    return x.index_copy(1, rows, x[:, rows] * gain)


@pytest.mark.parametrize("test", ["typical row", "whole tap gain", "head gain"])
def test_a_fault_of_the_size_that_a_pass_would_see_fails(test):
    golden, dump = judged(lambda port: None)
    gain = 1 + kimi_ref.diff(golden, dump).sensitivity[test]
    assert gain < 1.1
    heads = torch.tensor([1, gain, 1]).repeat_interleave(20)
    fault = {
        "typical row": lambda m: change_output(m, lambda x: scaled(x, torch.tensor([9]), gain)),
        "whole tap gain": lambda m: change_output(m, lambda x: x * gain),
        "head gain": lambda m: change_input(m.o_proj, lambda x: (x * heads).to(x)),
    }[test]
    golden, dump = judged(lambda port: fault(port.get_submodule(ATTENTION)))
    assert kimi_ref.diff(golden, dump, diagnose=False).first_failure == ATTENTION


def test_one_request_a_little_off_is_named_with_its_gain():
    gains = torch.tensor([1, 1.02, 1])[:, None, None]
    golden, dump = judged(
        lambda port: change_output(port.get_submodule(MOE), lambda x: (x * gains).to(x)),
        input_ids=ids(24, 3),
    )
    report = kimi_ref.diff(golden, dump, diagnose=False)
    assert report.first_failure == MOE and "the gain of request 1 is 1.02" in report.pattern[1]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_expert_with_swapped_nibbles_is_named(precision):
    def swap(port):
        experts = port.get_submodule(f"{MOE}.experts")
        up = experts.up_proj.clone()
        up[4] = up[4].unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        replace_weight(experts, "up_proj", up)

    report = kimi_ref.diff(*judged(swap, precision))
    assert (report.first_failure, report.diagnosis) == (MOE, [])
    assert "only in the tokens that use expert 4" in report.pattern


def test_flips_that_all_go_one_way_fail_though_each_is_within_the_margin():
    def crowd(port):  # scores near 0.5, so that many are within a rounding of each other
        router = port.get_submodule(f"{MOE}.gate")
        replace_weight(router, "weight", router.weight / 16)
        replace_weight(router, "e_score_correction_bias", torch.zeros(10))

    def choose(biased):
        best = biased.topk(4)
        near_tie = best.values[:, 2:3] - best.values[:, 3:] < 3e-3
        return torch.where(near_tie, best.indices[:, [0, 1, 3]], best.indices[:, :3])

    def next_best(port):
        replace_forward(port.get_submodule(f"{MOE}.gate.choose"), choose)

    inputs = {"input_ids": torch.arange(240)[None]}
    assert kimi_ref.diff(*judged(lambda port: None, both=crowd, **inputs)).verdict == "pass"
    report = kimi_ref.diff(*judged(next_best, both=crowd, **inputs), diagnose=False)
    tap = next(tap for tap in report.taps if tap.status == "fail")
    assert (tap.tap, tap.rows_over, tap.worst.test) == (f"{MOE}.gate.topk_idx", 0, "one-way flips")


def test_a_bfloat16_router_with_low_logits_is_told_to_declare_it():
    def low_logits(port):
        router = port.get_submodule(f"{MOE}.gate")
        change_arguments(router.score, x=lambda x: x.index_fill(1, torch.tensor(0), 4))
        replace_weight(router, "weight", router.weight.index_fill(1, torch.tensor(0), -2.5))

    def narrow(port):
        score = port.get_submodule(f"{MOE}.gate.score")
        replace_forward(score, lambda x, weight: (x @ weight.T).float().sigmoid())

    golden, dump = judged(narrow, both=low_logits)
    assert "--declare bf16-router" in kimi_ref.diff(golden, dump).failures[0].passes_with
    assert kimi_ref.diff(golden, dump, declare="bf16-router").verdict == "pass"


def test_a_branch_too_small_to_show_in_the_stream_needs_its_own_tap():
    def shrink(port):
        out = port.get_submodule(f"{ATTENTION}.o_proj")
        replace_weight(out, "weight", out.weight / 2**13)

    golden, dump = judged(lambda port: None, both=shrink)
    assert kimi_ref.diff(golden, dump).verdict == "pass"
    del dump[ATTENTION], dump["model.layers.1.post_attention_layernorm"], dump[MOE]
    report = kimi_ref.diff(golden, dump)
    assert report.verdict == "inconclusive" and ATTENTION in report.taps_to_add


def test_one_narrow_tap_does_not_set_the_precision():
    golden, dump = judged(lambda port: None, "float32")
    dump["logits"] = dump["logits"].bfloat16()
    assert kimi_ref.diff(golden, dump).first_failure == "logits"
    # Beside a float32 stream alone, it may be a 16-bit engine's only 16-bit tap.
    report = kimi_ref.diff(golden, only(dump, "logits", *(f"model.layers.{n}" for n in range(3))))
    assert report.verdict == "inconclusive" and "--precision" in report.doubt
