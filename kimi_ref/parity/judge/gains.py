"""By how much each part of a stage is too large or too small in the dump.

Round-off is nearly uncorrelated with what a head or an expert contributes, and a fault is not.
So the error is regressed on each part's contribution. That pools many rows and channels, and
finds faults far below the round-off of any one row.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kimi_ref.parity.judge.noise import TINY, rms
from kimi_ref.parity.judge.stage import Parts, Stage

POOL_WEIGHT = 3  # what the other parts of its kind say about a part's noise counts as so many twins


def constant_rounding(dtype: torch.dtype) -> float:
    """An honest backend may round a constant, such as a scale, once. That is a gain like any other.

    Wider types get float16's allowance: their rows are held far closer than that anyway.
    """
    return max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps) / 2


@dataclass(frozen=True)
class Regression:
    """Weighted least squares on one kind of part. A gain of 0.05 means 5% too large."""

    stage: Stage
    parts: Parts

    def _lined_up(self, x: Tensor) -> Tensor:
        """[..., R, W] -> [..., r, m or 1, c], to meet the vectors."""
        x, vectors = x[..., self.parts.rows, :], self.parts.vectors
        if vectors is None:
            return x.unflatten(-1, (self.parts.owner.shape[1], -1))
        return x[..., None, : vectors.shape[-1]]

    @cached_property
    def vectors(self) -> Tensor:
        """[r, m, c] whitened, and zero in rows that may not be pooled."""
        stage, parts = self.stage, self.parts
        if parts.vectors is None:
            vectors = self._lined_up(stage.noise.golden)
        else:
            vectors = parts.vectors / stage.norms[parts.rows, None].to(parts.vectors.dtype)
        vectors = vectors.to(stage.error.dtype) / self._lined_up(stage.noise.element_levels)
        return vectors.nan_to_num_(0, 0, 0).masked_fill_(~stage.pooled[parts.rows, None, None], 0)

    def _by_part(self, x: Tensor) -> Tensor:
        """[..., r, m] -> [..., P]"""
        sums = x.new_zeros(*x.shape[:-2], self.parts.count)
        return sums.index_add_(-1, self.parts.owner.flatten(), x.flatten(-2))

    @cached_property
    def energies(self) -> Tensor:
        """[P] each part's sum of squares."""
        return self._by_part(torch.linalg.vector_norm(self.vectors, dim=-1).square())

    def products(self, whitened: Tensor) -> Tensor:
        """[..., R, W] -> [..., P] the inner product with each part."""
        x = self._lined_up(whitened)
        return self._by_part(torch.einsum("...rmc,rmc->...rm", x, self.vectors))

    def gains(self, whitened: Tensor) -> Tensor:
        """[..., R, W] -> [..., P] each part's gain, were it the only one that is off."""
        return self.products(whitened) / self.energies.clamp(min=TINY)

    def joint_gains(self) -> Tensor:
        """[P] the dump's gains, fitted together, so that no part is blamed for one like it."""
        parts, products = self.parts, self.products(self.stage.whitened)
        if parts.vectors is None:  # pieces of rows do not overlap
            return products / self.energies.clamp(min=TINY)
        places = parts.owner[:, :, None] * parts.count + parts.owner[:, None]
        gram = products.new_zeros(parts.count**2, dtype=torch.float64)
        gram.index_add_(0, places.flatten(), (self.vectors @ self.vectors.mT).flatten().double())
        gram = gram.view(parts.count, -1) + torch.diag(1e-6 * self.energies + TINY)
        return torch.linalg.solve(gram, products.double()).to(products.dtype)

    @cached_property
    def budgets(self) -> Tensor:
        """[P] the largest honest gain of each part; infinite for one that contributes nothing."""
        noise, present = self.stage.noise, self.energies > 0
        if not present.any():
            return torch.full_like(self.energies, torch.inf)
        twins, size = len(noise.samples), self.energies.sqrt()
        # Scaled like this, independent errors would make every part as noisy as one element.
        own = rms(self.gains(noise.whitened), 0) * size
        ranked = own[present].sort().values
        pooled = ranked[int(0.7 * len(ranked))] if len(ranked) > POOL_WEIGHT else 0 * ranked[0]
        pooled = pooled.maximum(rms(noise.whitened[:, noise.real].flatten(), 0))
        if twins <= POOL_WEIGHT:
            own = ((twins * own**2 + POOL_WEIGHT * pooled**2) / (twins + POOL_WEIGHT)).sqrt()
        # A constant that scales the whole tap shows, larger, in a small part that resembles it.
        resemblance = self.gains(noise.golden / noise.element_levels).abs().clamp(min=1)
        budgets = (1 + noise.tail / 2**0.5) * own.maximum(pooled) / size
        return (budgets + constant_rounding(noise.dtype) * resemblance).where(present, torch.inf)
