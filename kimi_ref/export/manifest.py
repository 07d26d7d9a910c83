"""The file that makes a folder an export: its graphs, their capacity and their source."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.model import Kimi
from kimi_ref.weights.loading.held import weight_blocks
from kimi_ref.weights.names import weight_shapes
from kimi_ref.weights.part import Part

MANIFEST = "kimi_ref_export.json"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Signature:
    """A graph's inputs and outputs, in order."""

    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: str
    source: str
    precision: str
    chunk: int
    max_tokens: int
    max_patches: int | None  # None: any number
    weights: dict[str, str]  # "vision" and "text" -> `fingerprint`
    graphs: dict[str, Signature]  # by the file's name without its suffix

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(self.to_dict(), indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        document = read_json(path)
        if (version := document.get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"{path}: format version {version!r}, but this kimi-ref reads {FORMAT_VERSION}"
            )
        for key, valid in _FIELDS.items():
            if key not in document or not valid(document[key]):
                raise InputError(f"{path}: {key} is missing or malformed")
        graphs = {name: Signature(**ports) for name, ports in document["graphs"].items()}
        return cls(graphs=graphs, **{key: document[key] for key in _FIELDS if key != "graphs"})


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_signature(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and set(value) == {"inputs", "outputs"}
        and all(isinstance(names, list) for names in value.values())
        and all(isinstance(name, str) for names in value.values() for name in names)
    )


def _is_table(value: Any, keys: set[str]) -> bool:
    return isinstance(value, dict) and bool(value) and set(value) <= keys


_FIELDS = {
    "format": lambda value: isinstance(value, str),
    "source": lambda value: isinstance(value, str),
    "precision": lambda value: value in ("float64", "float32", "bfloat16", "float16"),
    "chunk": _is_count,
    "max_tokens": _is_count,
    "max_patches": lambda value: value is None or _is_count(value),
    "weights": lambda value: _is_table(value, {"vision", "text"}),
    "graphs": lambda value: (
        _is_table(value, {"vision", "embedding", "decoder"})
        and all(map(_is_signature, value.values()))
    ),
}


def fingerprint(model: Kimi, half: str) -> str:
    """A hash of the "vision" or "text" weights, whatever dtype the model was loaded in."""
    digest = hashlib.sha256()
    for name, shape in weight_shapes(model.config):
        if Part(only=half).holds(name):
            digest.update(f"{name}{shape}".encode())
            for block in weight_blocks(model, name, shape, torch.float32):
                digest.update((block + 0.0).contiguous().numpy().data)  # -0 becomes 0
    return digest.hexdigest()
