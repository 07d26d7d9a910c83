"""2D RoPE: pairs of channels turn alternately with the column and with the row."""

import torch
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.common.rotation import rotate_pairs
from kimi_ref.common.shapes import check_shapes
from kimi_ref.config import InputError


def rope2d_angles(position: Tensor, head_dim: int, theta: float, dtype: torch.dtype) -> Tensor:
    """Pair 2i turns by column * theta^(-4i / d), pair 2i + 1 by row * the same.

    position [N, 2] as (row, column) -> [N, d / 2]
    """
    if head_dim % 4:
        raise InputError(f"2D RoPE needs a head width that is a multiple of 4, got {head_dim}")
    steps = torch.arange(0, head_dim, 4, dtype=dtype, device=position.device) / head_dim
    row, column = position[:, :1] * theta**-steps, position[:, 1:] * theta**-steps
    return torch.stack([column, row], dim=-1).flatten(1)


def rope2d(x: Tensor, position: Tensor, theta: float = 10000.0) -> Tensor:
    """x [N, H, d]; position [N, 2] as (row, column) -> [N, H, d]"""
    check_shapes("NHd N2", x=x, position=position)
    angles = rope2d_angles(position, x.shape[-1], theta, wide(x.dtype))
    return rotate_pairs(x, angles.cos(), angles.sin())
