"""GPTQ: integers of 2, 3, 4 or 8 bits, transposed, and packed along the input channels.

    weight[:, j] = (code[:, j] - zero[:, g_idx[j]]) * scale[:, g_idx[j]]

The usual layout stores each zero point less one. The one that configs call `gptq_v2` does not.
GPTQModel takes the ones from a whole word at once, so there a zero of 0 borrows from its neighbour.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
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
    groups_of_columns,
    pack_bits,
    read_columns,
    round_to_integers,
    unpack_bits,
    words_for,
)


def _word_of_ones(bits: int) -> int:
    return (2**32 - 1) // (2**bits - 1)


def _zeros(qzeros: Tensor, bits: int, offset: int, borrows: bool = False) -> Tensor:
    """int32 [groups, out * bits / 32] -> [out, groups]. A zero of 0, less one, wraps round."""
    if borrows:
        qzeros, offset = qzeros + offset * _word_of_ones(bits), 0
    return (unpack_bits(qzeros, bits).T.int() + offset) % 2**bits


def decode_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor,
    dtype: torch.dtype = torch.float64,
    bits: int = 4,
) -> Tensor:
    """qweight int32 [in * bits / 32, out]; scales [groups, out]; g_idx [in] -> [out, in]"""
    group, zero = groups_of_columns(g_idx, len(scales)), _zeros(qzeros, bits, offset=1)
    return dequantise(unpack_bits(qweight.T, bits), scales.T[:, group], zero[:, group], dtype)


@dataclass(frozen=True, kw_only=True)
class Gptq(Format):
    block: BlockShape = (1, 128)
    zero_point: bool = True
    zero_offset: int = 1  # by how much the stored zero points fall short
    borrows: bool = False
    indexed: bool = True  # whether `g_idx` is stored; without it, groups are runs of columns
    scale_part = "scales"

    @property
    def name(self) -> str:
        return f"{self.bits}-bit GPTQ"

    @classmethod
    def recognise(cls, found: Mapping[str, Header], shape: TensorShape) -> Format | None:
        packed = found["qweight"].shape if "qweight" in found else ()
        bits = next((n for n in (4, 8, 2, 3) if packed == (words_for(shape[1], n), shape[0])), None)
        if not bits and "g_idx" not in found:
            return None
        groups = found["scales"].shape[:1] if "scales" in found else ()
        block = (1, guess_group(sum(groups), shape[1], 128))
        return cls(bits=bits or 4, block=block, indexed="g_idx" in found)

    def as_stated(self, stated: "Gptq") -> "Gptq":
        return replace(stated, indexed=self.indexed or stated.indexed)

    def parts(self, shape: TensorShape) -> dict[str, Header]:
        (rows, columns), groups = shape, self.grid(shape)[1]
        return {
            "qweight": Header((words_for(columns, self.bits), rows), "I32"),
            "qzeros": Header((groups, words_for(rows, self.bits)), "I32"),
            "scales": Header((groups, rows), "F16"),
        } | ({"g_idx": Header((columns,), "I32")} if self.indexed else {})

    def _in_order(self, shape: TensorShape) -> Tensor:
        return torch.arange(shape[1]) // self.block_in(shape)[1]

    def read(self, stored: Stored, shape: TensorShape, rows: slice) -> Coded:
        codes = unpack_bits(read_columns(stored, "qweight", rows).T, self.bits)[:, : shape[1]]
        scale = read_columns(stored, "scales", rows).T
        zero = _zeros(stored.whole("qzeros"), self.bits, self.zero_offset, self.borrows)
        zero = zero[: shape[0]][rows].byte()
        if self.indexed:
            group = groups_of_columns(stored.whole("g_idx"), scale.shape[1])
            if not group.equal(self._in_order(shape)):
                scale, zero = scale[:, group], zero[:, group]
        return Coded(codes, scale, zero)

    def decode(self, coded: Coded, dtype: torch.dtype) -> Tensor:
        group = 1 if coded.scale.shape == coded.codes.shape else self.block[1]
        return dequantise(coded.codes, coded.scale, coded.zero, dtype, group)

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        codes, scale, zero = round_to_integers(weight, self.bits, self.block, True, torch.float16)
        qzeros = pack_bits((zero.T.int() - self.zero_offset) % 2**self.bits, self.bits)
        if self.borrows:
            qzeros = pack_bits(zero.T, self.bits) - self.zero_offset * _word_of_ones(self.bits)
        return {
            "qweight": pack_bits(codes, self.bits).T.contiguous(),
            "qzeros": qzeros,
            "scales": scale.T.contiguous(),
        } | ({"g_idx": self._in_order(weight.shape).int()} if self.indexed else {})
