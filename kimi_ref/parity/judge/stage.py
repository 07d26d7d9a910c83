"""A stage, as the tests see it: the backend's error at one tap, beside the twins'.

A stage is what the model computes between one tap of the dump and the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kimi_ref.parity.judge.noise import Noise

HUGE = 1e12  # stands for NaN and infinity, and can still be squared


def row_errors(value: Tensor, golden: Tensor) -> Tensor:
    """[R] each row's L2 error over the golden row's norm; infinite for NaN or for a zero norm."""
    errors = (value - golden).norm(dim=-1) / golden.norm(dim=-1).clamp(min=1e-300)
    return errors.where(errors < 1e30, torch.inf)


@dataclass(frozen=True)
class Components:
    """A tap's value, taken apart: into heads, into experts, into groups of rows, and so on.

    Each of some rows has m vectors, and each vector belongs to one component.
    """

    kind: str  # as in "head"
    name: Callable[[int], str]  # of each component, as in "head 5"
    count: int
    rows: Tensor | slice  # which r of the tap's rows
    owner: Tensor  # [r, m] the component that each vector belongs to
    # [r, m, c] what each adds to the first c channels of its row.
    # None if the row is simply cut into m equal pieces, one for each.
    vectors: Tensor | None = None
    growth: Tensor | None = None  # [r, W] if so, by what each piece's values are multiplied
    constants: int = 1  # roundings of a constant by which an honest gain may be off


@dataclass(frozen=True)
class Stage:
    theirs: Tensor  # [R, W] the dump's value
    norms: Tensor  # [R, 1] of the golden rows, the unit of `error` and `noise`
    error: Tensor  # [R, W] theirs - golden
    noise: Noise
    components: Sequence[Components]
    rows: Tensor  # [R] those to judge one by one
    pooled: Tensor  # [R] those to judge together: no unrecorded choice can have changed them

    @classmethod
    def of(
        cls,
        theirs: Tensor,
        golden: Tensor,
        twins: Sequence[Tensor],
        *,
        real: Tensor,
        held: Tensor,
        dtype: torch.dtype,
        tail: float,
        components: Sequence[Components] = (),
        floor: float = 1e-300,
    ) -> "Stage":
        """theirs, golden and each twin [R, W]; `held` [R] marks the real rows that the dump has.
        A row whose norm is under `floor` is measured against that."""
        norms = torch.linalg.vector_norm(golden, dim=1, keepdim=True).clamp(min=floor)
        # Errors are found in float64, but are then small numbers that need few digits.
        narrow = torch.float64 if dtype == torch.float64 else torch.float32

        def of_noise(x: Tensor) -> Tensor:  # where a twin overflowed, it tells nothing
            x = (x / norms).to(narrow)
            return x.masked_fill_(~(real & (x.abs().amax(1) < HUGE))[:, None], 0)

        samples = torch.stack([of_noise(twin - golden) for twin in twins])
        noise = Noise(of_noise(golden), samples, real, dtype, tail)
        return cls(theirs, norms, samples[0], noise, components, held, held).against(golden)

    def against(self, golden: Tensor) -> "Stage":
        """The same stage, had the golden model given this value: after a mistake, say."""
        error = ((self.theirs - golden) / self.norms).to(self.error.dtype)
        error = error.nan_to_num_(HUGE).clamp_(-HUGE, HUGE)
        return replace(self, error=error.masked_fill_(~self.rows[:, None], 0))

    @cached_property
    def row_errors(self) -> Tensor:
        """[R] each row's L2 error over the golden row's norm."""
        return torch.linalg.vector_norm(self.error, dim=1)

    @cached_property
    def whitened(self) -> Tensor:
        """[R, W] each element's error over what round-off does to that element."""
        return (self.error / self.noise.element_levels).clamp_(-HUGE, HUGE)
