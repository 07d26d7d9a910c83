"""Everything that depends on the grids, worked out before the tower runs.

The tower then only gathers and multiplies, so one exported graph serves any grids.
"""

from typing import NamedTuple

import torch
from einops import rearrange, repeat
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.config import InputError, VisionConfig


class Geometry(NamedTuple):
    item: Tensor  # [N] which item a patch belongs to; -1 in the padding of a patch buffer
    time: Tensor  # [N] 0 in a still, 1 + the frame in a clip
    position: Tensor  # [N, 2] row and column
    table_index: Tensor  # [N, 4 or 16] the entries of the flattened position table that it reads
    table_weight: Tensor  # [N, 4 or 16] the interpolation weight of each
    merge_index: Tensor  # [M, 4, max_frames] the patches that make up each token
    merge_weight: Tensor  # [M, max_frames] 1 / frames, and 0 past an item's last frame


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


def checked_grids(grid_thws: Tensor, config: VisionConfig) -> list[list[int]]:
    """The (t, h, w) of each item. Grids of (h, w), as Kimi-VL has them, are stills."""
    if grid_thws.ndim != 2 or grid_thws.shape[1] not in (2, 3) or not len(grid_thws):
        raise InputError(f"grid_thws: expected shape [items, 3], got {list(grid_thws.shape)}")
    if grid_thws.is_floating_point():
        raise InputError(f"grid_thws: expected integers, got {grid_thws.dtype}")
    grids = [[1, *grid][-3:] for grid in grid_thws.tolist()]
    for t, *sides in grids:
        fits = all(
            0 < side <= config.max_side and side % merged == 0
            for side, merged in zip(sides, config.merge_size, strict=True)
        )
        if not (fits and 0 < t <= config.max_frames):
            raise InputError(
                f"grid_thws: {[t, *sides]} needs 1 to {config.max_frames} frames, and sides that "
                f"are multiples of {config.merge_size} up to {config.max_side}"
            )
    return grids


def token_counts(grid_thws: Tensor, config: VisionConfig) -> list[int]:
    """How many tokens each item becomes."""
    rows, columns = config.merge_size
    return [h * w // (rows * columns) for _, h, w in checked_grids(grid_thws, config)]


def _item(
    number: int, first: int, grid: list[int], config: VisionConfig, dtype: torch.dtype
) -> Geometry:
    """The geometry of item `number` alone, whose patches start at index `first`."""
    t, h, w = grid
    frame, row, column = torch.cartesian_prod(*map(torch.arange, grid)).unbind(1)
    table_h, table_w = config.table_size
    rows, row_weight = resampling_taps(table_h, h, config.interpolation, dtype)
    columns, column_weight = resampling_taps(table_w, w, config.interpolation, dtype)
    frames = torch.arange(config.max_frames)
    patches = first + torch.arange(t * h * w).view(t, h, w)[frames.clamp(max=t - 1)]
    a, b = config.merge_size
    merge_index = rearrange(patches, "t (h a) (w b) -> (h w) (a b) t", a=a, b=b)
    return Geometry(
        item=torch.full_like(frame, number),
        time=(frame + 1) * (t > 1),
        position=torch.stack([row, column], dim=1),
        table_index=(rows[row, :, None] * table_w + columns[column, None]).flatten(1),
        table_weight=(row_weight[row, :, None] * column_weight[column, None]).flatten(1),
        merge_index=merge_index,
        merge_weight=repeat((frames < t).to(dtype) / t, "t -> m t", m=len(merge_index)),
    )


def plan_geometry(
    grid_thws: Tensor,
    config: VisionConfig,
    dtype: torch.dtype = torch.float64,
    padding: int = 0,
) -> Geometry:
    """Plan a pass in `dtype` over these items, followed by `padding` unused patches."""
    items: list[Geometry] = []
    first = 0
    for number, grid in enumerate(checked_grids(grid_thws, config)):
        items.append(_item(number, first, grid, config, wide(dtype)))
        first += len(items[-1].item)
    zeros = Geometry(*(field.new_zeros(padding, *field.shape[1:]) for field in items[0]))
    items.append(  # the padding belongs to no item, and makes no token
        zeros._replace(
            item=zeros.item - 1,
            merge_index=zeros.merge_index[:0],
            merge_weight=zeros.merge_weight[:0],
        )
    )
    return Geometry(*(torch.cat(field).to(grid_thws.device) for field in zip(*items, strict=True)))
