"""Patches to vectors: a linear map, a resampled position table and, in clips, the time."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.op import Op
from kimi_ref.common.shapes import check_shapes
from kimi_ref.config import VisionConfig
from kimi_ref.vision.geometry import Geometry


def project_patches(patches: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """patches [N, 3, P, P]; weight [D, 3, P, P]; bias [D] -> [N, D]"""
    check_shapes("D3PP N3PP D", weight=weight, patches=patches, bias=bias)
    return F.linear(patches.flatten(1), weight.flatten(1), bias)


def resample_table(table: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """table [H0, W0, D]; index, weight [N, taps] -> [N, D]"""
    entries = table.flatten(0, 1)
    out = entries[index[:, 0]] * weight[:, :1]
    for tap in range(1, index.shape[1]):
        out = out + entries[index[:, tap]] * weight[:, tap, None]
    return out.to(table.dtype)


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
        self.resample = Op(resample_table)
        self.time = Op(time_embedding, width=config.width)

    def forward(self, x: Tensor, geometry: Geometry) -> Tensor:
        space = self.resample(self.weight, geometry.table_index, geometry.table_weight)
        time = self.time(geometry.time, dtype=geometry.table_weight.dtype)
        return x + (space + time.to(x.dtype))


class PatchEmbed(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.proj = PatchProjection(config)
        self.pos_emb = PositionEmbedding(config)

    def forward(self, patches: Tensor, geometry: Geometry) -> Tensor:
        """patches [N, 3, P, P] -> [N, D]"""
        x = self.pos_emb(self.proj(patches), geometry)
        return x.masked_fill(geometry.item[:, None] < 0, 0)  # padding may hold anything
