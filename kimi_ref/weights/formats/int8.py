"""Signed integers, one to a byte, with a scale for each group, each row or the whole matrix.

    weight = (code - zero) * scale

This is compressed-tensors' `int-quantized` and `naive-quantized`, and ModelOpt's INT8.
"""

from collections.abc import Mapping
from dataclasses import dataclass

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
from kimi_ref.weights.formats.codes import dequantise, round_to_integers


def decode_int8(
    weight: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: torch.dtype = torch.float64
) -> Tensor:
    """weight int8 [out, in]; scale [out, groups]; zero_point int8 [out, groups] -> [out, in]"""
    return dequantise(weight, scale, zero_point, dtype)


@dataclass(frozen=True, kw_only=True)
class Int8(Format):
    bits: int = 8  # a config may say that fewer of a byte's bits are used
    block: BlockShape = (1, None)

    @property
    def name(self) -> str:
        return f"{'asymmetric ' * self.zero_point}INT{self.bits}"

    @classmethod
    def recognise(cls, found: Mapping[str, Header], shape: TensorShape) -> Format | None:
        if "weight" not in found or found["weight"].dtype != "I8" or "weight_scale" not in found:
            return None
        block = guess_block(found["weight_scale"], shape, cls.block)
        return cls(block=block, zero_point="weight_zero_point" in found)

    def parts(self, shape: TensorShape) -> dict[str, Header]:
        parts = {"weight": Header(shape, "I8"), "weight_scale": Header(self.grid(shape), "BF16")}
        if self.zero_point:
            parts["weight_zero_point"] = Header(self.grid(shape), "I8")
        return parts

    def read(self, stored: Stored, shape: TensorShape, rows: slice) -> Coded:
        scale = self.read_grid(stored, "weight_scale", shape, rows)
        zero = self.read_grid(stored, "weight_zero_point", shape, rows) if self.zero_point else None
        return Coded(stored.read("weight", rows), scale, zero)

    def decode(self, coded: Coded, dtype: torch.dtype) -> Tensor:
        return dequantise(coded.codes, coded.scale, coded.zero, dtype, self.block[1])

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        codes, scale, zero = round_to_integers(
            weight, self.bits, self.block, self.zero_point, torch.bfloat16
        )
        half = 2 ** (self.bits - 1)
        parts = {"weight": (codes.int() - half).char(), "weight_scale": scale}
        if self.zero_point:
            parts["weight_zero_point"] = (zero.int() - half).char()
        return parts
