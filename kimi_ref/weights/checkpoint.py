"""Safetensors files on disk: one, or shards with an index. Only headers are read up front."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.files import read_json, refuse_lfs_pointer
from kimi_ref.weights.formats import Header
from kimi_ref.weights.part import Part

INDEX = "model.safetensors.index.json"
STORED_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


def stored_bytes(header: Header) -> int:
    return math.prod(header.shape) * STORED_DTYPES[header.dtype].itemsize


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """Opened for each use, so that no mapping keeps the pages that were read resident."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        refuse_lfs_pointer(path)
        raise InputError(f"{path}: truncated, or not a safetensors file ({error})") from error
    except OSError as error:
        raise InputError(f"{path}: {error}") from error


def read_headers(path: Path) -> dict[str, Header]:
    with open_safetensors(path) as file:
        names = file.keys()
        slices = zip(names, map(file.get_slice, names), strict=True)
        return {name: Header(tuple(s.get_shape()), s.get_dtype()) for name, s in slices}


def read_index(path: Path) -> dict[str, str]:
    """Tensor name -> shard. Names are judged as written: a hub cache links its shards elsewhere."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise InputError(f"{path}: weight_map must map each tensor to a file name")
    for shard in set(shards.values()):
        relative = PurePosixPath(shard.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or ":" in shard:
            raise InputError(f"{path}: names {shard!r}, which is outside its folder")
    return shards


class Checkpoint:
    def __init__(self, folder: Path, part: Part = Part()) -> None:  # noqa: B008
        """Shards that hold nothing of `part` may be absent."""
        self.folder = folder
        self.headers: dict[str, Header] = {}
        self.shards: dict[str, str] = {}
        listed = read_index(folder / INDEX) if (folder / INDEX).exists() else {}
        needed = {shard for name, shard in listed.items() if part.holds(name)}
        present = {shard for shard in set(listed.values()) if (folder / shard).exists()}
        for shard in sorted(needed | present) if listed else self._unlisted():
            headers = read_headers(folder / shard)
            if twice := headers.keys() & self.headers.keys():
                name = min(twice)
                raise InputError(f"{folder}: {name} is in both {self.shards[name]} and {shard}")
            self.headers |= headers
            self.shards |= dict.fromkeys(headers, shard)
        self.shards = listed | self.shards

    def _unlisted(self) -> list[str]:
        if (self.folder / "model.safetensors").exists():
            return ["model.safetensors"]
        if not (files := sorted(path.name for path in self.folder.glob("[!.]*.safetensors"))):
            raise InputError(f"{self.folder}: holds neither model.safetensors nor {INDEX}")
        return files

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        with open_safetensors(self.folder / self.shards[name]) as file:
            return file.get_slice(name)[rows].clone()
