"""Python objects, as modules return them and people save them, to entries."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit
from kimi_ref.parity.dumps.entry import Entries, Entry, concatenated, is_media, put

MAX_NESTING = 3


def from_numpy(array: np.ndarray) -> Tensor:
    """NumPy holds a bfloat16 of ml_dtypes or JAX as two plain bytes."""
    if array.dtype.kind == "V" and array.dtype.itemsize == 2 and not array.dtype.names:
        return from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def as_entry(name: str, value: Any) -> Entry:
    if isinstance(value, Tensor):
        if value.is_meta or value.is_quantized or value.is_nested or value.layout != torch.strided:
            return Entry.unreadable(name, f"{name}: expected a dense tensor that holds its data")
        check_limit(name, value.nbytes, "unpacked bytes in one tensor")
        return Entry.of(name, value.detach())
    try:
        return Entry.of(name, from_numpy(np.asarray(value)))._replace(from_numpy=True)
    except (TypeError, ValueError, RuntimeError):
        return Entry.unreadable(name, f"{name}: expected a tensor, got {type(value).__name__}")


def _is_per_item(name: str, output: Any) -> bool:
    """A list, or a tower's tuple, of tensors that differ in their number of rows alone."""
    if not (isinstance(output, list) or (type(output) is tuple and is_media(name))):
        return False
    if not all(getattr(item, "ndim", 0) for item in output):
        return False
    return len({(tuple(item.shape[1:]), item.dtype) for item in output}) == 1


def _routing(name: str, tensors: list[Tensor]) -> dict[str, Tensor]:
    """Routers return choices and weights in either order, and some their logits as well."""
    choices = [x for x in tensors if not x.is_floating_point() and x.dtype != torch.bool]
    if len(choices) != 1:
        return {}
    if name.endswith("indexer"):
        return {f"{name}.topk_idx": choices[0]}
    weights = [x for x in tensors if x.is_floating_point() and x.shape == choices[0].shape]
    return {f"{name}.topk_idx": choices[0], f"{name}.topk_weight": weights[-1]} if weights else {}


def split_output(name: str, output: Any) -> Iterator[tuple[str, list[Any]]]:
    """Name the parts of a module's output, each as pieces to be joined along their first axis.

    A tuple's first tensor takes the module's name, and the others `name:1`, `name:2`...
    """
    if not isinstance(output, list | tuple):
        yield name, [output]
        return
    tensors = [x for x in output if isinstance(x, Tensor)]
    if _is_per_item(name, output):
        yield name, list(output)
    elif routing := _routing(name, tensors):
        yield from ((tap, [x]) for tap, x in routing.items())
    elif tensors:
        yield from ((f"{name}:{n}" if n else name, [x]) for n, x in enumerate(tensors))
    else:
        yield name, [output]


def mapping_entries(mapping: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Entries:
    """The keys of nested mappings are joined with dots."""
    entries: Entries = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            if depth == MAX_NESTING:
                raise InputError(f"{prefix}{key}: mappings are nested more than {depth} deep")
            for name, entry in mapping_entries(value, f"{prefix}{key}.", depth + 1).items():
                put(entries, name, entry)
        elif value is not None:
            for name, pieces in split_output(f"{prefix}{key}", value):
                put(entries, name, concatenated([as_entry(name, x) for x in pieces], 0))
    return entries
