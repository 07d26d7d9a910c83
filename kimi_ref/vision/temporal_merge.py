"""From patches to tokens: average an item's frames, then group each 2x2 block of patches."""

from functools import reduce

import torch
from torch import Tensor

from kimi_ref.common import checks


@checks.temporal_merge
def temporal_merge(x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """x [N, D]; index [M, 4, frames] and weight [M, frames] from the `Geometry` -> [M, 4, D]"""
    frames = (x[index[..., f]] * weight[:, f, None, None] for f in range(index.shape[-1]))
    return reduce(torch.add, frames).to(x.dtype)
