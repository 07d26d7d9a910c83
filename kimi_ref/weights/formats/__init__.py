"""How weights are stored: one file for each quantised format, behind `Format`."""

from kimi_ref.weights.formats.awq import Awq, decode_awq
from kimi_ref.weights.formats.base import FLOATS, Format, Header, TensorShape
from kimi_ref.weights.formats.codes import E2M1
from kimi_ref.weights.formats.fp8 import Fp8, decode_fp8, encode_fp8
from kimi_ref.weights.formats.gptq import Gptq, decode_gptq
from kimi_ref.weights.formats.int8 import Int8, decode_int8
from kimi_ref.weights.formats.memory import decode_plain
from kimi_ref.weights.formats.mlx_affine import MlxAffine, decode_mlx_affine
from kimi_ref.weights.formats.mxfp4 import Mxfp4, decode_mxfp4, encode_mxfp4
from kimi_ref.weights.formats.mxfp8 import Mxfp8, decode_mxfp8
from kimi_ref.weights.formats.nvfp4 import Nvfp4, decode_nvfp4
from kimi_ref.weights.formats.packed_int import (
    PackedInt,
    decode_int4,
    decode_int4_asymmetric,
    encode_int4,
)
from kimi_ref.weights.formats.undecodable import Undecodable

# The usual variants. `dataclasses.replace(FORMATS["gptq"], bits=3, block=(1, 64))` makes others.
FORMATS: dict[str, Format] = {
    "mxfp4": Mxfp4(),
    "mxfp4-quark": Mxfp4(layout="quark"),
    "mxfp4-mlx": Mxfp4(layout="mlx"),
    "nvfp4": Nvfp4(),
    "nvfp4-compressed-tensors": Nvfp4(layout="compressed-tensors"),
    "fp8": Fp8(),
    "fp8-block": Fp8(layout="compressed-tensors"),
    "fp8-channel": Fp8(layout="compressed-tensors", block=(1, None)),
    "fp8-tensor": Fp8(layout="compressed-tensors", block=(None, None)),
    "mxfp8": Mxfp8(),
    "int4": PackedInt(),
    "int4-asymmetric": PackedInt(zero_point=True),
    "int8": Int8(),
    "int8-asymmetric": Int8(zero_point=True),
    "awq": Awq(),
    "gptq": Gptq(),
    "mlx-affine": MlxAffine(),
}

__all__ = [
    "E2M1",
    "FLOATS",
    "FORMATS",
    "Format",
    "Header",
    "TensorShape",
    "Undecodable",
    "decode_awq",
    "decode_fp8",
    "decode_gptq",
    "decode_int4",
    "decode_int4_asymmetric",
    "decode_int8",
    "decode_mlx_affine",
    "decode_mxfp4",
    "decode_mxfp8",
    "decode_nvfp4",
    "decode_plain",
    "encode_fp8",
    "encode_int4",
    "encode_mxfp4",
]
