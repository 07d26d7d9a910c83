"""A model to a checkpoint in its release's format, a few megabytes at a time."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.files import staged
from kimi_ref.model import Kimi
from kimi_ref.presets import Storage
from kimi_ref.progress import progress
from kimi_ref.weights.config.write import Document, config_document, release_like
from kimi_ref.weights.formats import FORMATS, Header
from kimi_ref.weights.loading.checkpoint import (
    INDEX,
    SINGLE,
    readable_size,
    stored_bytes,
)
from kimi_ref.weights.loading.held import Held, row_blocks, weight_blocks
from kimi_ref.weights.loading.loader import origin_of
from kimi_ref.weights.names import (
    UNUSED,
    quantisation_of,
    stored_as,
    stored_tensors,
    weight_of,
    weight_shape,
)
from kimi_ref.weights.part import is_vision, layer_of
from kimi_ref.weights.safetensors_io import write_safetensors
from kimi_ref.weights.writing.preprocessor import preprocessor_document
from kimi_ref.weights.writing.tokenizer import tokenizer_documents

Table = Mapping[str, Header]
PREPROCESSOR = "preprocessor_config.json"
# Data only: a tokenizer's own code stays behind.
_PROCESSORS = (PREPROCESSOR, "tokenizer.json", "tokenizer_config.json", "tiktoken.model")
SHARD_BYTES = 2**32


def write_checkpoint(
    model: Kimi,
    folder: str | os.PathLike[str],
    decoded: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Write a new folder with the names, layouts and stored dtypes of the model's release.

    Weights that came in that format keep their bytes; others are rounded to it. With `decoded`,
    every weight is written as plain float32 instead. Past `shard_bytes`, each layer gets shards of
    its own. Of a model that was loaded in part, only that part is written. Edited weights are
    written; hooks and planted mistakes are not, as in a state dict.

    A model that came from a folder takes its tokenizer and preprocessor files, if it has any.
    Any other gets a byte-level tokenizer and, with a tower, its release's preprocessor config.
    """
    origin, storage = origin_of(model), release_like(model.config).storage
    storage = storage.decoded() if decoded else storage
    copied = [origin.folder / name for name in _PROCESSORS] if origin and origin.folder else []
    write_folder(model, Path(folder), storage, shard_bytes, copied=copied)


def write_folder(
    model: Kimi,
    folder: Path,
    storage: Storage,
    shard_bytes: int = SHARD_BYTES,
    *,
    edit: Callable[[Document], Document] = dict,
    copied: Iterable[Path] = (),
) -> None:
    """`edit` changes the config that is written. Those of `copied` that exist join the folder."""
    origin = origin_of(model)
    table = stored_tensors(model.config, storage)
    table = {
        name: header for name, header in table.items() if not origin or origin.part.holds(name)
    }
    quantised = any(name.endswith(("_packed", "_scale_inv")) for name in table)
    document = config_document(
        model.config,
        storage.quantisation if quantised else None,
        "float32" if storage == storage.decoded() else "bfloat16",
    )
    total = sum(map(stored_bytes, table.values()))
    shards = plan_shards(table, shard_bytes) if total > shard_bytes else {SINGLE: table}
    with staged(folder) as scratch:
        scratch.mkdir()
        if total > (free := shutil.disk_usage(scratch).free):
            raise InputError(
                f"{folder}: needs {readable_size(total)}, but {readable_size(free)} are free; "
                "write fewer layers or experts"
            )
        _write_json(scratch / "config.json", edit(document))
        if not (origin and origin.folder):  # a made-up tokenizer would belie real weights
            for name, made in _made_processors(model.config).items():
                _write_json(scratch / name, made)
        for path in filter(Path.is_file, copied):
            shutil.copyfile(path, scratch / path.name)
        for shard, headers in shards.items():
            blocks = (
                block
                for weight in progress(list(_by_weight(headers)), shard)
                for block in _stored_blocks(model, weight, table, storage)
            )
            write_shard(scratch / shard, headers, blocks)
        if total > shard_bytes:
            write_index(scratch, shards)


def _write_json(path: Path, document: Document) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")


def _made_processors(config: Config) -> dict[str, Document]:
    documents = tokenizer_documents(config)
    if config.vision:
        documents[PREPROCESSOR] = preprocessor_document(release_like(config).release, config.vision)
    return documents


def write_index(folder: Path, shards: Mapping[str, Table]) -> None:
    total = sum(stored_bytes(x) for headers in shards.values() for x in headers.values())
    weight_map = {name: shard for shard, headers in shards.items() for name in headers}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    _write_json(folder / INDEX, index)


def _by_weight(table: Table) -> dict[str, dict[str, Header]]:
    weights: dict[str, dict[str, Header]] = {}
    for name, header in table.items():
        weights.setdefault(weight_of(name), {})[name] = header
    return weights


def plan_shards(table: Table, limit: int) -> dict[str, Table]:
    shards: list[dict[str, Header]] = []
    weights = _by_weight(table)
    for _, group in groupby(weights, lambda name: (is_vision(name), layer_of(name))):
        room = -1
        for parts in map(weights.__getitem__, group):
            if (size := sum(map(stored_bytes, parts.values()))) > room:
                shards.append({})
                room = limit
            shards[-1] |= parts
            room -= size
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}


def _stored_blocks(
    model: Kimi, name: str, table: Table, storage: Storage
) -> Iterator[tuple[str, Tensor]]:
    """The tensors that store one weight, each in runs of rows."""
    if name.endswith(UNUSED):
        yield name, torch.ones(table[name].shape)
        return
    origin, shape = origin_of(model), weight_shape(name, model.config)
    parts = {name + end: h for end, h in stored_as(name, shape, model.config, storage).items()}
    kind = quantisation_of(name, shape, storage)
    if (
        origin
        and origin.weights.format(name) == FORMATS.get(kind or "")
        and all(origin.weights.source.headers.get(part) == header for part, header in parts.items())
        and Held(model).own(name) is None
    ):
        for part, header in parts.items():
            for rows in row_blocks(header.shape):
                yield part, origin.weights.source.read(part, rows)
        return
    for block in weight_blocks(model, name, shape, torch.float64 if kind else torch.float32):
        if kind and not block.isfinite().all():
            raise InputError(f"model: {name} is not finite, so it cannot be stored as {kind}")
        stored = FORMATS[kind].encode(block) if kind else {"weight": block}
        stored.pop("weight_shape", None)  # that of the block
        yield from ((name + part.removeprefix("weight"), x) for part, x in stored.items())
    if kind == "int4":
        yield f"{name}_shape", torch.tensor(shape)
    if name.endswith("A_log"):
        yield name, torch.zeros(math.prod(parts[name].shape) - shape[0])


def write_shard(path: Path, headers: Table, blocks: Iterable[tuple[str, Tensor]]) -> None:
    write_safetensors(path, headers, blocks, {"format": "pt"})
