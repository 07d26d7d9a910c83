"""`export`: a model as a folder of graphs."""

import math
import os
from pathlib import Path

import torch

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.export.formats import get_format
from kimi_ref.export.graphs import (
    DecoderGraph,
    EmbeddingGraph,
    GraphModule,
    VisionGraph,
    empty_cache,
)
from kimi_ref.export.manifest import Manifest, Signature, fingerprint
from kimi_ref.export.portable import portable_copy
from kimi_ref.export.toolchains import toolchain
from kimi_ref.files import staged
from kimi_ref.limits import LIMITS
from kimi_ref.model import Kimi
from kimi_ref.parity.run.taps import Tap, tap_table
from kimi_ref.progress import progress
from kimi_ref.weights.loading.loader import origin_of, require_golden
from kimi_ref.weights.names import parameter_shapes
from kimi_ref.weights.part import Part

MAX_CHUNK = 512  # KDA is unrolled over the chunk


def _check_range(name: str, value: int, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise InputError(f"{name}: expected a whole number from {least} to {most:,}, got {value!r}")


def _check_memory(config: Config, part: Part, dtype: torch.dtype, max_tokens: int) -> None:
    if not hasattr(os, "sysconf"):  # Windows does not say how much there is
        return
    with torch.device("meta"):
        cache = {} if part.only == "vision" else empty_cache(config.text, max_tokens, dtype)
    shapes = [shape for name, shape in parameter_shapes(config).items() if part.holds(name)]
    needed = sum(map(math.prod, shapes)) * dtype.itemsize + sum(x.nbytes for x in cache.values())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        hint = "; --only vision exports the tower alone" if part.whole and config.vision else ""
        raise InputError(
            f"export: the weights and a cache of {max_tokens:,} tokens take "
            f"{needed / 2**30:,.0f} GiB, and this machine has {memory / 2**30:,.0f} GiB{hint}"
        )


def _inner_taps(config: Config, half: str) -> list[Tap]:
    """The standard taps of one half of the model, but for its result, which is always output."""
    table, part = tap_table(config), Part(only=half)
    return [tap for tap in table.values() if tap.standard and part.holds(tap.name)][:-1]


def export(
    model: Kimi,
    out: str | os.PathLike[str],
    format: str = "pt2",
    *,
    taps: bool = False,
    precision: str = "float32",
    chunk: int = 8,
    max_tokens: int = 2048,
    max_patches: int | None = None,
    only: str | None = None,
) -> Manifest:
    """Write the model's graphs and their manifest into the new folder `out`.

    Args:
        format: "pt2", "onnx" or "executorch".
        taps: also output the standard taps, so that a failure inside a graph can be located.
        precision: only .pt2 takes another than float32.
        chunk: tokens per call of the decoder.
        max_tokens: slots in the static cache, for the prompt, its media and what is generated.
        max_patches: per call of the vision graph. By default any number, or 4,096 in ExecuTorch.
        only: "vision" or "text". By default, whatever the model was loaded with.
    """
    require_golden(model)
    target, config, origin = get_format(format, precision), model.config, origin_of(model)
    _check_range("max_tokens", max_tokens, 3, LIMITS["tokens"])
    _check_range("chunk", chunk, 1, MAX_CHUNK)
    max_patches = target.max_patches if max_patches is None else max_patches
    if max_patches is not None and config.vision:
        least = 3 * math.prod(config.vision.merge_size)
        _check_range("max_patches", max_patches, least, LIMITS["patches"])
    loaded = origin.part if origin else Part()
    if loaded.layers is not None or (only and loaded.only not in (None, only)):
        raise InputError("export: the model was loaded in part, without the weights to export")
    part = Part.of(config, None, only or loaded.only)
    halves = [part.only] if part.only else ["vision", "text"] if config.vision else ["text"]
    dtype = getattr(torch, precision)
    _check_memory(config, part, dtype, max_tokens)
    if Path(out).is_file():
        raise InputError(f"{out}: a file is in the way of the export's folder")

    with staged(Path(out)) as folder, toolchain():
        held = portable_copy(model, part, dtype)
        tapped = {half: _inner_taps(config, half) if taps else [] for half in halves}
        graphs: dict[str, GraphModule] = {}
        if "vision" in halves:
            graphs["vision"] = VisionGraph(held, tapped["vision"], dtype, max_patches)
        if "text" in halves:
            graphs["embedding"] = EmbeddingGraph(held, max_tokens)
            graphs["decoder"] = DecoderGraph(held, tapped["text"], dtype, chunk, max_tokens)
        folder.mkdir()
        for name, graph in progress(graphs.items(), "exporting", len(graphs)):
            target.write(graph.eval(), folder / f"{name}{target.suffix}")
        manifest = Manifest(
            format=format,
            source=Path(origin.weights.where).name if origin else "",
            precision=precision,
            chunk=chunk,
            max_tokens=max_tokens,
            max_patches=max_patches if "vision" in halves else None,
            weights={half: fingerprint(model, half) for half in halves},
            graphs={
                name: Signature(inputs=list(graph.examples), outputs=graph.outputs)
                for name, graph in graphs.items()
            },
        )
        manifest.write(folder)
    return manifest
