"""The judge's margins at K3's own widths, in bfloat16. Weights are seeded, and streamed."""

from dataclasses import replace

import pytest

import kimi_ref
from benchmarks.workloads import image, prompt, reordered
from kimi_ref.parity.mistakes import plant
from kimi_ref.presets import get_preset
from kimi_ref.weights.writing.shrink import shrink

pytestmark = pytest.mark.slow

K3 = get_preset("kimi-k3")
TEXT = K3.config.text
LAYER, BLOCK = "language_model.model.layers.{}".format, "vision_tower.encoder.blocks.{}".format


def one_layer(**changes):
    """K3's layer 0, as MLA and a dense MLP too narrow to cost anything, but for `changes`."""
    preset = shrink(K3, layers=1, vocab=1024)
    narrow = {"kda_layers": (), "dense_width": 256, "mla": replace(TEXT.mla, heads=2, q_rank=64)}
    text = replace(preset.config.text, **narrow | changes)
    return replace(preset, config=replace(preset.config, text=text))


# Narrow experts leave the router as it is, and afford it many tokens.
THIN_EXPERTS = replace(TEXT.moe, expert_width=32, latent_width=256)
CASES = {  # preset, tokens, patches
    "KDA": (one_layer(kda_layers=(0,)), 72, 0),
    "MLA": (one_layer(mla=TEXT.mla), 48, 0),
    "router": (one_layer(moe_layers=(0,), moe=THIN_EXPERTS), 256, 0),
    "experts": (one_layer(moe_layers=(0,)), 4, 0),
    "tower": (shrink(K3, layers=1, vision_layers=3), 0, 120),
}


def judged(case, mistake=None, at="", taps="standard"):
    preset, tokens, patches = CASES[case]
    backend = reordered(preset)
    inputs = image(patches) if patches else prompt(preset.config, tokens)
    dump = kimi_ref.trace(plant(backend, mistake, at) if mistake else backend, taps, **inputs)
    report = kimi_ref.diff(kimi_ref.load(preset), dump, diagnose=False)
    print(f"{case}, {mistake}: {report.budget_used:.2f} of a budget, {report.flips} flips")
    return report


@pytest.mark.parametrize("case", CASES)
def test_an_honest_run_in_another_order_passes(case):
    report = judged(case)
    assert report.verdict == "pass", report


@pytest.mark.parametrize("choice", [["*.gate.topk_*"], []], ids=["tapped", "untapped"])
def test_near_ties_among_896_experts_are_met_and_allowed(choice):
    """With the router's input untapped, round-off moves the scores."""
    report = judged("router", taps=(LAYER(0), f"{LAYER(0)}.self_attn", *choice))
    assert report.verdict == "pass", report
    assert report.flips > 0


@pytest.mark.parametrize(
    ("case", "mistake", "at", "tap"),
    [
        ("KDA", "kda-correction-before-decay", "", f"{LAYER(0)}.self_attn"),
        ("MLA", "mla-scale-without-rope-dims", "", f"{LAYER(0)}.self_attn"),
        ("router", "router-bias-in-weights", "", f"{LAYER(0)}.block_sparse_moe.gate.topk_weight"),
        ("router", "router-bias-dropped", "", f"{LAYER(0)}.block_sparse_moe.gate.topk_idx"),
        ("experts", "experts-weakest-dropped", "", f"{LAYER(0)}.block_sparse_moe"),
        ("tower", "rope2d-axes-swapped", BLOCK(1), f"{BLOCK(1)}.wo"),
    ],
)
def test_a_planted_fault_is_located(case, mistake, at, tap):
    report = judged(case, mistake, at)
    assert (report.verdict, report.first_failure) == ("fail", tap), report
