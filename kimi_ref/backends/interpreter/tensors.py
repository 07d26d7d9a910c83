"""Makes Triton's tensors cheaply: its own constructor works out the shape anew each time."""

import triton.language as tl

from kimi_ref.backends.interpreter.arithmetic import Handle

_FIELDS: dict[tuple[str, tuple[int, ...]], dict[str, object]] = {}


def tensor_of(handle: Handle, shape: tuple[int, ...]) -> tl.tensor:
    """The tensor that holds `handle`. A scalar has the shape (), and an array of one element."""
    key = handle.dtype.name, shape
    if key not in _FIELDS:
        dtype = tl.block_type(handle.dtype, list(shape)) if shape else handle.dtype
        _FIELDS[key] = vars(tl.tensor(None, dtype))
    tensor = object.__new__(tl.tensor)
    tensor.__dict__ = {**_FIELDS[key], "handle": handle}
    return tensor
