"""Opening a safetensors file, and writing one without holding its tensors in memory."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.files import refuse_lfs_pointer

_TORCH_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# The recorder runs on older versions of torch, which lack some of these.
DTYPES = {code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)}
DTYPE_NAMES = {dtype: code for code, dtype in DTYPES.items()}


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """Opened for each use, so that no mapping keeps the pages that were read resident."""
    from safetensors import SafetensorError, safe_open  # the recorder writes without it

    if not os.path.isfile(path):  # noqa: PTH113 - pathlib's raises on a name that is too long
        raise InputError(f"{path}: no such file")
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        refuse_lfs_pointer(path)
        raise InputError(f"{path}: truncated, or not a safetensors file ({error})") from error
    except OSError as error:
        raise InputError(f"{path}: {error}") from error


def write_safetensors(
    path: Path,
    headers: Mapping[str, tuple[Sequence[int], str]],
    blocks: Iterable[tuple[str, Tensor]],
    metadata: Mapping[str, str],
) -> None:
    """Write a file block by block. The library's own writer wants every tensor in memory at once.

    Args:
        headers: each tensor's shape, and its type as safetensors names it, such as "BF16".
        blocks: a tensor's name with its next values, which are cast to its type. Blocks of
            different tensors may come in any order. What no block fills stays zero.
    """
    dtypes = {name: DTYPES[code] for name, (_, code) in headers.items()}
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    offsets, end = {}, 0
    # The widest types go first, which keeps every tensor aligned.
    for name in sorted(headers, key=lambda name: -dtypes[name].itemsize):
        shape, code = headers[name]
        offsets[name], end = end, end + math.prod(shape) * dtypes[name].itemsize
        entries[name] = {"shape": shape, "dtype": code, "data_offsets": [offsets[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(start + end)
        for name, block in blocks:
            file.seek(start + offsets[name])
            offsets[name] += file.write(bytes_of(block.to(dtypes[name])))


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's values in row-major order, as they lie in a CPU's memory."""
    flat = tensor.detach().cpu().contiguous().flatten()
    # A tensor of one element or none counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
