"""Writes a trace tap by tap, which the safetensors library cannot."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.files import staged

FORMAT_VERSION = 1
VERSION_KEY = "format_version"
COPY_BYTES = 2**24
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bool: "BOOL",
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


class _Spooled(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    start: int
    size: int


class TraceWriter:
    """Use in a `with` block. The file appears when the block ends well, and not otherwise."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._taps: dict[str, _Spooled] = {}

    def __enter__(self) -> Self:
        self._session = self._spooling()
        self._spool = self._session.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._session.__exit__(*error)

    def add(self, name: str, tensor: Tensor) -> None:
        if name in self._taps or name == "__metadata__":
            raise InputError(f"{self.path}: the name {name!r} is already taken")
        if tensor.dtype not in DTYPE_NAMES:
            raise InputError(f"{name}: a trace cannot hold {tensor.dtype}")
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
        flat.view(tensor.shape).copy_(tensor.detach())
        start = self._spool.tell()
        self._spool.write(flat.view(torch.uint8).numpy().data)
        self._taps[name] = _Spooled(tensor.dtype, list(tensor.shape), start, flat.nbytes)

    @contextmanager
    def _spooling(self) -> Iterator[IO[bytes]]:
        # The header comes first in the file but is known last.
        with staged(self.path) as target, tempfile.TemporaryFile(dir=target.parent) as spool:
            yield spool
            with target.open("wb") as file:
                self._assemble(file)

    def _assemble(self, file: IO[bytes]) -> None:
        # Widest elements first, so that every tensor is aligned.
        taps = sorted(self._taps.items(), key=lambda item: -item[1].dtype.itemsize)
        header: dict[str, Any] = {"__metadata__": {VERSION_KEY: str(FORMAT_VERSION)}}
        end = 0
        for name, (dtype, shape, _, size) in taps:
            span = [end, end := end + size]
            header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": span}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tap in taps:
            self._spool.seek(tap.start)
            for done in range(0, tap.size, COPY_BYTES):
                file.write(self._spool.read(min(COPY_BYTES, tap.size - done)))
