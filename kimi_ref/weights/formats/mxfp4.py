"""MXFP4: 4-bit floats (E2M1), two to a byte, and a power of two for each 32 of them.

    weight = E2M1[code] * 2^(scale - 127)

K3's routed experts are released so. Makers agree on the bytes, and differ in the names.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.weights.formats.base import Coded, Format, Header, Stored, TensorShape
from kimi_ref.weights.formats.codes import (
    E2M1,
    E2M1_BY_CODE,
    e2m1_levels,
    require_whole_groups,
    round_to_e2m1,
)
from kimi_ref.weights.formats.memory import by_byte, copy_as, look_up

GROUP = 32
_PARTS = {
    "compressed-tensors": ("weight_packed", "weight_scale"),
    "quark": ("weight", "weight_scale"),  # and ModelOpt
    "mlx": ("weight", "scales"),  # which holds the bytes in 32-bit words
}


@cache
def _pairs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """[255 scales, 256 bytes, 2], each product rounded once."""
    codes = torch.tensor(E2M1_BY_CODE, dtype=torch.float64)
    powers = torch.tensor([2.0 ** (n - 127) for n in range(255)], dtype=torch.float64)
    return by_byte(powers[:, None] * codes).to(device, dtype)


def decode_mxfp4(packed: Tensor, scale: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """packed uint8 [out, in / 2], low nibble first; scale uint8 [out, in / 32] -> [out, in]"""
    if scale.max() == 255:
        raise InputError("an MXFP4 scale is 255, which means NaN")
    index = copy_as(packed, torch.int32).view(*scale.shape, -1)
    index += 256 * scale.int()[..., None]
    return look_up(_pairs(dtype, packed.device), index).view(*scale.shape[:-1], -1)


def encode_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] -> packed uint8 [out, in / 2], scale uint8 [out, in / 32]"""
    require_whole_groups(weight.shape[1], GROUP)
    groups = weight.double().unflatten(-1, (-1, GROUP))
    power = (groups.abs().amax(-1) / E2M1[-1]).log2().ceil().clamp(-127, 127)
    return round_to_e2m1(groups, power.exp2()), (power + 127).byte()


@dataclass(frozen=True, kw_only=True)
class Mxfp4(Format):
    layout: Literal["compressed-tensors", "quark", "mlx"] = "compressed-tensors"
    name = "MXFP4"

    @property
    def levels(self) -> Tensor:
        return e2m1_levels()

    @property
    def scale_part(self) -> str:
        return _PARTS[self.layout][1]

    @classmethod
    def recognise(cls, found: Mapping[str, Header], shape: TensorShape) -> Format | None:
        dtypes = {part: header.dtype for part, header in found.items()}
        if "weight_packed" in dtypes:
            return cls() if dtypes["weight_packed"] == "U8" else None
        if dtypes.get("weight_scale") == "U8" and dtypes.get("weight", "U8") == "U8":
            return cls(layout="quark") if "weight" in dtypes else cls()
        words = Header((shape[0], shape[1] // 8), "U32")
        if dtypes.get("scales") != "U8" or found.get("weight") != words:
            return None
        is_nvfp4 = found["scales"].shape == (shape[0], shape[1] // 16)
        return None if is_nvfp4 else cls(layout="mlx")

    def parts(self, shape: TensorShape) -> dict[str, Header]:
        (rows, columns), (codes, scale) = shape, _PARTS[self.layout]
        per_item, dtype = (8, "U32") if self.layout == "mlx" else (2, "U8")
        return {
            codes: Header((rows, columns // per_item), dtype),
            scale: Header(self.grid(shape), "U8"),
        }

    def read(self, stored: Stored, shape: TensorShape, rows: slice) -> Coded:
        require_whole_groups(shape[1], GROUP)
        codes, scale = _PARTS[self.layout]
        packed = stored.read(codes, rows).view(torch.uint8)
        return Coded(packed, self.read_grid(stored, scale, shape, rows))

    def decode(self, coded: Coded, dtype: torch.dtype) -> Tensor:
        return decode_mxfp4(coded.codes, coded.scale, dtype)

    def scales(self, coded: Coded) -> Tensor:
        return (coded.scale.double() - 127).exp2()

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        packed, scale = encode_mxfp4(weight)
        codes = packed.view(torch.uint32) if self.layout == "mlx" else packed
        return dict(zip(_PARTS[self.layout], (codes, scale), strict=True))
