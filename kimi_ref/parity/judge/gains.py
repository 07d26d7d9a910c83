"""By how much each component of a stage is too large or too small in the dump.

Round-off is nearly uncorrelated with what a head or an expert contributes, and a fault is not.
So the error is regressed on each component's contribution. That pools many rows and channels, and
finds faults far below the round-off of any one row. A gain of 0.05 means 5% too large.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kimi_ref.parity.judge.noise import TINY, Noise, rms
from kimi_ref.parity.judge.stage import Components, Stage

# What the other components of its kind say about one's noise counts as so many twins.
POOL_WEIGHT = 3


def constant_rounding(dtype: torch.dtype) -> float:
    """An honest backend may round a constant, such as a scale, once. That is a gain like any other.

    Wider types get float16's allowance: their rows are held far closer than that anyway.
    """
    return max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps) / 2


@dataclass(frozen=True)
class Regression:
    """Least squares on one kind of component, with every element weighed by its noise."""

    noise: Noise
    components: Components
    vectors: Tensor  # [r, m, c] whitened
    # [P] each component's inner product with itself, the dump's error and the golden value.
    energies: Tensor
    with_error: Tensor
    with_golden: Tensor
    with_twins: Tensor  # [K, P] and with each twin's error

    @property
    def gains(self) -> Tensor:
        """[P] each component's gain, were it the only one that is off."""
        return self.with_error / self.energies.clamp(min=TINY)

    def joint_gains(self) -> Tensor:
        """[P] the gains fitted together, so that none is blamed for another like it."""
        components = self.components
        if components.vectors is None:  # pieces of rows do not overlap
            return self.gains
        places = components.owner[:, :, None] * components.count + components.owner[:, None]
        gram = self.energies.new_zeros(components.count**2, dtype=torch.float64)
        gram.index_add_(0, places.flatten(), (self.vectors @ self.vectors.mT).flatten().double())
        gram = gram.view(components.count, -1) + torch.diag(1e-6 * self.energies + TINY)
        return torch.linalg.solve(gram, self.with_error.double()).to(self.energies.dtype)

    @cached_property
    def budgets(self) -> Tensor:
        """[P] the largest honest gain of each; infinite for one that contributes nothing."""
        noise, present, size = self.noise, self.energies > 0, self.energies.sqrt()
        # Scaled like this, independent errors would make every component as noisy as one element.
        own, pooled, twins = (
            rms(self.with_twins, 0) / size,
            noise.whitened_level,
            len(noise.samples),
        )
        if (count := int(present.sum())) > POOL_WEIGHT:
            pooled = max(pooled, float(own[present].kthvalue(int(0.7 * count) + 1).values))
        if twins <= POOL_WEIGHT:
            own = ((twins * own**2 + POOL_WEIGHT * pooled**2) / (twins + POOL_WEIGHT)).sqrt()
        # A constant that scales the whole tap shows, larger, in a small component like it.
        resemblance = (self.with_golden / self.energies).abs().clamp(min=1)
        budgets = noise.widest_multiple * own.clamp(min=pooled) / size
        constants = constant_rounding(noise.dtype) * (resemblance + self.components.constants - 1)
        return (budgets + constants).where(present, torch.inf)


def _inner_products(stage: Stage, components: Components, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The whitened vectors [r, m, c], and their products [1 + N, r, m]: each with itself, then
    with each of `targets` [N, R, W]."""
    noise, rows = stage.noise, components.rows
    if components.vectors is None:
        pieces = (components.owner.shape[1], -1)
        vectors = noise.whitened_golden[rows] * stage.pooled[rows, None]
        if components.growth is not None:
            vectors = vectors * components.growth
        vectors = vectors.unflatten(-1, pieces)
        products = torch.stack([(x[rows].unflatten(-1, pieces) * vectors).sum(-1) for x in targets])
    else:
        width = components.vectors.shape[-1]
        unit = stage.norms[rows].to(targets.dtype) * noise.element_levels[rows, :width]
        weights = (stage.pooled[rows, None] / unit)[:, None]
        vectors = (components.vectors * weights).nan_to_num_(0, 0, 0)
        products = torch.einsum("nrc,rmc->nrm", targets[:, rows, :width], vectors)
    return vectors, torch.cat([torch.linalg.vector_norm(vectors, dim=-1).square()[None], products])


def regressions(stage: Stage) -> Iterator[Regression]:
    """One for each way in which the stage is taken apart."""
    noise, whole_rows = stage.noise, None
    if not stage.components:
        return
    targets = torch.cat([stage.whitened[None], noise.whitened_golden[None], noise.whitened])
    for components in stage.components:
        cut = components.vectors is None and components.growth is None
        if cut and components.owner.shape[1] == 1:  # all groupings of rows share these
            vectors, products = whole_rows = whole_rows or _inner_products(
                stage, components, targets
            )
        else:
            vectors, products = _inner_products(stage, components, targets)
        sums = products.new_zeros(len(products), components.count)
        sums.index_add_(1, components.owner.flatten(), products.flatten(1))
        yield Regression(noise, components, vectors, sums[0], sums[1], sums[2], sums[3:])
