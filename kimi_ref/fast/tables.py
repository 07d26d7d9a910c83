"""The position table and the merge as look-ups, which one exported graph can do for any grids.

Read their definitions first, in `kimi_ref.vision`. Each result is a weighted sum of a few rows, so
the grids need only decide which rows, and with what weights.
"""

from functools import reduce

import torch
from einops import rearrange, repeat
from torch import Tensor

from kimi_ref.common import checks
from kimi_ref.config import VisionConfig


def resampling_taps(old: int, new: int, mode: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Indices and weights [new, 2 or 4] that resample one axis as `F.interpolate` does."""
    centre = (torch.arange(new, dtype=dtype) + 0.5) * (old / new) - 0.5
    index = centre.floor()[:, None] + torch.tensor([0, 1] if mode == "bilinear" else [-1, 0, 1, 2])
    d = (index - centre[:, None]).abs()
    if mode == "bilinear":
        weight = 1 - d
    else:  # Keys' cubic with a = -0.75
        weight = torch.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return index.long().clamp(0, old - 1), weight


def table_lookup(
    grid: list[int], config: VisionConfig, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """For each patch of an item, the entries of the flattened table that it reads, and their
    weights: [patches, 4 or 16]"""
    (t, h, w), (table_h, table_w) = grid, config.table_size
    rows, row_weight = resampling_taps(table_h, h, config.interpolation, dtype)
    columns, column_weight = resampling_taps(table_w, w, config.interpolation, dtype)
    index = rows[:, None, :, None] * table_w + columns[:, None]
    weight = row_weight[:, None, :, None] * column_weight[:, None]
    each_patch = "h w i j -> (t h w) (i j)"
    return repeat(index, each_patch, t=t), repeat(weight, each_patch, t=t)


def resample_table(table: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """table [rows, columns, D]; index, weight [N, 4 or 16] from `table_lookup` -> [N, D]"""
    entries = table.flatten(0, 1)
    terms = (entries[index[:, i]] * weight[:, i, None] for i in range(index.shape[1]))
    return reduce(torch.add, terms).to(table.dtype)


def merge_lookup(
    grid: list[int], config: VisionConfig, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """For each token of an item, its patches [tokens, 4, max_frames] and each frame's weight
    [tokens, max_frames], which is 0 past the last frame."""
    (t, h, w), (a, b), frames = grid, config.merge_size, torch.arange(config.max_frames)
    patches = torch.arange(t * h * w).view(t, h, w)[frames.clamp(max=t - 1)]
    index = rearrange(patches, "t (h a) (w b) -> (h w) (a b) t", a=a, b=b)
    return index, repeat((frames < t).to(dtype) / t, "t -> m t", m=len(index))


@checks.temporal_merge
def temporal_merge(x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """x [N, D]; index [M, 4, frames] and weight [M, frames] from `merge_lookup` -> [M, 4, D]"""
    frames = (x[index[..., f]] * weight[:, f, None, None] for f in range(index.shape[-1]))
    return reduce(torch.add, frames).to(x.dtype)
