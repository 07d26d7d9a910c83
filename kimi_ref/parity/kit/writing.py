"""Writing a kit."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from string import Template
from typing import Any

from torch import Tensor

from kimi_ref.files import read_json, staged
from kimi_ref.media import media_config
from kimi_ref.model import Kimi
from kimi_ref.parity.dumps.inputs import INPUTS
from kimi_ref.parity.dumps.raw import C_HEADER, write_raw
from kimi_ref.parity.kit import folder as layout
from kimi_ref.parity.kit.golden import fingerprint, is_distinctive, rounded_to_odd
from kimi_ref.parity.probes.named import Probe, draw_probes
from kimi_ref.parity.run.tracing import save_trace, stream_trace
from kimi_ref.progress import progress
from kimi_ref.weights.config.fields import Fields
from kimi_ref.weights.loading.checkpoint import INDEX, list_shards, read_headers
from kimi_ref.weights.loading.loader import load, open_source
from kimi_ref.weights.writing.writer import write_index

PAGE = Path(__file__).with_name("page.md")
COPIED_BYTES = 2**32  # a larger checkpoint is linked
GOLDEN_ROWS = 1000  # for more tokens or patches than this, the golden results would fill the disk


def adopt_checkpoint(source: str, target: Path) -> None:
    """Put a checkpoint that already has weights into a kit, as it is."""
    folder = open_source(source).folder
    assert folder
    files = [path for path in folder.iterdir() if path.is_file()]
    is_large = sum(path.stat().st_size for path in files) > COPIED_BYTES
    target.mkdir()
    for path in files:
        (os.symlink if is_large else shutil.copyfile)(path.resolve(), target / path.name)


def _add_index(checkpoint: Path) -> None:
    """Every release has one, so converters count on it."""
    if not (checkpoint / INDEX).exists():
        names = list_shards(checkpoint, lambda _: True)
        write_index(checkpoint, {name: read_headers(checkpoint / name) for name in names})


def _stated_context(checkpoint: Path) -> int | None:
    """An engine sizes its RoPE table by this, and cannot run a position past it."""
    file, key = checkpoint / "config.json", "max_position_embeddings"
    document = read_json(file)
    text = Fields(document.get("text_config", document), f"{file}: ")
    return None if text.is_null(key, None) else text.count(key, of="tokens")


def _write_tensor(name: str, value: Tensor, folder: Path, root: Path) -> dict[str, Any]:
    """As float32 or int32. Gives its entry in the index."""
    suffix = "f32" if value.is_floating_point() else "i32"
    write_raw({name: value.float() if value.is_floating_point() else value.int()}, folder)
    file = (folder / f"{name}.{suffix}").relative_to(root)
    return {"file": file.as_posix(), "shape": list(value.shape)}


def _write_golden(model: Kimi, probe: Probe, folder: Path, root: Path) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    if probe.inputs["input_ids"].numel() + len(probe.inputs.get("pixel_values", ())) > GOLDEN_ROWS:
        return entries
    for name, exact in stream_trace(model, ["standard", "*.embed_tokens"], **probe.inputs):
        if name not in INPUTS:
            stored = rounded_to_odd(exact) if exact.is_floating_point() else exact
            entries[name] = _write_tensor(name, stored, folder, root)
            if is_distinctive(exact, stored):
                entries[name]["fingerprint"] = fingerprint(stored)
    return entries


def _write_pictures(probe: Probe, folder: Path, root: Path) -> list[list[str]]:
    """Each item's files: one for an image, and one for each frame of a clip."""
    items = []
    for item, frames in enumerate(probe.items):
        folder.mkdir(exist_ok=True)
        names = (
            [f"{item}-frame{n}.png" for n in range(len(frames))] if frames[1:] else [f"{item}.png"]
        )
        for name, frame in zip(names, frames, strict=True):
            frame.save(folder / name)
        items.append([(folder / name).relative_to(root).as_posix() for name in names])
    return items


def _write_probe(model: Kimi, probe: Probe, root: Path) -> dict[str, Any]:
    folder = root / layout.PROBES / probe.name
    inputs = {
        name: _write_tensor(name, value, folder / layout.RAW_INPUTS, root)
        for name, value in probe.inputs.items()
    }
    save_trace(probe.inputs, folder / layout.INPUTS_FILE)
    return {
        "about": probe.about,
        "inputs": inputs,
        "pictures": _write_pictures(probe, folder / layout.PICTURES, root),
        "golden": _write_golden(model, probe, folder / layout.GOLDEN, root),
    }


def _page(model: Kimi, entries: Mapping[str, dict[str, Any]]) -> str:
    def row(name: str, entry: dict[str, Any]) -> str:
        inputs = (f"`{key}` {value['shape']}" for key, value in entry["inputs"].items())
        return f"| `{name}` | {entry['about']} | {', '.join(inputs)} |"

    rows = "\n".join(row(name, entry) for name, entry in entries.items())
    layer = f"{model.text_prefix}model.layers.0"
    return Template(PAGE.read_text(encoding="utf-8")).substitute(probes=rows, layer=layer)


def write_kit(write_checkpoint: Callable[[Path], None], folder: Path, seed: int = 0) -> list[str]:
    """Write a new folder, whole or not at all, and give its probes' names."""
    with staged(folder) as root:
        root.mkdir()
        write_checkpoint(checkpoint := root / layout.CHECKPOINT)
        _add_index(checkpoint)
        model = load(checkpoint)  # so that the results are those of the files, as stored
        media = media_config(model) if model.config.vision else None
        probes = draw_probes(model.config, seed, _stated_context(checkpoint), media)
        entries = {p.name: _write_probe(model, p, root) for p in progress(probes, "probes")}
        index = {"format_version": layout.FORMAT_VERSION, "probes": entries}
        (root / layout.INDEX).write_text(json.dumps(index, indent=1) + "\n")
        (root / "README.md").write_text(_page(model, entries), encoding="utf-8")
        shutil.copyfile(C_HEADER, root / C_HEADER.name)
        (root / layout.DUMPS).mkdir()
    return list(entries)
