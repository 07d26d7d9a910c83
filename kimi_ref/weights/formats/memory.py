"""Decoding at the speed of memory: cheap pages, and tables in place of arithmetic."""

import math

import numpy as np
import torch
from torch import Tensor

from kimi_ref.weights.formats.base import TensorShape

CPU = torch.device("cpu")


def allocate(shape: TensorShape, dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    """`torch.empty`, in pages that are cheap to touch: faults cost more than decoding does.

    NumPy asks for huge pages, and its `malloc` reuses the block just freed; torch's does neither.
    """
    size = math.prod(shape) * dtype.itemsize
    if device != CPU or size < 2**18:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64  # aligned as torch's own, since BLAS rounds by alignment
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


def copy_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return allocate(x.shape, dtype, x.device).copy_(x)


def decode_plain(weight: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    if weight.dtype == dtype:
        return weight
    return copy_as(weight, dtype) if weight.numel() >= 2**15 else weight.to(dtype).contiguous()


def by_byte(nibbles: Tensor) -> Tensor:
    """The values of the 16 codes [..., 16] -> each byte's two, low nibble first [..., 256, 2]"""
    byte = torch.arange(256)
    return torch.stack([nibbles[..., byte % 16], nibbles[..., byte // 16]], dim=-1)


def look_up(pairs: Tensor, index: Tensor) -> Tensor:
    """`pairs[index]`, flattened. Moving a pair as one wide element is several times faster."""
    wide = {2: torch.int32, 4: torch.int64, 8: torch.complex128}[pairs.itemsize]
    table, index = pairs.flatten().view(wide), index.flatten()
    out = allocate(index.shape, wide, index.device)
    return torch.index_select(table, 0, index, out=out).view(pairs.dtype)
