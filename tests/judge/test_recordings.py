"""What Moonshot's own code and MLX computed, against the golden model and through the judge."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import kimi_ref
from kimi_ref.parity.dumps.inputs import INPUTS
from tests.judge.runs import only

RELEASES = ["kimi-k2", "kimi-k2.5", "kimi-linear", "kimi-k3"]
HONEST = [(r, p) for r in RELEASES for p in ("float32", "bfloat16")]
HONEST += [("kimi-k3", "mlx-eps-corrected")]
FAULTY = {
    "mla-scale-without-rope-dims.bfloat16": "mla-scale-without-rope-dims",
    "projector-gelu-tanh.float32": "projector-gelu-tanh",
    "router-bias-in-weights.bfloat16": "router-bias-in-weights",
    "kda-state-lost-at-64.bfloat16": "kda-state-lost-between-chunks",
}
load = cache(kimi_ref.load)


@pytest.mark.parametrize("release", RELEASES)
def test_every_recorded_tap_is_matched(recordings, release):
    theirs = load_file(recordings / release / "float32.safetensors")
    inputs = {name: value for name, value in theirs.items() if name in INPUTS}
    ours = kimi_ref.trace(load(recordings / release / "checkpoint"), **inputs)
    for name in theirs.keys() - inputs.keys():
        pair = [taps[name] for taps in (ours, theirs)]
        assert pair[0].shape == pair[1].shape, name
        if ".topk_" in name:
            chosen = name.replace("_weight", "_idx")
            pair = [taps[name].gather(1, taps[chosen].argsort(1)) for taps in (ours, theirs)]
        assert (pair[0] - pair[1]).double().norm() <= 5e-5 * pair[1].double().norm(), name


@pytest.mark.parametrize(("release", "run"), HONEST)
def test_honest_recordings_pass(recordings, release, run):
    golden, path = load(recordings / release / "checkpoint"), recordings / release
    report = kimi_ref.diff(golden, path / f"{run}.safetensors")
    assert (report.verdict, report.part, report.unrecognised) == ("pass", None, {})
    assert set(report.precision.values()) == {"bfloat16" if run == "bfloat16" else "float32"}
    alone = kimi_ref.diff(golden, only(load_file(path / f"{run}.safetensors"), "logits"))
    assert alone.verdict != "fail" if run == "bfloat16" else alone.verdict == "pass"


@pytest.mark.parametrize("run", FAULTY)
def test_faulty_recordings_are_located_and_named(recordings, run):
    golden, folder = load(recordings / "kimi-k3/checkpoint"), recordings / "kimi-k3/faulty"
    answer = json.loads((folder / "answers.json").read_text())[f"{run}.safetensors"]
    dump = load_file(folder / f"{run}.safetensors")
    report = kimi_ref.diff(golden, dump)
    assert (report.verdict, report.first_failure) == ("fail", answer["first_wrong_tap"])
    assert report.diagnosis[0] == FAULTY[run] and len(report.diagnosis) <= 2
    assert kimi_ref.diff(golden, only(dump, "logits"), diagnose=False).verdict != "pass"


def test_mlx_eps_is_found_fitted_and_can_be_matched(recordings):
    source, dump = (
        recordings / "kimi-k3/checkpoint",
        recordings / "kimi-k3/mlx-vlm-0.8.6.safetensors",
    )
    report = kimi_ref.diff(load(source), dump)
    assert report.first_failure == "vision_tower.encoder.blocks.0.norm0"
    assert report.diagnosis == ["vision-norm-eps"]
    assert report.explanations[0].constant == 2**-7
    assert kimi_ref.diff(kimi_ref.load(source, vision_eps=2**-7), dump).verdict == "pass"


def test_the_judge_works_in_float64_whatever_model_it_is_given(recordings):
    narrow = kimi_ref.load(recordings / "kimi-k2/checkpoint", torch.bfloat16)
    assert kimi_ref.diff(narrow, recordings / "kimi-k2/float32.safetensors").verdict == "pass"
