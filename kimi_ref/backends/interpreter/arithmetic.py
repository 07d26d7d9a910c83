"""The operations that Triton's interpreter computes differently from a GPU.

It keeps bfloat16 and the 8-bit floats as unsigned integers. It adds and multiplies those integers,
and truncates or misrounds when it converts to them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter as stock

FLOAT8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
STORED_AS_BITS = {"bf16", *FLOAT8}
FLOAT8_VALUES = {
    name: torch.arange(256, dtype=torch.uint8).view(dtype).float().numpy()
    for name, dtype in FLOAT8.items()
}
NUMPY_TYPES: dict[str, np.dtype] = {}


class Handle(stock.TensorHandle):
    """An array and the Triton type of its elements. Unlike its base, it is cheap to make."""

    def __init__(self, data: np.ndarray, dtype: tl.dtype) -> None:
        self.data, self.dtype = data, dtype

    def set_attr(self, key: str, value: object) -> None:
        """Hints to the compiler have no use here."""


def numpy_type(dtype: tl.dtype) -> np.dtype:
    if dtype.name not in NUMPY_TYPES:
        NUMPY_TYPES[dtype.name] = stock._get_np_dtype(dtype)
    return NUMPY_TYPES[dtype.name]


def values(x: Handle) -> np.ndarray:
    """The numbers that `x` holds, in a type that NumPy can compute with."""
    name = x.dtype.name
    if name == "bf16":
        return np.left_shift(x.data, 16, dtype=np.uint32).view(np.float32)
    return FLOAT8_VALUES[name][x.data] if name in FLOAT8 else x.data


def rounded(x: np.ndarray, dtype: tl.dtype) -> Handle:
    """`x` as `dtype`. Floats round to nearest, with ties to even."""
    if dtype.name == "bf16":
        x = x.astype(np.float32, copy=False)
        bits = x.view(np.uint32)
        high = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
        high[x != x] = 0x7FFF
        return Handle(high, dtype)
    if dtype.name in FLOAT8:
        largest = torch.finfo(FLOAT8[dtype.name]).max  # a GPU's conversion saturates
        narrow = torch.from_numpy(x.astype(np.float32).clip(-largest, largest))
        return Handle(narrow.to(FLOAT8[dtype.name]).view(torch.uint8).numpy(), dtype)
    return Handle(x.astype(numpy_type(dtype), copy=False), dtype)


def elementwise(function: Callable[..., np.ndarray], *operands: Handle) -> Handle:
    """`function` of the operands, in the first one's type unless it gives booleans."""
    result = function(*map(values, operands))
    return rounded(result, tl.int1 if result.dtype == bool else operands[0].dtype)


def fused_multiply_add(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return x.astype(np.float64) * y + z  # the product of two float32 is exact in float64


class GpuArithmetic(stock.InterpreterBuilder):
    """Triton's front end calls one method for each instruction. These replace the faulty ones."""

    tf32 = False

    def get_bf16(self, value: float) -> Handle:
        return rounded(np.array([value]), tl.bfloat16)

    def cast_impl(self, src: Handle, dst_type: tl.dtype) -> Handle:
        return rounded(values(src), dst_type.scalar)

    def create_fp_to_fp(self, src: Handle, dst_type: tl.dtype, rounding_mode: Any) -> Handle:
        floats = {*STORED_AS_BITS, "fp16", "fp32", "fp64"}
        known = {src.dtype.name, dst_type.scalar.name} <= floats
        if known and rounding_mode != ir.ROUNDING_MODE.RTZ:
            return self.cast_impl(src, dst_type)
        return super().create_fp_to_fp(src, dst_type, rounding_mode)

    def binary_op(self, lhs: Handle, rhs: Handle, op: Callable[..., np.ndarray]) -> Handle:
        if lhs.dtype.name in STORED_AS_BITS:
            return elementwise(op, lhs, rhs)
        result = op(lhs.data, rhs.data)
        return Handle(result, tl.int1 if result.dtype.kind == "b" else lhs.dtype)

    def create_expand_dims(self, arg: Handle, axis: int) -> Handle:
        return Handle(arg.data[(slice(None),) * axis + (None,)], arg.dtype)

    def unary_op(self, arg: Handle, op: Callable[..., np.ndarray]) -> Handle:
        return elementwise(op, arg)

    # A GPU's minimum and maximum drop a NaN, unless the kernel asks them to pass it on.
    def create_minnumf(self, lhs: Handle, rhs: Handle) -> Handle:
        return elementwise(np.fmin, lhs, rhs)

    def create_maxnumf(self, lhs: Handle, rhs: Handle) -> Handle:
        return elementwise(np.fmax, lhs, rhs)

    def create_clampf(self, x: Handle, low: Handle, high: Handle, propagate_nan: Any) -> Handle:
        if propagate_nan == tl.PropagateNan.ALL:
            return elementwise(np.clip, x, low, high)
        return self.create_minnumf(self.create_maxnumf(x, low), high)

    def create_fma(self, x: Handle, y: Handle, z: Handle) -> Handle:
        return elementwise(fused_multiply_add, x, y, z)

    def create_ashr(self, lhs: Handle, rhs: Handle) -> Handle:
        return elementwise(np.right_shift, lhs, rhs)  # the stock one writes to its operands

    def create_dot(self, a: Handle, b: Handle, acc: Handle, precision: Any, _: int) -> Handle:
        x, y = values(a), values(b)
        if self.tf32 and a.dtype.is_fp32() and precision == ir.INPUT_PRECISION.TF32:
            x, y = ((z.view(np.uint32) & 0xFFFFE000).view(np.float32) for z in (x, y))
        wide = np.promote_types(acc.data.dtype, np.float32)  # also exact for int8, and far faster
        product = x.astype(wide, copy=False) @ y.astype(wide, copy=False)
        return rounded(product + acc.data, acc.dtype)
