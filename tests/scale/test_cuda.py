"""Needs a GPU, and fla-core with Triton: `pytest --slow tests/scale/test_cuda.py`."""

import pytest
import torch

import kimi_ref
from benchmarks.workloads import prompt
from kimi_ref.parity.mistakes import plant
from kimi_ref.presets import RELEASES
from kimi_ref.testing import check_kernel

pytestmark = pytest.mark.slow


@pytest.fixture
def device():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return "cuda"


@pytest.fixture
def tf32_left_on(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")


def inputs_for(model):
    return prompt(model.config, 70, 24 if model.config.vision else 0)


@pytest.mark.parametrize("on_demand", [False, True])
@pytest.mark.parametrize("release", RELEASES)
def test_the_model_gives_what_it_gives_on_a_cpu(device, release, on_demand):
    cpu = kimi_ref.load(f"{release}-tiny")
    gpu = kimi_ref.load(f"{release}-tiny", device=device, on_demand=on_demand)
    logits = gpu(**inputs_for(cpu)).logits
    assert logits.device.type == device
    torch.testing.assert_close(logits.cpu(), cpu(**inputs_for(cpu)).logits, rtol=0, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_runs_on_either_device_pass_the_judge_on_the_other(device, tf32_left_on, dtype):
    for runs_on, judged_on in [(device, "cpu"), ("cpu", device)]:
        backend = kimi_ref.load("kimi-k3.1-tiny", dtype, runs_on)
        dump = kimi_ref.trace(backend, **inputs_for(backend))
        report = kimi_ref.diff(kimi_ref.load("kimi-k3.1-tiny", device=judged_on), dump)
        assert report.verdict == "pass", report


def test_the_judge_locates_and_names_a_fault(device):
    mistake, layer = "mla-scale-without-rope-dims", "language_model.model.layers.3"
    backend = plant(kimi_ref.load("kimi-k3-tiny", torch.bfloat16, device), mistake, layer)
    dump = kimi_ref.trace(backend, **inputs_for(backend))
    report = kimi_ref.diff(kimi_ref.load("kimi-k3-tiny", device=device), dump)
    assert report.first_failure == f"{layer}.self_attn"
    assert mistake in report.diagnosis


@pytest.mark.parametrize("name", ["chunk_kda", "fused_recurrent_kda"])
def test_flas_triton_kernels(device, name):
    from fla.ops import kda

    def kernel(q, k, v, log_decay, beta, state, cu_seqlens):
        return getattr(kda, name)(
            q, k, v, log_decay, beta,
            initial_state=state, output_final_state=True, cu_seqlens=cu_seqlens,
        )  # fmt: skip

    check_kernel(
        kernel,
        "kda",
        dtype=torch.bfloat16,
        device=device,
        backward=name == "chunk_kda",
        examples=30,
        key_dim=128,
        value_dim=128,
    )
