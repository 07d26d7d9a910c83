"""Where each patch lies: in which item, frame, row and column.

An item's grid is (t, h, w): its frames, and the rows and columns of patches in each. Its patches
come frame by frame and row by row, and the items follow one another.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.config import InputError, VisionConfig
from kimi_ref.fast.tables import merge_lookup, table_lookup


class Geometry(NamedTuple):
    item: Tensor  # [N] which item a patch belongs to; -1 in the padding of a patch buffer
    time: Tensor  # [N] 0 in a still, 1 + the frame in a clip
    position: Tensor  # [N, 2] row and column
    # Only the tuned forms read these; see `kimi_ref.fast.tables`.
    table_index: Tensor
    table_weight: Tensor
    merge_index: Tensor
    merge_weight: Tensor

    @property
    def grids(self) -> list[tuple[int, int, int]]:
        """The (t, h, w) of each item, which its last patch gives away."""
        last = self.item[self.item >= 0].bincount().cumsum(0) - 1
        corners = zip(self.time[last].tolist(), self.position[last].tolist(), strict=True)
        return [(max(time, 1), row + 1, column + 1) for time, (row, column) in corners]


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
    frame, row, column = torch.cartesian_prod(*map(torch.arange, grid)).unbind(1)
    item, time = torch.full_like(frame, number), (frame + 1) * (grid[0] > 1)
    position, table = torch.stack([row, column], dim=1), table_lookup(grid, config, dtype)
    merge_index, merge_weight = merge_lookup(grid, config, dtype)
    return Geometry(item, time, position, *table, first + merge_index, merge_weight)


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
