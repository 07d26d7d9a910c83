"""NVFP4: 4-bit floats (E2M1), an FP8 scale for each 16, and one float32 for the whole matrix.

weight = E2M1[code] * (scale * global_scale)      ModelOpt's `weight_scale_2`
weight = E2M1[code] * (scale / global_scale)      compressed-tensors' `weight_global_scale`
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kimi_ref.weights.formats.base import BlockShape, Coded, Format, Header, Stored, TensorShape
from kimi_ref.weights.formats.codes import (
    E2M1,
    E2M1_BY_CODE,
    E4M3_MAX,
    e2m1_levels,
    finite,
    require_whole_groups,
    round_to_e2m1,
    working_dtype,
)
from kimi_ref.weights.formats.memory import by_byte, copy_as, look_up

_PARTS = {
    "modelopt": ("weight", "weight_scale_2"),
    "compressed-tensors": ("weight_packed", "weight_global_scale"),
}


def _scales(scale: Tensor, global_scale: Tensor, divide: bool, dtype: torch.dtype) -> Tensor:
    scale, global_scale = scale.to(dtype), finite(global_scale.to(dtype))
    return finite(scale / global_scale if divide else scale * global_scale)


def decode_nvfp4(
    packed: Tensor,
    scale: Tensor,
    global_scale: Tensor,
    dtype: torch.dtype = torch.float64,
    divide: bool = False,
) -> Tensor:
    """packed uint8 [out, in / 2], low nibble first; scale e4m3 [out, in / 16] -> [out, in]"""
    work = working_dtype(dtype)
    pairs = by_byte(torch.tensor(E2M1_BY_CODE)).to(packed.device, work)
    levels = look_up(pairs, copy_as(packed, torch.int32)).view(*scale.shape, -1)
    return levels.mul_(_scales(scale, global_scale, divide, work)[..., None]).flatten(-2).to(dtype)


@dataclass(frozen=True, kw_only=True)
class Nvfp4(Format):
    block: BlockShape = (1, 16)
    layout: Literal["modelopt", "compressed-tensors"] = "modelopt"
    name = "NVFP4"

    @property
    def levels(self) -> Tensor:
        return e2m1_levels()

    @property
    def global_part(self) -> str:
        return _PARTS[self.layout][1]

    @property
    def divides(self) -> bool:
        """Whether the global scale is stored as its reciprocal."""
        return self.layout == "compressed-tensors"

    @classmethod
    def recognise(cls, found: Mapping[str, Header], shape: TensorShape) -> Format | None:
        dtypes = {part: header.dtype for part, header in found.items()}
        for variant in (cls(layout="compressed-tensors"), cls()):
            codes, global_part = _PARTS[variant.layout]
            if dtypes.get(codes) == "U8" and dtypes.get("weight_scale") == "F8_E4M3":
                return variant
            if global_part in dtypes and dtypes.get(codes, "U8") == "U8":
                return variant
        return None

    def parts(self, shape: TensorShape) -> dict[str, Header]:
        return {
            _PARTS[self.layout][0]: Header((shape[0], shape[1] // 2), "U8"),
            "weight_scale": Header(self.grid(shape), "F8_E4M3"),
            self.global_part: Header((1,) if self.divides else (), "F32"),
        }

    def read(self, stored: Stored, shape: TensorShape, rows: slice) -> Coded:
        require_whole_groups(shape[1], self.block_in(shape)[1])
        packed = stored.read(_PARTS[self.layout][0], rows)
        global_scale = stored.whole(self.global_part).reshape(1, 1).expand(len(packed), 1)
        scale = self.read_grid(stored, "weight_scale", shape, rows)
        return Coded(packed, scale, global_scale=global_scale)

    def decode(self, coded: Coded, dtype: torch.dtype) -> Tensor:
        assert coded.global_scale is not None
        return decode_nvfp4(coded.codes, coded.scale, coded.global_scale, dtype, self.divides)

    def scales(self, coded: Coded) -> Tensor:
        assert coded.global_scale is not None
        return _scales(coded.scale, coded.global_scale, self.divides, torch.float64)

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        group = self.block_in(weight.shape)[1]
        require_whole_groups(weight.shape[1], group)
        groups = weight.double().unflatten(-1, (-1, group))
        ideal = groups.abs().amax(-1) / E2M1[-1]
        factor = ideal.max() / E4M3_MAX if ideal.any() else ideal.new_ones(())
        scale = (ideal / factor).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
        return {
            _PARTS[self.layout][0]: round_to_e2m1(groups, scale.double() * factor),
            "weight_scale": scale,
            self.global_part: (1 / factor[None] if self.divides else factor).float(),
        }
