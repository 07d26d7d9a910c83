"""Writes a trace tap by tap, in the format that the file's suffix names."""

import json
import os
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.files import scratch_folder, staged, writing
from kimi_ref.parity.dumps import kl_base
from kimi_ref.parity.dumps.dump import Dump
from kimi_ref.parity.dumps.entry import Entry
from kimi_ref.parity.dumps.metadata import METADATA, Notes
from kimi_ref.parity.dumps.raw import RAW_DTYPES
from kimi_ref.weights.safetensors_io import DTYPE_NAMES, bytes_of, write_safetensors

ONE_TENSOR = (".npy", *RAW_DTYPES)


class Spool:
    """Tensors that wait in a file with no name, which even a killed process cannot leave behind."""

    def __init__(self, target: Path) -> None:
        folder = scratch_folder(target)
        with writing(target):
            self._target, self._file = target, tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def add(self, name: str, tensor: Tensor) -> Entry:
        shape, dtype, start = tuple(tensor.shape), tensor.dtype, self._file.seek(0, os.SEEK_END)
        with writing(self._target):
            self._file.write(bytes_of(tensor))

        def read() -> Tensor:
            value = torch.empty(shape, dtype=dtype)
            self._file.seek(start)
            self._file.readinto(bytes_of(value))
            return value

        return Entry(name, shape, read)


class TraceWriter:
    """Use in a `with` block. The file appears when the block ends well, and not otherwise.

    A .npz, .pt or .pth file is written in that format, and any other as safetensors. A header
    comes first in a file but is known last, so the taps wait in a spool.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if self.path.suffix.lower() in ONE_TENSOR:
            raise InputError(
                f"{path}: a {self.path.suffix} file holds one tensor, and a trace has several; "
                "write .safetensors, .npz or .pt"
            )
        if self.path.suffix.lower() == kl_base.SUFFIX:
            raise InputError(f"{path}: only `kimi-ref run` writes llama.cpp's base file")
        if self.path.is_dir():
            raise InputError(f"{path}: a folder is in the way of the trace")
        self.notes = Notes()
        self._taps: dict[str, tuple[Entry, torch.dtype]] = {}

    def __enter__(self) -> "TraceWriter":
        self._spool = Spool(self.path)
        return self

    def __exit__(self, *error: Any) -> None:
        formats = {".npz": self._write_npz, ".pt": self._write_torch, ".pth": self._write_torch}
        with closing(self._spool):
            if error[0] is None:
                with staged(self.path) as target:
                    formats.get(self.path.suffix.lower(), self._write_safetensors)(target)

    def add(self, name: str, tensor: Tensor) -> None:
        if name in self._taps or name == METADATA:
            raise InputError(f"{self.path}: the name {name!r} is already taken")
        if tensor.dtype not in DTYPE_NAMES:
            raise InputError(f"{name}: a trace cannot hold {tensor.dtype}")
        self._taps[name] = self._spool.add(name, tensor), tensor.dtype

    def write(self, dump: Dump) -> None:
        """Write a whole dump, in place of the `with` block."""
        with self:
            self.notes.update(dump.notes)
            for name, value in dump.items():
                self.add(name, value)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, entry.read()) for name, (entry, _) in self._taps.items())

    def _metadata_key(self) -> dict[str, str]:
        """For formats that have no metadata. With no notes, they hold only tensors."""
        return {METADATA: json.dumps(self.notes.metadata())} if self.notes != Notes() else {}

    def _write_safetensors(self, target: Path) -> None:
        headers = {name: (x.shape, DTYPE_NAMES[dtype]) for name, (x, dtype) in self._taps.items()}
        write_safetensors(target, headers, self._tensors(), self.notes.metadata())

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
