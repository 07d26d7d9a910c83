"""The two constants from which every allowance for round-off is derived."""

import torch

MULTIPLE = 2.0  # a backend may err this many times as much as an honest run of our own


def rounding(dtype: torch.dtype) -> float:
    """One epsilon of a 16-bit type, or eight of a wider one, in which sums also accumulate."""
    return torch.finfo(dtype).eps * (1 if dtype.itemsize < 4 else 8)
