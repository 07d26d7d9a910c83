"""2D RoPE: pairs of channels turn alternately with the column and with the row."""

import torch
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.common.rotation import rotate_pairs


def rope2d_angles(position: Tensor, head_dim: int, theta: float, dtype: torch.dtype) -> Tensor:
    """Pair 2i turns by column * theta^(-4i / d), pair 2i + 1 by row * the same.

    position [N, 2] as (row, column) -> [N, d / 2]
    """
    steps = torch.arange(0, head_dim, 4, dtype=dtype, device=position.device) / head_dim
    row, column = position[:, :1] * theta**-steps, position[:, 1:] * theta**-steps
    return torch.stack([column, row], dim=-1).flatten(1)


def rope2d(x: Tensor, position: Tensor, theta: float = 10000.0) -> Tensor:
    """x [N, H, d]; position [N, 2] as (row, column) -> [N, H, d]"""
    angles = rope2d_angles(position, x.shape[-1], theta, wide(x.dtype))
    return rotate_pairs(x, angles.cos(), angles.sin())
