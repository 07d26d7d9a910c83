"""The float types that a backend may run in: by name, or read off its values."""

import torch
from torch import Tensor

from kimi_ref.errors import InputError

NARROWEST_FIRST = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(value: str | torch.dtype) -> torch.dtype:
    for dtype in NARROWEST_FIRST:
        if value in (dtype, dtype_name(dtype)):
            return dtype
    names = ", ".join(map(dtype_name, NARROWEST_FIRST))
    raise InputError(f"precision: expected one of {names}, got {value!r}")


def narrowest(values: Tensor) -> torch.dtype | None:
    """The narrowest type that holds the values exactly; None if they are too plain to tell."""
    values = values.flatten()
    sample = values[:: max(1, len(values) // 1024)]
    if len(sample[sample.isfinite()].abs().unique()) < 4:
        return None
    for dtype in NARROWEST_FIRST:
        if dtype == values.dtype or all(
            ((x.to(dtype).to(x.dtype) == x) | x.isnan()).all() for x in (sample, values)
        ):
            return dtype
    raise AssertionError("float64 holds every float")
