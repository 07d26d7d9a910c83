"""AutoAWQ's GEMM layout: 4-bit integers, transposed, with eight output channels to a word.

    weight = (code - zero) * scale

From its lowest nibble up, a word holds channels 0, 2, 4, 6, 1, 3, 5, 7. So do the zero points'.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from kimi_ref.weights.formats.base import (
    BlockShape,
    Coded,
    Format,
    Header,
    Stored,
    TensorShape,
    guess_group,
)
from kimi_ref.weights.formats.codes import (
    dequantise,
    pack_bits,
    read_columns,
    round_to_integers,
    unpack_bits,
    words_for,
)


def _unpack(words: Tensor) -> Tensor:
    """int32 [n, out / 8] -> uint8 [out, n]"""
    return rearrange(unpack_bits(words, 4), "n (word odd k) -> (word k odd) n", odd=2, k=4)


def _pack(codes: Tensor) -> Tensor:
    codes = torch.cat([codes, codes.new_zeros(-len(codes) % 8, codes.shape[1])])
    return pack_bits(rearrange(codes, "(word k odd) n -> n (word odd k)", odd=2, k=4), 4)


def decode_awq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, dtype: torch.dtype = torch.float64
) -> Tensor:
    """qweight int32 [in, out / 8]; qzeros int32 [groups, out / 8]; scales [groups, out]"""
    return dequantise(_unpack(qweight), scales.T, _unpack(qzeros), dtype)


@dataclass(frozen=True, kw_only=True)
class Awq(Format):
    block: BlockShape = (1, 128)
    zero_point: bool = True
    name = "AWQ"
    scale_part = "scales"

    @classmethod
    def recognise(cls, found: Mapping[str, Header], shape: TensorShape) -> Format | None:
        if "qweight" not in found and "qzeros" not in found:
            return None
        groups = found["scales"].shape[:1] if "scales" in found else ()
        return cls(block=(1, guess_group(sum(groups), shape[1], 128)))

    def parts(self, shape: TensorShape) -> dict[str, Header]:
        (rows, columns), groups = shape, self.grid(shape)[1]
        return {
            "qweight": Header((columns, words_for(rows, 4)), "I32"),
            "qzeros": Header((groups, words_for(rows, 4)), "I32"),
            "scales": Header((groups, rows), "F16"),
        }

    def read(self, stored: Stored, shape: TensorShape, rows: slice) -> Coded:
        first, last, _ = rows.indices(shape[0])
        words, kept = (
            slice(first // 8, words_for(last, 4)),
            slice(first % 8, first % 8 + last - first),
        )
        codes, zero = (_unpack(read_columns(stored, p, words))[kept] for p in ("qweight", "qzeros"))
        return Coded(codes, read_columns(stored, "scales", rows).T, zero)

    def decode(self, coded: Coded, dtype: torch.dtype) -> Tensor:
        return dequantise(coded.codes, coded.scale, coded.zero, dtype, self.block[1])

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        codes, scale, zero = round_to_integers(weight, 4, self.block, True, torch.float16)
        return {"qweight": _pack(codes), "qzeros": _pack(zero), "scales": scale.T.contiguous()}
