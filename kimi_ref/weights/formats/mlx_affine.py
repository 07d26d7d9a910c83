"""MLX's affine groups: unsigned integers of 2 to 8 bits in 32-bit words, lowest bits first.

    weight = code * scale + bias

A config may give each matrix its own bits and group size. The tensors' shapes say both.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kimi_ref.weights.formats.base import (
    FLOATS,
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
    finite,
    pack_bits,
    require_whole_groups,
    unpack_bits,
    words_for,
    working_dtype,
)


def decode_mlx_affine(
    weight: Tensor,
    scales: Tensor,
    biases: Tensor,
    dtype: torch.dtype = torch.float64,
    bits: int = 4,
) -> Tensor:
    """weight uint32 [out, in * bits / 32]; scales and biases [out, groups] -> [out, in]"""
    work = working_dtype(dtype)
    groups = dequantise(unpack_bits(weight, bits), scales, None, work).view(*scales.shape, -1)
    return groups.add_(finite(biases).to(work)[..., None]).flatten(1).to(dtype)


@dataclass(frozen=True, kw_only=True)
class MlxAffine(Format):
    block: BlockShape = (1, 64)
    zero_point: bool = True  # its bias, which need not be a whole number of steps
    scale_part = "scales"

    @property
    def name(self) -> str:
        return f"{self.bits}-bit MLX affine"

    @classmethod
    def recognise(cls, found: Mapping[str, Header], shape: TensorShape) -> Format | None:
        grid = found.get("scales") or found.get("biases")
        if grid is None or grid.dtype not in FLOATS:
            return None
        words = found["weight"].shape[-1:] if "weight" in found else ()
        bits = next((n for n in (4, 8, 2, 3, 5, 6) if words == (words_for(shape[1], n),)), 4)
        return cls(bits=bits, block=(1, guess_group(sum(grid.shape[-1:]), shape[1], 64)))

    def parts(self, shape: TensorShape) -> dict[str, Header]:
        grid = Header(self.grid(shape), "BF16")
        codes = Header((shape[0], words_for(shape[1], self.bits)), "U32")
        return {"weight": codes, "scales": grid, "biases": grid}

    def read(self, stored: Stored, shape: TensorShape, rows: slice) -> Coded:
        require_whole_groups(shape[1], 32)
        codes, scale, bias = (stored.read(part, rows) for part in ("weight", "scales", "biases"))
        return Coded(codes, scale, bias=bias)

    def decode(self, coded: Coded, dtype: torch.dtype) -> Tensor:
        assert coded.bias is not None
        return decode_mlx_affine(coded.codes, coded.scale, coded.bias, dtype, self.bits)

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        group, top = self.block_in(weight.shape)[1], 2**self.bits - 1
        require_whole_groups(weight.shape[1], group)
        groups = weight.double().unflatten(-1, (-1, group))
        bias = groups.amin(-1).bfloat16()
        scale = ((groups.amax(-1) - bias) / top).bfloat16()
        codes = ((groups - bias[..., None]) / scale[..., None]).nan_to_num(0).round().clamp(0, top)
        packed = pack_bits(codes.flatten(1).byte(), self.bits).view(torch.uint32)
        return {"weight": packed, "scales": scale, "biases": bias}
