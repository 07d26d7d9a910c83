"""What round-off does to one tap, learnt from the twins.

Axes: K twins, R rows, W channels. Values and errors are in units of their golden row's norm.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kimi_ref.parity.judge.rounding import MULTIPLE, rounding

# A rough twin already rounds more than a backend must, so it gets a smaller multiple.
ROUGH_MULTIPLE = 1.5
FALSE_ALARM = 1e-3  # for a whole report, were the backend as noisy as a rough twin
TINY = 1e-30


def tail_for(questions: int) -> float:
    """How many standard deviations out none of so many honest answers should lie."""
    return math.sqrt(2 * math.log(questions / FALSE_ALARM))


def rms(x: Tensor, dim: int) -> Tensor:
    return x.square().mean(dim).sqrt()


def _row_medians(x: Tensor) -> Tensor:
    """[R, W] -> [R, 1]. On a CPU, numpy's selection is several times as fast as torch's."""
    if not x.is_cpu:
        return x.median(1, keepdim=True).values
    middle = (x.shape[1] - 1) // 2
    return torch.from_numpy(np.partition(x.detach().numpy(), middle)[:, middle, None])


def ordinary(levels: Tensor) -> Tensor:
    """The noise level of ordinary rows: high among them, but not raised by a few sensitive ones."""
    ranked = levels.sort().values
    if not len(ranked):
        return levels.new_zeros(())
    return ranked[int(0.9 * len(ranked))].minimum(2 * ranked[len(ranked) // 2])


def degrees_of_freedom(samples: Tensor) -> Tensor:
    """In how many directions each of N errors is spread: samples [K, N, M] -> [N].

    Errors that are spread over n directions have cosines of about 1 / sqrt(n) between twins.
    With too few twins to tell, this is infinite, which makes for the strictest budget.
    """
    if len(samples) < 4:
        return torch.full_like(samples[0, :, 0], torch.inf)
    gram = torch.einsum("inm,jnm->nij", samples, samples).double()
    first, second = torch.triu_indices(len(samples), len(samples), 1)
    energy = gram.diagonal(dim1=1, dim2=2).mean(1)
    freedom = energy.square() / gram[:, first, second].var(1)
    return freedom.nan_to_num(torch.inf).clamp(min=1).to(samples.dtype)


@dataclass(frozen=True)
class Noise:
    golden: Tensor  # [R, W]
    samples: Tensor  # [K, R, W] the twins' errors: the plain twin's, or several rough twins'
    real: Tensor  # [R] false on padding, where both of those are zero
    dtype: torch.dtype  # the backend's precision
    tail: float  # from `tail_for`

    def multiple(self, samples: Tensor) -> Tensor:
        """[N] how far over the twins' level an honest error of each of `samples` may lie.

        An error in many directions keeps close to its mean size. One in a single direction, as at
        an attention sink or in a massive channel, is now and then several times larger.
        """
        spread = 1 + self.tail / (2 * degrees_of_freedom(samples)).sqrt()
        return spread.clamp(min=MULTIPLE if len(samples) == 1 else ROUGH_MULTIPLE)

    @property
    def widest_multiple(self) -> float:
        """`multiple` for an error that has only one direction."""
        return 1 + self.tail / 2**0.5

    @cached_property
    def row_levels(self) -> Tensor:
        """[R] each row's L2 error, as the root mean square over the twins."""
        return rms(torch.linalg.vector_norm(self.samples, dim=2), 0)

    @cached_property
    def row_budgets(self) -> Tensor:
        """[R] a row has the ordinary rows' budget, or more if it is sensitive itself."""
        levels = self.row_levels.maximum(ordinary(self.row_levels[self.real]))
        return self.multiple(self.samples) * levels + rounding(self.dtype)

    @cached_property
    def element_levels(self) -> Tensor:
        """[R, W] the size of each element's error. Dividing by it "whitens" an error.

        A few twins say little about one element, so it is at least the product of its row's level
        and its channel's. Medians keep a massive channel from raising the others. An honest run
        may be exact where another rounds, so half a rounding of the element is added.
        """
        variance = self.samples.square().mean(0)
        shares = variance / variance.mean(1, keepdim=True).clamp(min=TINY)
        channels = shares.mean(0)
        channels = channels.maximum(channels.median()).clamp(min=TINY)
        rows = _row_medians(variance / channels)
        size = self.golden.abs()
        size = size.maximum(_row_medians(size))
        level = variance.maximum(rows * channels).sqrt() + rounding(self.dtype) / 2 * size
        return level.clamp(min=rounding(self.dtype) ** 2)

    @cached_property
    def whitened(self) -> Tensor:
        """[K, R, W] the twins' errors, each element over its level: about 1 or less."""
        return self.samples / self.element_levels

    @cached_property
    def whitened_level(self) -> float:
        """Their root mean square."""
        return float((self.whitened.square().mean((0, 2)).sum() / self.real.sum()).sqrt())

    @cached_property
    def whitened_golden(self) -> Tensor:
        """[R, W] the golden value, each element over its level."""
        return self.golden / self.element_levels

    @cached_property
    def whitened_row_budgets(self) -> Tensor:
        """[R] for the root mean square of a row's whitened error."""
        return self.multiple(self.whitened).clamp(min=MULTIPLE)
