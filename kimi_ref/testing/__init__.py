"""For kernel authors: Hypothesis strategies, and checks against the golden functions."""

from kimi_ref.backends.interpreter import interpret_triton
from kimi_ref.testing.calls import KernelMismatch
from kimi_ref.testing.compare import assert_close
from kimi_ref.testing.kernel_cases import KernelCase, cases, choices
from kimi_ref.testing.mechanisms import MECHANISM_NAMES, golden
from kimi_ref.testing.model_configs import configs, presets
from kimi_ref.testing.search import check_kernel

__all__ = [
    "MECHANISM_NAMES",
    "KernelCase",
    "KernelMismatch",
    "assert_close",
    "cases",
    "check_kernel",
    "choices",
    "configs",
    "golden",
    "interpret_triton",
    "presets",
]
