"""Safetensors files on disk: one, or shards with an index. Only headers are read up front."""

import gc
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.weights.formats import Header
from kimi_ref.weights.formats.memory import allocate
from kimi_ref.weights.safetensors_io import DTYPES, open_safetensors

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def stored_bytes(header: Header) -> int:
    return math.prod(header.shape) * DTYPES[header.dtype].itemsize


def readable_size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")


def is_there(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - pathlib's raises on a name that is too long


@contextmanager
def many_names() -> Iterator[None]:
    """Pauses the cycle collector, which would walk K3's half a million entries again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read_entries(path: Path) -> tuple[dict[str, dict[str, Any]], int]:
    """A header that safetensors has validated, and where its data starts."""
    with open_safetensors(path), path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entries.pop("__metadata__", None)
        return entries, file.tell()


def read_headers(path: Path) -> dict[str, Header]:
    entries, header = _read_entries(path)[0], cache(Header)  # thousands of experts share one
    return {name: header(tuple(entry["shape"]), entry["dtype"]) for name, entry in entries.items()}


def read_index(path: Path) -> dict[str, str]:
    """Tensor name -> shard. Names are judged as written: a hub cache links its shards elsewhere."""
    shards = read_json(path).get("weight_map")
    if not (isinstance(shards, dict) and shards) or not all(
        isinstance(s, str) for s in shards.values()
    ):
        raise InputError(f"{path}: weight_map must map each tensor to a file name")
    for shard in set(shards.values()):
        relative = PurePosixPath(shard.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or ":" in shard:
            raise InputError(f"{path}: names {shard!r}, which is outside its folder")
    return shards


def list_shards(folder: Path, needed: Callable[[str], bool]) -> dict[str, bool]:
    """A folder's shards, and whether each holds a tensor that is needed."""
    if (folder / INDEX).exists():
        listed = read_index(folder / INDEX)
        wanted: set[str] = set()
        for name, shard in listed.items():
            if shard not in wanted and needed(name):
                wanted.add(shard)
        return {shard: shard in wanted for shard in sorted(set(listed.values()))}
    files = sorted(path.name for path in folder.glob("[!.]*.safetensors"))
    if not files and any(folder.glob("pytorch_model*.bin")):
        raise InputError(f"{folder}: holds pickled weights; only safetensors files are read")
    return dict.fromkeys(files if files and SINGLE not in files else [SINGLE], True)


class Checkpoint:
    def __init__(self, folder: Path, shards: Mapping[str, bool]) -> None:
        """`shards` says which files must be readable. The others are used if they are."""
        self.folder = folder
        self.headers: dict[str, Header] = {}
        self.shards: dict[str, str] = {}
        self._offsets: dict[str, dict[str, int]] = {}  # of the shards that have been read from
        for shard, required in shards.items():
            try:
                headers = read_headers(folder / shard)
            except InputError:
                if required:
                    raise
                continue
            expected = len(self.headers) + len(headers)
            self.headers |= headers
            if len(self.headers) < expected:
                name = min(headers.keys() & self.shards.keys())
                raise InputError(f"{folder}: {name} is in both {self.shards[name]} and {shard}")
            self.shards |= dict.fromkeys(headers, shard)

    def _offset(self, name: str) -> int:
        if (shard := self.shards[name]) not in self._offsets:
            entries, start = _read_entries(self.folder / shard)
            self._offsets[shard] = {n: start + e["data_offsets"][0] for n, e in entries.items()}
        if name not in self._offsets[shard]:
            raise InputError(f"{shard}: replaced since it was opened")
        return self._offsets[shard][name]

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Reads by offset: safetensors would parse a shard's thousands of entries each time."""
        (shape, dtype), shard, offset = self.headers[name], self.shards[name], self._offset(name)
        first, last, _ = rows.indices(shape[0] if shape else 1)  # a scalar is read as one row
        values = allocate((last - first, *shape[1:]), DTYPES[dtype])
        try:
            with (self.folder / shard).open("rb") as file:
                file.seek(offset + first * stored_bytes(Header(shape[1:], dtype)))
                count = file.readinto(values.view(-1).view(torch.uint8).numpy().data)
        except OSError as error:
            raise InputError(f"{shard}: {error.strerror}") from error
        if count != values.nbytes:
            raise InputError(f"{shard}: truncated since it was opened")
        return values
