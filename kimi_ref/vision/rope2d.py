"""2D RoPE. In a head of d channels, the pairs turn alternately with a patch's column and its row:

    pair 2i     turns by column * theta^(-4i / d)
    pair 2i + 1 turns by row    * theta^(-4i / d)

Every frame of a clip has the same angles.
"""

import torch
from torch import Tensor

from kimi_ref.common import checks
from kimi_ref.common.precision import wide
from kimi_ref.common.rotation import rotate_pairs


@checks.rope2d_angles
def rope2d_angles(position: Tensor, head_dim: int, theta: float, dtype: torch.dtype) -> Tensor:
    """position [N, 2] as (row, column) -> the angle of each pair [N, d / 2]"""
    exponents = torch.arange(0, head_dim, 4, dtype=dtype, device=position.device) / head_dim
    frequencies = theta**-exponents
    row, column = position[:, :1], position[:, 1:]
    return torch.stack([column * frequencies, row * frequencies], dim=-1).flatten(1)


@checks.rope2d
def rope2d(x: Tensor, position: Tensor, theta: float = 10000.0) -> Tensor:
    """x [N, H, d]; position [N, 2] as (row, column) -> [N, H, d]"""
    angles = rope2d_angles(position, x.shape[-1], theta, wide(x.dtype))
    return rotate_pairs(x, angles.cos(), angles.sin())
