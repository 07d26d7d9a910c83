"""Dumps on weights with sinks, massive channels and offsets, and faults below a row's round-off."""

import json
from pathlib import Path

import pytest

import kimi_ref

FOLDER = Path(__file__).parents[1] / "cases"
CASES = {
    case["dump"].removesuffix(".safetensors"): case
    for case in json.loads((FOLDER / "cases.json").read_text())
}
# What the report must say of the fault, beside where it is.
SAYS = {
    "sink-0--decode-30-percent": "the gain of the decode steps is 0.70",
    "massive-0--residual-add-lost": "the gain of the attention branch is ",
    "bias-offset-0--bias-in-bfloat16": "router-bias-rounded-to-bfloat16",
    "plain-0--one-narrow-tap": "rounded to bfloat16, though the run is float32",
    "many-heads-0--one-head": "the gain of head 5 is 0.949",
    "many-heads-0--softmax-scale": "mla-softmax-scale",
    "many-heads-0--one-expert": "the gain of expert 9 is 1.05",
    "many-heads-0--decode": "the gain of the decode steps is 1.03",
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]
    model = kimi_ref.load(case["checkpoint"] if case.get("preset") else FOLDER / case["checkpoint"])
    report = kimi_ref.diff(model, FOLDER / case["dump"])
    assert report.verdict == case["expect"], report
    if case["at"]:
        assert f"{report.first_failure}.".startswith(f"{case['at']}."), report
    assert SAYS.get(name, "") in report.summary()
