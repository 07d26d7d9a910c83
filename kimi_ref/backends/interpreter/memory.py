"""Loads and stores as NumPy indexing. Triton's interpreter copies one element at a time."""

import functools
import types
from typing import Any

import numpy as np
from triton._C.libtriton import ir
from triton.runtime import interpreter as stock

from kimi_ref.backends.interpreter.arithmetic import GpuArithmetic, Handle, numpy_type, rounded

FIRST_ADDRESS = 4096  # NumPy would take an array at address 0 for one without memory


@functools.cache
def _memory(dtype: np.dtype) -> np.ndarray:
    """The whole address space, as one array."""
    interface = {"data": (FIRST_ADDRESS, False), "shape": (2**56,), "typestr": dtype.str}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _indices(addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
    indices = addresses.view(np.int64) - FIRST_ADDRESS
    indices >>= dtype.itemsize.bit_length() - 1
    return indices


def _spread(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if x.shape == shape:
        return x
    out = np.empty(shape, x.dtype)
    out[...] = x
    return out


def _window(block: Any, checked: Any, dtype: np.dtype) -> tuple[np.ndarray, tuple[slice, ...]]:
    """The memory under a block pointer that is in bounds, and where in the block that lies."""
    address, parts, strides = block.base.data.item() - FIRST_ADDRESS, [], []
    for axis, size in enumerate(block.block_shape):
        offset, start, stop = block.offsets[axis].data.item(), 0, size
        if axis in checked:
            start = max(0, -offset)
            stop = max(start, min(size, block.shape[axis].data.item() - offset))
        strides.append(block.strides[axis].data.item() * dtype.itemsize)
        address += (offset + start) * strides[-1]
        parts.append(slice(start, stop))
    shape = [part.stop - part.start for part in parts]
    return np.ndarray(shape, dtype, _memory(dtype), address * all(shape), strides), tuple(parts)


class Builder(GpuArithmetic):
    """Masks and values may come unbroadcast."""

    def create_addptr(self, ptr: Handle, offset: Handle) -> Handle:
        width = numpy_type(ptr.dtype.element_ty).itemsize
        step = offset.data.astype(np.uint64)  # a negative step wraps round, and still adds up
        step *= width
        return Handle(ptr.data + step, ptr.dtype)

    def create_load(self, ptr: Handle, *_: Any) -> Handle:
        dtype = numpy_type(ptr.dtype.element_ty)
        return Handle(_memory(dtype).take(_indices(ptr.data, dtype)), ptr.dtype.element_ty)

    def create_masked_load(
        self, ptrs: Handle, mask: Handle, other: Handle | None, *_: Any, **__: Any
    ) -> Handle:
        element = ptrs.get_element_ty()
        dtype, fill = numpy_type(element), 0 if other is None else other.data
        shape = np.broadcast(ptrs.data, mask.data, fill).shape
        addresses = _spread(ptrs.data, shape)
        if np.count_nonzero(mask.data) == mask.data.size:
            return Handle(_memory(dtype).take(_indices(addresses, dtype)), element)
        out, wanted = np.empty(shape, dtype), _spread(mask.data.astype(bool, copy=False), shape)
        out[...] = fill
        out[wanted] = _memory(dtype).take(_indices(addresses[wanted], dtype))
        return Handle(out, element)

    def create_store(self, ptr: Handle, value: Handle, *_: Any) -> None:
        dtype = value.data.dtype
        _memory(dtype)[_indices(ptr.data, dtype)] = value.data

    def create_masked_store(self, ptrs: Handle, value: Handle, mask: Handle, *_: Any) -> None:
        addresses, data = ptrs.data, value.data
        if np.count_nonzero(mask.data) < mask.data.size:
            wanted = _spread(mask.data, addresses.shape)
            addresses, data = addresses[wanted], _spread(data, addresses.shape)[wanted]
        _memory(data.dtype)[_indices(addresses, data.dtype)] = data

    def create_make_block_ptr(self, *fields: Any) -> Any:
        return stock.BlockPointerHandle(*fields)

    def create_tensor_pointer_load(self, ptr: Any, checked: Any, padding: Any, *_: Any) -> Handle:
        element = ptr.base.get_element_ty()
        window, parts = _window(ptr, checked, numpy_type(element))
        out = np.zeros(ptr.block_shape, window.dtype)
        if padding == ir.PADDING_OPTION.PAD_NAN:
            out[...] = rounded(np.array([np.nan]), element).data
        out[parts] = window
        return Handle(out, element)

    def create_tensor_pointer_store(self, ptr: Any, value: Handle, checked: Any, *_: Any) -> None:
        window, parts = _window(ptr, checked, value.data.dtype)
        window[...] = _spread(value.data, tuple(ptr.block_shape))[parts]
