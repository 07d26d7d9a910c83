"""compressed-tensors' `pack-quantized`: integers of 2 to 8 bits in 32-bit words, lowest bits first.

    weight = (code - zero) * scale

Without a zero point, zero is half the range: 8 for 4 bits. K2.5's routed experts are released so,
in groups of 32. The codes are packed along a row, but the zero points down a column.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.weights.formats.base import Coded, Format, Header, Stored, TensorShape, guess_block
from kimi_ref.weights.formats.codes import (
    dequantise,
    finite,
    groups_of_columns,
    pack_bits,
    round_to_integers,
    unpack_bits,
    words_for,
    working_dtype,
)
from kimi_ref.weights.formats.memory import by_byte, copy_as, look_up


def decode_int4(packed: Tensor, scale: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """packed int32 [out, in / 8], low bits first, offset by 8; scale [out, groups] -> [out, in]"""
    work = working_dtype(dtype)
    pairs = by_byte(torch.arange(-8, 8)).to(packed.device, work)
    index = copy_as(packed.flatten().view(torch.uint8), torch.int32)
    levels = look_up(pairs, index).view(*scale.shape, -1)
    return levels.mul_(finite(scale).to(work)[..., None]).flatten(-2).to(dtype)


def decode_int4_asymmetric(
    packed: Tensor, scale: Tensor, zero_point: Tensor, dtype: torch.dtype = torch.float64
) -> Tensor:
    """packed int32 [out, in / 8]; scale [out, groups]; zero_point int32 [out / 8, groups]"""
    zero = unpack_bits(zero_point.T, 4).T[: len(packed)]
    return dequantise(unpack_bits(packed, 4), scale, zero, dtype)


def encode_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] -> packed int32 [out, in / 8], scale bfloat16 [out, in / 32]"""
    parts = PackedInt().encode(weight)
    return parts["weight_packed"], parts["weight_scale"]


@dataclass(frozen=True, kw_only=True)
class PackedInt(Format):
    reordered: bool = False  # whether `weight_g_idx` names each column's group

    @property
    def name(self) -> str:
        return f"{'asymmetric ' * self.zero_point}INT{self.bits}"

    @classmethod
    def recognise(cls, found: Mapping[str, Header], shape: TensorShape) -> Format | None:
        packed = found.get("weight_packed")
        if packed.dtype != "I32" if packed else "weight" in found or "weight_scale" not in found:
            return None
        words = packed.shape[-1:] if packed else ()
        return cls(
            bits=next((n for n in (4, 8, 2, 3, 5, 6, 7) if words == (words_for(shape[1], n),)), 4),
            block=guess_block(found.get("weight_scale"), shape, cls.block),
            zero_point="weight_zero_point" in found,
            reordered="weight_g_idx" in found,
        )

    def as_stated(self, stated: "PackedInt") -> "PackedInt":
        return PackedInt(
            bits=stated.bits,
            block=stated.block,
            zero_point=self.zero_point or stated.zero_point,
            reordered=self.reordered or stated.reordered,
        )

    def parts(self, shape: TensorShape) -> dict[str, Header]:
        (rows, columns), (down, across) = shape, self.grid(shape)
        parts = {
            "weight_packed": Header((rows, words_for(columns, self.bits)), "I32"),
            "weight_scale": Header((down, across), "BF16"),
            "weight_shape": Header((2,), "I32"),
        }
        if self.zero_point and self.block[0] == 1:
            parts["weight_zero_point"] = Header((words_for(rows, self.bits), across), "I32")
        elif self.zero_point:  # that of a whole matrix is signed, and not packed
            parts["weight_zero_point"] = Header((down, across), "I8")
        if self.reordered:
            parts["weight_g_idx"] = Header((columns,), "I32")
        return parts

    def _is_k25(self, columns: int) -> bool:
        """K2.5's own kind is decoded straight from its words, which is faster."""
        whole_groups = columns % (self.block[1] or columns) == 0 and columns % 8 == 0
        return self.bits == 4 and whole_groups and not (self.zero_point or self.reordered)

    def _zeros(self, stored: Stored, shape: TensorShape, rows: slice, scale: Tensor) -> Tensor:
        half = 2 ** (self.bits - 1)
        if not self.zero_point:
            return torch.full(scale.shape, half)
        if self.block[0] != 1:
            return self.read_grid(stored, "weight_zero_point", shape, rows).int() + half
        words = stored.whole("weight_zero_point").reshape(-1, scale.shape[1])
        return unpack_bits(words.T, self.bits).T[: shape[0]][rows]

    def read(self, stored: Stored, shape: TensorShape, rows: slice) -> Coded:
        if (stated := stored.whole("weight_shape").tolist()) != list(shape):
            raise InputError(f"weight_shape says {stated}, but the config says {list(shape)}")
        packed = stored.read("weight_packed", rows)
        scale = self.read_grid(stored, "weight_scale", shape, rows)
        if self._is_k25(shape[1]):
            return Coded(packed, scale)
        zero = self._zeros(stored, shape, rows, scale)
        if self.reordered:
            group = groups_of_columns(stored.whole("weight_g_idx"), scale.shape[1])
            scale, zero = scale[:, group], zero[:, group]
        return Coded(unpack_bits(packed, self.bits)[:, : shape[1]], scale, zero)

    def decode(self, coded: Coded, dtype: torch.dtype) -> Tensor:
        if coded.zero is None:
            return decode_int4(coded.codes, coded.scale, dtype)
        group = 1 if self.reordered else self.block[1]
        return dequantise(coded.codes, coded.scale, coded.zero, dtype, group)

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        bits, width = self.bits, self.block_in(weight.shape)[1]
        codes, scale, zero = round_to_integers(
            weight, bits, self.block, self.zero_point, torch.bfloat16
        )
        parts = {
            "weight_packed": pack_bits(codes, bits),
            "weight_scale": scale,
            "weight_shape": torch.tensor(weight.shape, dtype=torch.int32),
        }
        if self.zero_point and self.block[0] == 1:
            parts["weight_zero_point"] = pack_bits(zero.T, bits).T.contiguous()
        elif self.zero_point:
            parts["weight_zero_point"] = (zero.int() - 2 ** (bits - 1)).char()
        if self.reordered:
            parts["weight_g_idx"] = torch.arange(weight.shape[1], dtype=torch.int32) // width
        return parts
