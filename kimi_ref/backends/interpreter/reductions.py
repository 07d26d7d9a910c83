"""`tl.reduce` and `tl.associative_scan`, a whole slice at a time and in any type."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.language import standard

from kimi_ref.backends.interpreter.arithmetic import Handle, rounded, values
from kimi_ref.backends.interpreter.syntax import BlockAsCondition
from kimi_ref.backends.interpreter.tensors import tensor_of

UFUNCS: dict[Callable, np.ufunc] = {
    standard._sum_combine: np.add,
    standard._prod_combine: np.multiply,
    standard._elementwise_max: np.fmax,
    standard._elementwise_min: np.fmin,
}


def reduce(input: Any, axis: Any, combine_fn: Callable, keep_dims: Any = False, **_: Any) -> Any:
    axis, keep_dims = tl.core._unwrap_if_constexpr((axis, keep_dims))
    if isinstance(input, tl.tensor) and combine_fn in UFUNCS:
        result = UFUNCS[combine_fn].reduce(values(input.handle), axis, keepdims=bool(keep_dims))
        return tensor_of(rounded(np.atleast_1d(result), input.dtype), result.shape)
    operands = [input] if isinstance(input, tl.tensor) else list(input)
    full = operands[0].handle.data
    shape = np.empty(full.shape, bool).any(axis, keepdims=bool(keep_dims)).shape
    arrays = [x.handle.data for x in operands]
    arrays = [x.ravel() if axis is None else np.moveaxis(x, axis, 0) for x in arrays]
    while len(arrays[0]) > 1:  # a block's sides are powers of two
        left, right = ([x[side::2] for x in arrays] for side in (0, 1))
        arrays = _combine(combine_fn, operands, left, right)
    return _results(input, operands, [x.reshape(shape or 1) for x in arrays], shape)


def associative_scan(
    input: Any, axis: Any, combine_fn: Callable, reverse: Any = False, **_: Any
) -> Any:
    axis = tl.core._unwrap_if_constexpr(axis)
    order = slice(None, None, -1 if reverse else 1)
    operands = [input] if isinstance(input, tl.tensor) else list(input)
    if isinstance(input, tl.tensor) and combine_fn in UFUNCS:
        result = UFUNCS[combine_fn].accumulate(values(input.handle).swapaxes(0, axis)[order])
        arrays = [rounded(result, input.dtype).data]
    else:
        arrays = [x.handle.data.swapaxes(0, axis)[order].copy() for x in operands]
        for i in range(1, len(arrays[0])):
            left, right = ([x[j : j + 1] for x in arrays] for j in (i - 1, i))
            for x, row in zip(arrays, _combine(combine_fn, operands, left, right), strict=True):
                x[i] = row[0]
    arrays = [x[order].swapaxes(0, axis) for x in arrays]
    return _results(input, operands, arrays, arrays[0].shape)


def _combine(
    combine_fn: Callable, like: list[tl.tensor], left: list[np.ndarray], right: list[np.ndarray]
) -> list[np.ndarray]:
    """The kernel's own function of each pair of elements."""
    pairs = [(x, y.dtype) for side in (left, right) for x, y in zip(side, like, strict=True)]

    def call(index: Any, shape: tuple[int, ...]) -> Sequence[tl.tensor]:
        out = combine_fn(*(tensor_of(Handle(x.ravel()[index], ty), shape) for x, ty in pairs))
        return [out] if isinstance(out, tl.tensor) else out

    size = left[0].size
    try:
        parts = [call(slice(None), (size,))]
    except BlockAsCondition:  # it is written for scalars, and branches on them
        parts = [call(slice(i, i + 1), ()) for i in range(size)]
    columns = zip(*parts, strict=True)
    return [np.concatenate([x.handle.data for x in xs]).reshape(left[0].shape) for xs in columns]


def _results(
    input: Any, like: list[tl.tensor], arrays: list[np.ndarray], shape: Sequence[int]
) -> Any:
    out = [tensor_of(Handle(x, y.dtype), tuple(shape)) for x, y in zip(arrays, like, strict=True)]
    return out[0] if isinstance(input, tl.tensor) else tuple(out)
