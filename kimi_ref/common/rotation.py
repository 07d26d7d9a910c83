"""The rotation behind both RoPEs."""

import torch
from torch import Tensor

from kimi_ref.config import InputError


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn channels (2i, 2i + 1) by angle i, in every head.

    x [..., H, 2P]; cos, sin [..., P] -> [..., H, 2P]
    """
    if not x.shape[-1] == 2 * cos.shape[-1] == 2 * sin.shape[-1]:
        raise InputError(f"cos, sin: expected one angle for every two of {x.shape[-1]} channels")
    even, odd = x[..., 0::2], x[..., 1::2]
    cos, sin = cos[..., None, :], sin[..., None, :]
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1)
    return turned.flatten(-2).to(x.dtype)
