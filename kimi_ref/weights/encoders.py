"""Round-to-nearest encoders of the released formats. `formats.FORMATS` encodes every format."""

from kimi_ref.weights.formats.fp8 import encode_fp8
from kimi_ref.weights.formats.mxfp4 import encode_mxfp4
from kimi_ref.weights.formats.packed_int import encode_int4

__all__ = ["encode_fp8", "encode_int4", "encode_mxfp4"]
