"""A scheme that has no decoder here. Its tensors are accounted for, and refused when read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from kimi_ref.errors import InputError
from kimi_ref.weights.formats.base import FLOATS, Format, Header, TensorShape

# Tensors that change what a layer computes, beyond decoding its weight.
UNKNOWN_PARTS = {
    "pre_quant_scale": "ModelOpt's AWQ or SmoothQuant (pre_quant_scale)",
    "svdquant_lora_a": "ModelOpt's SVDQuant",
    "input_rotation": "Quark's online rotation",
}


@dataclass(frozen=True, kw_only=True)
class Undecodable(Format):
    scheme: str

    @property
    def name(self) -> str:
        return self.scheme

    @classmethod
    def recognise(cls, found: Mapping[str, Header], shape: TensorShape) -> Format | None:
        """Asked last, so any codes with scales that are left are of an unknown kind."""
        codes = found.get("weight_packed") or found.get("weight")
        scale = found.get("weight_scale") or found.get("scales")
        if not (codes and scale) or codes.dtype in FLOATS:
            return None
        if (codes.dtype, scale.dtype) == ("U32", "U8"):
            mode = "nvfp4" if scale.shape[-1:] == (shape[1] // 16,) else "mxfp8"
            return cls(scheme=f"MLX's {mode}")
        return cls(scheme=f"a format of {codes.dtype} codes with {scale.dtype} scales")

    def parts(self, shape: TensorShape) -> dict[str, Header]:
        return {}

    def refuse(self, *arguments: object) -> NoReturn:
        raise InputError(f"{self.scheme} is not supported; pass this weight decoded instead")

    read = decode = encode = refuse  # type: ignore[assignment]
