"""FP8: 8-bit floats (E4M3), and a float scale for each block, each row or the whole matrix.

    weight = code * scale

K2 is released in blocks of 128 x 128. Its `weight_scale_inv` multiplies too, despite its name.
GPTQModel's divides, which only its config tells.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from kimi_ref.weights.formats.base import (
    BlockShape,
    Coded,
    Format,
    Header,
    Stored,
    TensorShape,
    guess_block,
)
from kimi_ref.weights.formats.codes import (
    E4M3_MAX,
    finite,
    join_blocks,
    split_blocks,
    working_dtype,
)

BLOCK = (128, 128)


def decode_fp8(
    weight: Tensor,
    scale: Tensor,
    dtype: torch.dtype = torch.float64,
    block: tuple[int, int] = BLOCK,
) -> Tensor:
    """weight e4m3 [out, in]; one scale per block, edge blocks being partial -> [out, in]"""
    work, (rows, columns) = working_dtype(dtype), weight.shape
    factors = finite(scale).to(work).repeat_interleave(block[0], dim=0)[:rows]
    factors = factors.repeat_interleave(block[1], dim=1)[:, :columns]
    return (factors * weight.to(work)).to(dtype)


def encode_fp8(weight: Tensor, block: BlockShape = BLOCK) -> tuple[Tensor, Tensor]:
    """[out, in] -> e4m3 [out, in], and a float32 scale for each block"""
    blocks = split_blocks(weight, block)
    scale = (blocks.abs().amax((1, 3), keepdim=True) / E4M3_MAX).float()
    codes = (blocks / scale).nan_to_num(0).clamp(-E4M3_MAX, E4M3_MAX)
    return join_blocks(codes, weight).to(torch.float8_e4m3fn), scale[:, 0, :, 0]


@dataclass(frozen=True, kw_only=True)
class Fp8(Format):
    bits: int = 8
    block: BlockShape = BLOCK
    # Quark and ModelOpt name the scale as compressed-tensors does.
    layout: Literal["deepseek", "compressed-tensors"] = "deepseek"
    divides: bool = False
    name = "FP8"

    @property
    def levels(self) -> Tensor:
        values = torch.arange(256).byte().view(torch.float8_e4m3fn).double()
        return values[values.isfinite()].unique()

    @property
    def scale_part(self) -> str:
        return "weight_scale_inv" if self.layout == "deepseek" else "weight_scale"

    @classmethod
    def recognise(cls, found: Mapping[str, Header], shape: TensorShape) -> Format | None:
        is_e4m3 = "weight" in found and found["weight"].dtype == "F8_E4M3"
        if is_e4m3 and "weight_scale" in found:
            block = guess_block(found["weight_scale"], shape, BLOCK)
            return cls(block=block, layout="compressed-tensors")
        if is_e4m3 or "weight_scale_inv" in found:
            return cls(block=guess_block(found.get("weight_scale_inv"), shape, BLOCK))
        return None

    def as_stated(self, stated: "Fp8") -> "Fp8":
        return replace(super().as_stated(stated), divides=stated.divides)

    def parts(self, shape: TensorShape) -> dict[str, Header]:
        grid = self.grid(shape)
        return {"weight": Header(shape, "F8_E4M3"), self.scale_part: Header(grid, "F32")}

    def read(self, stored: Stored, shape: TensorShape, rows: slice) -> Coded:
        scale = self.read_grid(stored, self.scale_part, shape, rows)
        return Coded(stored.read("weight", rows), scale)

    def scales(self, coded: Coded) -> Tensor:
        return coded.scale.double() ** (-1 if self.divides else 1)

    def decode(self, coded: Coded, dtype: torch.dtype) -> Tensor:
        width = self.block_in(coded.codes.shape)[1]
        if not self.divides:
            return decode_fp8(coded.codes, coded.scale, dtype, (1, width))
        finite(self.scales(coded))
        divisors = finite(coded.scale).to(work := working_dtype(dtype)).repeat_interleave(width, 1)
        return (coded.codes.to(work) / divisors[:, : coded.codes.shape[1]]).to(dtype)

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        codes, scale = encode_fp8(weight, self.block)
        return {
            "weight": codes,
            self.scale_part: (1 / scale).nan_to_num() if self.divides else scale,
        }
