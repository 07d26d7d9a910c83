"""Writes a trace tap by tap, in the format that the file's suffix names."""

import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.files import staged
from kimi_ref.parity.dumps.entry import SetAside
from kimi_ref.parity.dumps.metadata import METADATA, metadata_of
from kimi_ref.parity.dumps.raw import RAW_DTYPES
from kimi_ref.weights.safetensors_io import DTYPE_NAMES, bytes_of, write_safetensors

ONE_TENSOR = (".npy", *RAW_DTYPES)


class _Spooled(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    start: int


class TraceWriter:
    """Use in a `with` block. The file appears when the block ends well, and not otherwise.

    A .npz, .pt or .pth file is written in that format, and any other as safetensors. A header
    comes first in a file but is known last, so the taps wait in a temporary file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if self.path.suffix.lower() in ONE_TENSOR:
            raise InputError(
                f"{path}: a {self.path.suffix} file holds one tensor, and a trace has several; "
                "write .safetensors, .npz or .pt"
            )
        self.set_aside: SetAside = {}
        self._taps: dict[str, _Spooled] = {}

    def __enter__(self) -> "TraceWriter":
        self._session = self._spooling()
        self._spool = self._session.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._session.__exit__(*error)

    def add(self, name: str, tensor: Tensor) -> None:
        if name in self._taps or name == METADATA:
            raise InputError(f"{self.path}: the name {name!r} is already taken")
        if tensor.dtype not in DTYPE_NAMES:
            raise InputError(f"{name}: a trace cannot hold {tensor.dtype}")
        self._taps[name] = _Spooled(tensor.dtype, list(tensor.shape), self._spool.tell())
        self._spool.write(bytes_of(tensor))

    @contextmanager
    def _spooling(self) -> Iterator[IO[bytes]]:
        formats = {".npz": self._write_npz, ".pt": self._write_torch, ".pth": self._write_torch}
        with staged(self.path) as target, tempfile.TemporaryFile(dir=target.parent) as spool:
            yield spool
            formats.get(self.path.suffix.lower(), self._write_safetensors)(target)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tap in self._taps.items():
            tensor = torch.empty(tap.shape, dtype=tap.dtype)
            self._spool.seek(tap.start)
            self._spool.readinto(bytes_of(tensor))  # type: ignore[attr-defined]
            yield name, tensor

    def _metadata_key(self) -> dict[str, str]:
        """For formats that have no metadata. With nothing set aside, they hold only tensors."""
        return {METADATA: json.dumps(metadata_of(self.set_aside))} if self.set_aside else {}

    def _write_safetensors(self, target: Path) -> None:
        headers = {name: (tap.shape, DTYPE_NAMES[tap.dtype]) for name, tap in self._taps.items()}
        write_safetensors(target, headers, self._tensors(), metadata_of(self.set_aside))

    def _write_torch(self, target: Path) -> None:
        with target.open("wb") as file:
            torch.save({**dict(self._tensors()), **self._metadata_key()}, file)

    def _write_npz(self, target: Path) -> None:
        with zipfile.ZipFile(target, "w") as archive:

            def add(name: str, array: np.ndarray) -> None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

            for name, tensor in self._tensors():
                add(name, _for_numpy(tensor).numpy())
            for name, text in self._metadata_key().items():
                add(name, np.array(text))


def _for_numpy(tensor: Tensor) -> Tensor:
    """Widened exactly: NumPy lacks bfloat16 and FP8, and its 16-bit integers are read as bits."""
    if tensor.dtype.itemsize > 2 or tensor.dtype in (torch.float16, torch.bool):
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.int()
