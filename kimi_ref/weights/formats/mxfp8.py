"""MXFP8: 8-bit floats (E4M3), and a power of two for each 32 of them.

weight = code * 2^(scale - 127)
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.weights.formats.base import BlockShape, Coded, Format, Header, TensorShape
from kimi_ref.weights.formats.codes import E4M3_MAX, join_blocks, split_blocks
from kimi_ref.weights.formats.fp8 import Fp8, decode_fp8

BLOCK = (1, 32)


def _powers(scale: Tensor) -> Tensor:
    if scale.max() == 255:
        raise InputError("an MXFP8 scale is 255, which means NaN")
    return (scale.double() - 127).exp2()


def decode_mxfp8(weight: Tensor, scale: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """weight e4m3 [out, in]; scale uint8 [out, in / 32] -> [out, in]"""
    return decode_fp8(weight, _powers(scale), dtype, BLOCK)


@dataclass(frozen=True, kw_only=True)
class Mxfp8(Fp8):
    block: BlockShape = BLOCK
    layout: Literal["compressed-tensors"] = "compressed-tensors"
    name = "MXFP8"

    @classmethod
    def recognise(cls, found: Mapping[str, Header], shape: TensorShape) -> Format | None:
        dtypes = [found[part].dtype for part in ("weight", "weight_scale") if part in found]
        return cls() if dtypes == ["F8_E4M3", "U8"] else None

    def parts(self, shape: TensorShape) -> dict[str, Header]:
        return super().parts(shape) | {"weight_scale": Header(self.grid(shape), "U8")}

    def decode(self, coded: Coded, dtype: torch.dtype) -> Tensor:
        return decode_mxfp8(coded.codes, coded.scale, dtype)

    def scales(self, coded: Coded) -> Tensor:
        return _powers(coded.scale)

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        blocks = split_blocks(weight, BLOCK)
        power = (blocks.abs().amax(3, keepdim=True) / E4M3_MAX).log2().ceil().clamp(-127, 127)
        codes = join_blocks(blocks / power.exp2(), weight).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": (power[:, 0, :, 0] + 127).byte()}
