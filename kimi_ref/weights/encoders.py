"""A public import path; the code is in `weights/formats/`."""

from kimi_ref.weights.formats.encoders import encode_fp8, encode_int4, encode_mxfp4

__all__ = ["encode_fp8", "encode_int4", "encode_mxfp4"]
