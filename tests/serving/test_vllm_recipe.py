"""The manual's recipe for recording vLLM, run as it is printed."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import kimi_ref
from kimi_ref.cli import main

pytestmark = pytest.mark.parity

ROOT = Path(__file__).parents[2]
# What loading an EAGLE-3 drafter does to the model, and then row 44 of tests/port-bugs.md.
FOR_A_DRAFTER = """
from vllm import envs
from vllm.models.kimi_k3.nvidia import model as source

def ask(worker):
    worker.model_runner.use_aux_hidden_state_outputs = True
    model.set_aux_hidden_state_layers((1, 3))

def again(file):
    llm.reset_prefix_cache()
    with kimi_ref.record(model, file, taps="drafter"):
        llm.generate(requests, SamplingParams(max_tokens=1))

llm.collective_rpc(ask)
again("sums.safetensors")
envs.VLLM_KIMI_K3_AUX_ATTN_RES_STREAM = True
again("mixes.safetensors")

mix, last = source.attn_res, model.language_model.model.output_attn_res_norm.weight
source.attn_res = lambda *a, **k: a[0] + a[1] if a[3] is last else mix(*a, **k)
again("unmixed.safetensors")
"""


@pytest.fixture
def run_recipe(engines_python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/dumps.md").read_text()
    recipe = re.search(r"(?s)\n## vLLM\n.*?```python\n(.*?)```", page)[1]

    def run(release, cuts, prompts, then=""):
        assert main(["synth", f"{release}-small", "checkpoint", "--decoded", *cuts]) == 0
        program = f"checkpoint, prompts = 'checkpoint', {prompts}\n{recipe}{then}"
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        subprocess.run([engines_python, "-c", program], env=environment, check=True, timeout=900)
        return kimi_ref.load("checkpoint")

    return run


def judged(report):
    return {tap.tap.removeprefix("language_model.") for tap in report.taps if tap.status == "pass"}


def test_the_recipe_records_a_batch_and_what_drafters_read(run_recipe):
    cuts, prompts = ["--layers=4", "--vision-layers=1"], [[*range(3, 10)], [11, 12]]
    model = run_recipe("kimi-k3", cuts, prompts, then=FOR_A_DRAFTER)
    report = kimi_ref.diff(model, "vllm.safetensors")
    assert report.verdict == "pass", str(report)
    assert {"model.layers.0.self_attn", "model.layers.3", "logits"} <= judged(report)
    for file, read in [("sums", "input"), ("mixes", "input_layernorm.input")]:
        report = kimi_ref.diff(model, f"{file}.safetensors")
        assert report.verdict == "pass", str(report)
        assert {f"model.layers.3.{read}", "model.norm.input"} <= judged(report)
    report = kimi_ref.diff(model, "unmixed.safetensors")
    assert report.first_failure == "language_model.model.norm.input"
    assert "final-mix-skipped" in report.diagnosis


@pytest.mark.slow
def test_the_recipe_records_a_prefix_that_is_shared_within_a_pass(run_recipe):
    shared = [*range(3, 133)]
    model = run_recipe("kimi-k2", ["--layers=2"], [[*shared, 5], [*shared, 7, 9]])
    report = kimi_ref.diff(model, "vllm.safetensors")
    assert report.verdict == "pass", str(report)
    assert not any("prefix cache" in idle for idle in report.idle)
