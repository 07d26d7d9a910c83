"""Patches to vectors. For the patch at a row and column of some frame:

    x = W patch + b + table[row, column] + time(frame)

The learned position table is first resized to the item's grid. A still image has no time term.
"""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from kimi_ref.common import checks
from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast, wide
from kimi_ref.config import VisionConfig
from kimi_ref.fast.tables import resample_table
from kimi_ref.vision.geometry import Geometry


@checks.project_patches
def project_patches(patches: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """patches [N, 3, P, P]; weight [D, 3, P, P]; bias [D] -> [N, D]"""
    return F.linear(patches.flatten(1), weight.flatten(1), bias)


def position_table(table: Tensor, geometry: Geometry, mode: str) -> Tensor:
    """Resize the table to each item's grid, as if it were an image. Every frame gets the same.

    table [rows, columns, D] -> [N, D]
    """
    image, items = rearrange(upcast(table), "h w d -> 1 d h w"), []
    for t, h, w in geometry.grids:
        resized = F.interpolate(image, (h, w), mode=mode)
        items.append(repeat(resized, "1 d h w -> (t h w) d", t=t))
    padding = int((geometry.item < 0).sum())
    return F.pad(torch.cat(items), (0, 0, 0, padding)).to(table.dtype)


def position_table_by_lookup(table: Tensor, geometry: Geometry, mode: str) -> Tensor:
    """The tuned form of `position_table`."""
    return resample_table(table, geometry.table_index, geometry.table_weight)


def time_embedding(time: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """The sines, then the cosines, of frame * 10000^(-i / (D / 2)); zero in stills.

    time [N], 0 in a still and 1 + the frame in a clip -> [N, D]
    """
    steps = torch.arange(width // 2, dtype=dtype, device=time.device) / (width // 2)
    angles = (time[:, None] - 1) * 10000.0**-steps
    return torch.cat([angles.sin(), angles.cos()], dim=1) * (time[:, None] > 0)


class PatchProjection(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        size = config.patch_size
        self.weight = nn.Parameter(torch.zeros(config.width, 3, size, size))
        self.bias = nn.Parameter(torch.zeros(config.width)) if config.patch_bias else None

    def forward(self, patches: Tensor) -> Tensor:
        return project_patches(patches, self.weight, self.bias)


class PositionEmbedding(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(*config.table_size, config.width))
        self.resample = Op(
            position_table, tuned=position_table_by_lookup, mode=config.interpolation
        )
        self.time = Op(time_embedding, width=config.width)

    def forward(self, x: Tensor, geometry: Geometry) -> Tensor:
        space = self.resample(self.weight, geometry)
        time = self.time(geometry.time, dtype=wide(space.dtype))
        return x + (space + time.to(x.dtype))


class PatchEmbed(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.proj = PatchProjection(config)
        self.pos_emb = PositionEmbedding(config)

    def forward(self, patches: Tensor, geometry: Geometry) -> Tensor:
        """patches [N, 3, P, P] -> [N, D]"""
        x = self.pos_emb(self.proj(patches), geometry)
        return x.masked_fill(geometry.item[:, None] < 0, 0)  # padding may hold anything, even NaN
