"""Only the user widens a budget, honest arithmetic can be declared, and hints are apt."""

import pytest
import torch
import torch.nn.functional as F

import kimi_ref
from kimi_ref.parity.arithmetic.declarations import to_fp4, to_fp8, to_int8
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.edits import (
    change_arguments,
    change_input,
    change_output,
    find,
    replace_forward,
)
from kimi_ref.text.moe import MoE
from tests.judge.runs import ids, model

TEXT = torch.tensor([list(b"A pass means that the port is right, and no less.")])


def golden_and_port(source, dtype=torch.float32):
    return kimi_ref.load(source), copy_of(kimi_ref.load(source, dtype, on_demand=False))


def change_matrices(port, change, only=""):
    for name, weight in port.decoder.layers.named_parameters():
        if weight.ndim > 1 and only in name and ".gate." not in name and "conv" not in name:
            weight.data = change(weight.data)


def with_noise(weight):
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel()))
    return weight * (1 + 0.02 * noise)


def with_adapter(weight):
    generator = torch.Generator().manual_seed(0)
    up, down = (torch.randn(n, 4, generator=generator) for n in weight.shape[-2:])
    return weight + 0.04 * weight.std() * (up @ down.T) / 2


def both_ways(golden, dump, **options):
    """The report with diagnosis, which must not change the verdict."""
    report, quick = (kimi_ref.diff(golden, dump, diagnose=x, **options) for x in (True, False))
    assert (report.verdict, report.first_failure) == (quick.verdict, quick.first_failure)
    return report


def test_a_broken_fp4_decoder_does_not_pass_under_the_configs_declaration(cases):
    golden = kimi_ref.load(cases / "nvfp4-experts")
    report = both_ways(golden, cases / "nvfp4-experts--half-flushed.safetensors")
    assert report.verdict != "pass" and report.declared == ()


def test_gelu_in_the_experts_fails_with_and_without_diagnosis(cases):
    golden, port = golden_and_port(cases / "nvfp4-experts")
    for moe in find(port, MoE):
        replace_forward(moe.experts.activation, lambda gate, up, **_: F.gelu(gate) * up)
    assert both_ways(golden, kimi_ref.trace(port, input_ids=TEXT)).verdict != "pass"


def test_noisy_weights_do_not_pass_under_an_fp8_config(recordings):
    golden, port = golden_and_port(recordings / "kimi-k2/checkpoint")
    change_matrices(port, with_noise)
    assert both_ways(golden, kimi_ref.trace(port, input_ids=TEXT)).verdict != "pass"


def test_the_rounding_that_a_config_asks_for_is_inconclusive_until_declared(recordings):
    golden, port = golden_and_port(recordings / "kimi-k2/checkpoint")
    small_fault = copy_of(port)
    change_output(small_fault.decoder.layers[1].self_attn, lambda x: x.roll(1, -1) / 100 + x)
    assert both_ways(golden, kimi_ref.trace(small_fault, input_ids=TEXT)).verdict == "fail"

    for linear in find(port.decoder, torch.nn.Linear):
        change_input(linear, to_fp8)
    report = both_ways(golden, dump := kimi_ref.trace(port, input_ids=TEXT))
    assert (report.verdict, report.declared) == ("inconclusive", ())
    assert "give --declare fp8-activations" in report.summary()
    assert kimi_ref.diff(golden, dump, declare="fp8-activations").verdict == "pass"

    change_output(port.decoder.layers[1].mlp, torch.neg)  # is not masked by what comes before it
    report = both_ways(golden, kimi_ref.trace(port, input_ids=TEXT))
    assert report.first_failure == "model.layers.1.mlp"


@pytest.mark.parametrize("change", [to_fp4, to_fp8, to_int8, with_adapter])
def test_other_weights_are_told_to_give_them(change):
    golden, port = golden_and_port("kimi-k2-tiny")
    change_matrices(port, change, "self_attn" if change is with_adapter else "")
    report = kimi_ref.diff(golden, kimi_ref.trace(port, input_ids=ids(48)), layers="1")
    assert "--weights" in report.summary() and "--declare" not in report.summary(), report


def test_a_fault_in_some_tokens_or_one_head_is_not_put_down_to_the_weights():
    for change in (
        lambda x: x * torch.tensor([1, 1.2, 1]).repeat_interleave(20),
        lambda x: x.where(torch.arange(x.shape[1])[:, None] < 20, x.roll(1, -1) / 10 + x),
    ):
        port = copy_of(model("kimi-k2", "float32"))
        change_input(port.decoder.layers[1].self_attn.o_proj, change)
        report = kimi_ref.diff(model("kimi-k2"), kimi_ref.trace(port, input_ids=ids(48)))
        assert report.verdict == "fail" and "If meant" not in report.summary()


def assert_is_hinted_and_then_passes(golden, dump, name):
    report = kimi_ref.diff(golden, dump)
    if report.verdict != "pass":
        first = next(x for x in report.failures if x.name == report.first_failure)
        assert f"--declare {name}" in first.passes_with, report
    assert (declared := kimi_ref.diff(golden, dump, declare=name)).verdict == "pass", declared


@pytest.mark.parametrize(
    ("dump", "name"),
    [("autocast", "autocast"), ("stochastic", "stochastic-rounding"), ("truncated", "truncation")],
)
def test_honest_roundings_can_be_declared(cases, dump, name):
    golden = kimi_ref.load(cases / "trained-linear")
    assert_is_hinted_and_then_passes(golden, cases / f"trained-linear--{dump}.safetensors", name)


def in_three_passes(linear):
    def halves(x):
        return (high := x.bfloat16().float()), (x - high).bfloat16().float()

    def forward(x):
        (a, b), (c, d) = halves(x), halves(linear.weight)
        return F.linear(a, c) + F.linear(a, d) + F.linear(b, c)

    replace_forward(linear, forward)


def test_three_pass_products_can_be_declared(cases):
    golden, port = golden_and_port(cases / "trained-linear")
    for linear in find(port.decoder, torch.nn.Linear):
        in_three_passes(linear)
    assert_is_hinted_and_then_passes(golden, kimi_ref.trace(port, input_ids=TEXT), "bf16x3")


def test_experts_alone_in_bfloat16_can_be_declared(cases):
    golden, port = golden_and_port(cases / "trained-linear")
    for moe in find(port, MoE):
        moe.experts.bfloat16()
        change_arguments(moe.experts, x=torch.Tensor.bfloat16)
        change_output(moe.experts, torch.Tensor.float)
    assert_is_hinted_and_then_passes(golden, kimi_ref.trace(port, input_ids=TEXT), "bf16-experts")


@pytest.mark.parametrize("source", ["trained-linear", "trained-k3"])
def test_autocast_passes_when_recorded_and_hides_no_mistake(cases, source, tmp_path):
    golden, port = golden_and_port(cases / source)
    for mistake in (None, "router-bias-in-weights"):
        port = kimi_ref.plant(port, mistake) if mistake else port
        with kimi_ref.record(port, tmp_path / "run.safetensors"), torch.autocast("cpu"):
            port(TEXT)
        report = kimi_ref.diff(golden, tmp_path / "run.safetensors", diagnose=False)
        assert (report.verdict, report.declared) == ("fail" if mistake else "pass", ("autocast",))


@pytest.mark.parametrize(
    ("source", "head", "factor"),
    [
        ("kimi-k3-tiny", 1, 1.3),
        *(pytest.param("kimi-k3-small", n, 1.3, marks=pytest.mark.slow) for n in range(4)),
    ],
)
def test_one_heads_decay_is_seen_in_bfloat16(source, head, factor):
    golden, port = golden_and_port(source, torch.bfloat16)
    factors = torch.ones(port.config.text.kda.heads, 1).index_fill(0, torch.tensor(head), factor)
    change_arguments(port.decoder.layers[1].self_attn.core, log_decay=lambda x: x * factors)
    dump = kimi_ref.trace(port, **kimi_ref.probes(port.config)["plain"])
    report = kimi_ref.diff(golden, dump, layers="1", diagnose=False)
    assert report.first_failure.endswith("layers.1.self_attn")


@pytest.mark.thorough
def test_any_row_that_is_off_by_what_a_pass_would_see_fails(cases):
    golden, port = golden_and_port(cases / "sink-0", torch.bfloat16)
    dump = kimi_ref.trace(port, input_ids=ids(32) % 128)
    report = kimi_ref.diff(golden, dump)
    seen, tap = (
        report.sensitivity,
        max(report.taps, key=lambda x: x.tests[0].widest_budget if x.tests else 0),
    )
    assert report.verdict == "pass" and seen["row"] > seen["typical row"]
    for row in range(32):
        wrong = dump[tap.name].float()
        wrong[0, row] += seen["row"] * wrong[0, row].roll(1, -1)
        report = kimi_ref.diff(golden, dump | {tap.name: wrong.bfloat16()}, diagnose=False)
        assert report.verdict == "fail"
