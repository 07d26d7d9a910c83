"""The rotation behind the text's RoPE and the tower's. Pair i of channels turns by an angle a_i:

    y[2i]     = x[2i] cos a_i - x[2i + 1] sin a_i
    y[2i + 1] = x[2i] sin a_i + x[2i + 1] cos a_i

A pair is two neighbouring channels, not one from each half of the head.
"""

import torch
from torch import Tensor

from kimi_ref.common import checks


@checks.rotate_pairs
def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x [..., H, 2P]; cos, sin [..., P], the same for every head -> [..., H, 2P]"""
    even, odd = x[..., 0::2], x[..., 1::2]
    cos, sin = cos[..., None, :], sin[..., None, :]
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1)
    return turned.flatten(-2).to(x.dtype)
