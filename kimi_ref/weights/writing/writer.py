"""A model to a checkpoint in its release's format, a few megabytes at a time."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.files import staged
from kimi_ref.model import Kimi
from kimi_ref.presets import Storage
from kimi_ref.progress import progress
from kimi_ref.weights.config.write import config_document, release_like
from kimi_ref.weights.formats import FORMATS, Header
from kimi_ref.weights.loading.checkpoint import (
    INDEX,
    SINGLE,
    STORED_DTYPES,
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

Table = Mapping[str, Header]


def write_checkpoint(
    model: Kimi, folder: str | os.PathLike[str], decoded: bool = False, shard_bytes: int = 2**32
) -> None:
    """Write a new folder with the names, layouts and stored dtypes of the model's release.

    Weights that came in that format keep their bytes; others are rounded to it. With `decoded`,
    every weight is written as plain float32 instead. Past `shard_bytes`, each layer gets shards of
    its own. Of a model that was loaded in part, only that part is written.
    """
    folder, origin, storage = Path(folder), origin_of(model), release_like(model.config).storage
    if decoded:
        storage = replace(storage, quantisation=None, float32=("",), stale_inv_freq=False)
    table = stored_tensors(model.config, storage)
    table = {
        name: header for name, header in table.items() if not origin or origin.part.holds(name)
    }
    quantised = any(name.endswith(("_packed", "_scale_inv")) for name in table)
    document = config_document(
        model.config,
        storage.quantisation if quantised else None,
        "float32" if decoded else "bfloat16",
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
        (scratch / "config.json").write_text(json.dumps(document, indent=2) + "\n")
        for shard, headers in shards.items():
            blocks = (
                block
                for weight in progress(list(_by_weight(headers)), shard)
                for block in _stored_blocks(model, weight, table, storage)
            )
            write_shard(scratch / shard, headers, blocks)
        if total > shard_bytes:
            write_index(scratch, shards, total)


def write_index(folder: Path, shards: Mapping[str, Table], total: int) -> None:
    weight_map = {name: shard for shard, headers in shards.items() for name in headers}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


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
    """Safetensors' own writer wants every tensor in memory at once."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    # The widest types go first, which keeps every tensor aligned.
    for name in sorted(headers, key=lambda name: -STORED_DTYPES[headers[name].dtype].itemsize):
        offsets[name], end = end, end + stored_bytes(headers[name])
        entries[name] = headers[name]._asdict() | {"data_offsets": [offsets[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(start + end)
        for name, block in blocks:
            values = block.to(STORED_DTYPES[headers[name].dtype]).contiguous().flatten()
            file.seek(start + offsets[name])
            offsets[name] += file.write(values.view(torch.uint8).numpy().data)
