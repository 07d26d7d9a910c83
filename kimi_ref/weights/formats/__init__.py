"""How weights are stored: one file for each quantised format."""

from kimi_ref.weights.formats.decoders import E2M1, decode_fp8, decode_int4, decode_mxfp4

__all__ = ["E2M1", "decode_fp8", "decode_int4", "decode_mxfp4"]
