"""Other devices and systems, as far as this one can stand in for them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kimi_ref
from kimi_ref.weights.loading.loader import build, open_source


@pytest.mark.thorough
def test_the_model_and_the_judge_keep_their_tensors_on_the_models_device():
    script = Path(__file__).with_name("elsewhere.py")
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]


def test_a_device_without_float64_is_refused_in_words(monkeypatch):
    def as_on_mps(*_, **__):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    origin = open_source("kimi-k2-tiny")
    monkeypatch.setattr(torch, "zeros", as_on_mps)
    with pytest.raises(kimi_ref.InputError, match=r"'mps' has no torch\.float64"):
        build(origin, origin.weights.config, device="mps")
