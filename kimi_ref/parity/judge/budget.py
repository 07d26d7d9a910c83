"""How much error honest arithmetic is allowed, given how much an honest run had."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.parity.rounding import MULTIPLE, rounding

# Further honest runs each round more than a backend must, and the worst of several is already
# far out in the tail, so they get a smaller multiple.
FURTHER_MULTIPLE = 1.5
TYPICAL_ROWS = 8  # fewer rows than this have no meaningful median


class Budget(NamedTuple):
    worst: float  # for any one row
    typical: float  # for the median row, which sees a small fault that is spread over all

    def share(self, errors: Tensor, steady: Tensor | None = None) -> float:
        """How much of it these rows use. Only `steady` rows count towards the median."""
        steady = errors if steady is None else steady
        worst = float(errors.max()) / self.worst if len(errors) else 0.0
        enough = len(steady) >= TYPICAL_ROWS
        return max(worst, float(steady.median()) / self.typical) if enough else worst


def derive_budget(honest_errors: Sequence[Tensor], dtype: torch.dtype) -> Budget:
    """From each honest run's row errors. Rows in which a run overflowed tell nothing."""
    worst = typical = 0.0
    for n, errors in enumerate(honest_errors):
        if len(errors := errors[errors.isfinite()]):
            multiple = FURTHER_MULTIPLE if n else MULTIPLE
            worst = max(worst, multiple * float(errors.max()))
            typical = max(typical, multiple * float(errors.median()))
    return Budget(worst + rounding(dtype), typical + rounding(dtype) / 2)
