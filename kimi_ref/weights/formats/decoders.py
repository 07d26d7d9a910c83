"""The quantised formats: how each is stored, and its exact decoding."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_ref.errors import InputError

Shape = tuple[int, ...]
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
CPU = torch.device("cpu")


class Header(NamedTuple):
    shape: Shape
    dtype: str  # as safetensors spells it


@dataclass(frozen=True)
class Blocking:
    """How many weights share a scale."""

    group: int = 32
    block: tuple[int, int] = (128, 128)


def stored_parts(kind: str, shape: Shape, blocking: Blocking) -> dict[str, Header]:
    """The tensors that hold a quantised `weight` of this shape, by what follows that name."""
    rows, columns = shape
    groups = (rows, -(-columns // blocking.group))
    if kind == "mxfp4":
        return {"_packed": Header((rows, columns // 2), "U8"), "_scale": Header(groups, "U8")}
    if kind == "int4":
        return {
            "_packed": Header((rows, -(-columns // 8)), "I32"),
            "_scale": Header(groups, "BF16"),
            "_shape": Header((2,), "I32"),
        }
    blocks = tuple(-(-size // side) for size, side in zip(shape, blocking.block, strict=True))
    return {"": Header(shape, "F8_E4M3"), "_scale_inv": Header(blocks, "F32")}


def stored_kind(name: str, headers: Mapping[str, Header]) -> str | None:
    """A tensor's own keys say whether it is quantised: the configs' ignore lists are incomplete."""
    if packed := headers.get(f"{name}_packed"):
        return "int4" if packed.dtype == "I32" else "mxfp4"
    if scale := headers.get(f"{name}_scale"):
        return "mxfp4" if scale.dtype == "U8" else "int4"
    plain = headers.get(name)
    return "fp8" if f"{name}_scale_inv" in headers or (plain and plain.dtype == "F8_E4M3") else None


def _finite(scale: Tensor) -> Tensor:
    if not scale.isfinite().all():
        raise InputError("a scale is not finite")
    return scale


def allocate(shape: Shape, dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    """`torch.empty`, in pages that are cheap to touch: faults cost more than decoding does.

    NumPy asks for huge pages, and its `malloc` reuses the block just freed; torch's does neither.
    """
    size = math.prod(shape) * dtype.itemsize
    if device != CPU or size < 2**18:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64  # aligned as torch's own, since BLAS rounds by alignment
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return allocate(x.shape, dtype, x.device).copy_(x)


def decode_plain(weight: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    return weight if weight.dtype == dtype else _copy(weight, dtype)


def _by_byte(nibbles: Tensor) -> Tensor:
    """The values of the 16 codes [..., 16] -> each byte's two, low nibble first [..., 256, 2]"""
    byte = torch.arange(256)
    return torch.stack([nibbles[..., byte % 16], nibbles[..., byte // 16]], dim=-1)


def _look_up(pairs: Tensor, index: Tensor) -> Tensor:
    """`pairs[index]`, flattened. Moving a pair as one wide element is several times faster."""
    wide = {2: torch.int32, 4: torch.int64, 8: torch.complex128}[pairs.itemsize]
    table, index = pairs.flatten().view(wide), index.flatten()
    out = allocate(index.shape, wide, index.device)
    return torch.index_select(table, 0, index, out=out).view(pairs.dtype)


@cache
def _mxfp4_pairs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """[255 scales, 256 bytes, 2], each product rounded once."""
    codes = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float64)
    powers = torch.tensor([2.0 ** (n - 127) for n in range(255)], dtype=torch.float64)
    return _by_byte(powers[:, None] * codes).to(device, dtype)


def decode_mxfp4(packed: Tensor, scale: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """packed uint8 [out, in / 2], low nibble first; scale uint8 [out, in / 32] -> [out, in]"""
    if scale.max() == 255:
        raise InputError("an MXFP4 scale is 255, which means NaN")
    index = _copy(packed, torch.int32).view(*scale.shape, -1)
    index += 256 * scale.int()[..., None]
    return _look_up(_mxfp4_pairs(dtype, packed.device), index).view(*scale.shape[:-1], -1)


def decode_int4(packed: Tensor, scale: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """packed int32 [out, in / 8], low bits first, offset by 8; scale [out, groups] -> [out, in]"""
    work = torch.promote_types(dtype, torch.float32)
    pairs = _by_byte(torch.arange(-8, 8)).to(packed.device, work)
    index = _copy(packed.flatten().view(torch.uint8), torch.int32)
    levels = _look_up(pairs, index).view(*scale.shape, -1)
    return levels.mul_(_finite(scale).to(work)[..., None]).flatten(-2).to(dtype)


def decode_fp8(
    weight: Tensor,
    scale: Tensor,
    dtype: torch.dtype = torch.float64,
    block: tuple[int, int] = (128, 128),
) -> Tensor:
    """weight e4m3 [out, in]; one scale per block, edge blocks being partial -> [out, in]"""
    work, (rows, columns) = torch.promote_types(dtype, torch.float32), weight.shape
    factors = _finite(scale).to(work).repeat_interleave(block[0], dim=0)[:rows]
    factors = factors.repeat_interleave(block[1], dim=1)[:, :columns]
    return (factors * weight.to(work)).to(dtype)
