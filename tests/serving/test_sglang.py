"""Real SGLang, on the -small presets. Each test starts an engine, which takes some 15 seconds."""

import os
import re
import subprocess
from itertools import permutations
from pathlib import Path

import pytest

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends import Request, Traffic, check

pytestmark = pytest.mark.parity
slow = pytest.mark.slow

HERE = Path(__file__).parent
VERSION = "1.0.1"  # whose deviations these tests name
MISTAKES = {"decay-clamp": "kda-summed-decay-clamped", "routed-scale": "routed-scale-dropped"}


@pytest.mark.parametrize(
    ("release", "ranks", "page"),
    [
        ("kimi-k2", 1, 64),
        ("kimi-k3", 1, None),
        pytest.param("kimi-vl", 1, 16, marks=slow),
        pytest.param("kimi-k2.5", 1, 32, marks=slow),
        pytest.param("kimi-linear", 1, 64, marks=slow),
        *(pytest.param(x, 2, None, marks=slow) for x in ("kimi-k2", "kimi-linear", "kimi-k3")),
    ],
)
def test_an_honest_engine_passes_under_real_traffic(
    release, ranks, page, engines_python, monkeypatch
):
    monkeypatch.delenv("OMP_NUM_THREADS", False)  # as in a plain shell, where forked ranks hung
    model = kimi_ref.load(f"{release}-small")
    options = {"precision": "bfloat16", "correct": "all", "examples": 0, "ranks": ranks}
    result = check(model, "sglang", python=engines_python, page_size=page, **options)
    assert result.verdict == "pass", str(result)
    assert result.part == ("the text model" if model.config.vision else None)
    reached = r"prefix cache: 64; draft tokens rejected: 4; evictions: [1-9]\d*; preemptions: [1-9]"
    assert re.search(reached, str(result)), str(result)
    judged = {tap.tap for report in result.reports for tap in report.taps if tap.status == "pass"}
    assert "logits" in judged
    assert sum(tap.endswith(".self_attn") for tap in judged) == model.config.text.layers
    assert "UnquantizedFusedMoEMethod -> SGLang's torch form" in result.stand_ins


@slow
@pytest.mark.parametrize("release", ["kimi-k2", "kimi-k3"])
def test_drawn_traffic_raises_no_false_alarm(release, engines_python):
    model = kimi_ref.load(f"{release}-small")
    result = check(model, "sglang", python=engines_python, correct="all", cases=[], examples=8)
    assert result.verdict == "pass", str(result)


@slow
def test_kda_passes_in_float16(engines_python):
    options = {"precision": "float16", "correct": "all", "examples": 0}
    result = check(kimi_ref.load("kimi-linear-small"), "sglang", python=engines_python, **options)
    assert result.verdict == "pass", str(result)


def test_the_decay_clamp_and_the_lost_routed_scale_are_found_untold(engines_python):
    result = check(kimi_ref.load("kimi-linear-small"), "sglang", python=engines_python, examples=0)
    assert result.version == VERSION
    assert set(MISTAKES.values()) <= set(result.diagnosis), str(result)
    shrunk = {run.report.first_failure: run.shape for run in result.failures}
    assert shrunk["model.layers.1.block_sparse_moe"] == Traffic()
    (request,) = shrunk["model.layers.0.self_attn"].requests
    assert 1 < request.tokens <= 16 and not request.steps


@slow
@pytest.mark.parametrize(("left", "repaired"), list(permutations(MISTAKES)))
def test_each_repair_removes_its_own_deviation_alone(left, repaired, engines_python):
    model, cases = kimi_ref.load("kimi-linear-small"), [Traffic(requests=[Request(tokens=16)])]
    options = {"correct": [repaired, "latent-eps"], "cases": cases, "shrink": False}
    result = check(model, "sglang", python=engines_python, **options)
    assert MISTAKES[left] in result.diagnosis and MISTAKES[repaired] not in result.diagnosis


@slow
def test_the_latent_eps_is_found_in_float32_and_nothing_else_is(engines_python):
    model = kimi_ref.load("kimi-k2.5-small")
    options = {"python": engines_python, "precision": "float32", "examples": 0, "shrink": False}
    result = check(model, "sglang", **options)
    assert result.diagnosis == ["mla-latent-eps"], str(result)
    result = check(model, "sglang", correct="latent-eps", **options)
    assert result.verdict == "pass", str(result)


@slow
def test_a_width_that_the_residual_mix_cannot_take_fails_with_a_note(engines_python):
    model, cases = kimi_ref.load("kimi-k3-tiny"), [Traffic(requests=[Request(tokens=4)])]
    result = check(model, "sglang", python=engines_python, correct="all", cases=cases, shrink=False)
    assert result.first_failure == "language_model.model.layers.0.post_attention_layernorm"
    assert "a multiple of 1,024, and this one is 80" in str(result)


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("decay_clamp", "log-decay -5.0: largest error 0.00\nlog-decay -20.0: largest error 0.50"),
        ("routed_scale", "a scale of 2 multiplies the output by 1.00"),
    ],
)
def test_a_reproduction_needs_no_golden_model(name, printed, engines_python):
    command = [engines_python, HERE / f"reproductions/sglang_{name}.py"]
    environment = os.environ | {"PYTHONPATH": str(HERE.parents[1])}
    assert printed in subprocess.check_output(command, env=environment, text=True, timeout=600)


def test_k31_is_refused_without_a_gpu(engines_python, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match=r"K3\.1 needs a GPU"):
        check(kimi_ref.load("kimi-k3.1-tiny"), "sglang", python=engines_python)
