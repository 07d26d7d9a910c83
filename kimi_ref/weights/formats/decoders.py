"""The former home of these names. Import them from `kimi_ref.weights.formats`."""

from kimi_ref.weights.formats import (  # noqa: F401
    E2M1,
    Header,
    Shape,
    decode_fp8,
    decode_int4,
    decode_mxfp4,
    decode_plain,
)
from kimi_ref.weights.formats.memory import allocate  # noqa: F401
