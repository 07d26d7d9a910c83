"""What is pinned of a release. `pin.py` saves these observations, and the tests repeat them."""

import contextlib
import dataclasses
import hashlib
import inspect
import io
import json
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kimi_ref
from kimi_ref.cli import main
from kimi_ref.weights.writing.writer import write_checkpoint

PINNED = sorted(path.parent for path in Path(__file__).parent.glob("*/api.json"))


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def command(*words):
    """The exit status and the JSON of `kimi-ref WORDS --json`."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main([*map(str, words), "--json"])
    return status, json.loads(printed.getvalue())


def plain(value):
    """A value as strict JSON."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if callable(value):
        return "<callable>"
    finite = isinstance(value, float) and abs(value) < float("inf")
    return value if finite or isinstance(value, str | int | None) else str(value)


def differences(old, new, where=""):
    """Where `new` lacks or changes what `old` has. Keys that it adds are no difference."""
    if isinstance(old, dict) and isinstance(new, dict):
        lost = [f"{where}/{key} is gone" for key in old if key not in new]
        kept = (differences(old[key], new[key], f"{where}/{key}") for key in old if key in new)
        return lost + [line for lines in kept for line in lines]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return [line for n, pair in pairs for line in differences(*pair, f"{where}/{n}")]
    return [] if old == new else [f"{where} was {old!r}, and is {new!r}"]


def json_keys(document, where=""):
    """Each key's path with the JSON type of its value, unless that is null."""
    if isinstance(document, dict) and where == "/unrecognised":  # its keys are a dump's names
        return {f"{where}: object"}
    if isinstance(document, dict):
        below = [
            json_keys(item, f"{where}/{key}") | {f"{where}/{key}"} for key, item in document.items()
        ]
        return {f"{where}: object"}.union(*below)
    if isinstance(document, list):
        return {f"{where}: array"}.union(*(json_keys(item, f"{where}[]") for item in document))
    kinds = {str: "string", bool: "boolean", int: "number", float: "number"}
    return set() if document is None else {f"{where}: {kinds[type(document)]}"}


def find(path):
    """The object at `module:name.attribute`."""
    module, _, names = path.partition(":")
    found = import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    return found


def parameters(function):
    """Each as [name, kind], or [name, kind, default]."""
    return [
        [p.name, p.kind.name.lower(), *([] if p.default is p.empty else [plain(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def attributes(kind):
    """A class's public methods, properties and fields, but for those of other packages' bases."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kimi_ref")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    return sorted(name for name in names if not name.startswith("_"))


def digest(tensors):
    hashed = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hashed.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hashed.update(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()[:16]


def decoded_digest(model):
    return digest({name: value.detach() + 0.0 for name, value in model.named_parameters()})  # no -0


def whole_weights(preset, seed, folder):
    """Every weight of a preset: as the model holds it, and as a checkpoint stores it."""
    model = kimi_ref.load(preset, seed=seed)
    write_checkpoint(model, folder)
    stored = load_file(folder / "model.safetensors")
    return {"decoded": decoded_digest(model), "stored": digest(stored)}


def sampled_weights(preset):
    """The first and last rows of some weights of each kind, in a preset too large to make."""
    model = kimi_ref.load(preset)
    text, last = model.config.text, model.decoder.layers[-1]
    moe = getattr(last, text.moe.name)
    weights = {
        "embedding": model.decoder.embed_tokens(torch.tensor([0, text.vocab_size - 1])),
        "norm": last.input_layernorm.weight,
        "latent projection": last.self_attn.kv_a_proj_with_mqa.weight,
        "router bias": moe.gate.e_score_correction_bias,
        "last expert": moe.experts.gate_proj[text.moe.experts - 1],
    }
    if text.kda:
        kda = model.decoder.layers[0].self_attn
        weights |= {"A_log": kda.A_log, "dt_bias": kda.dt_bias, "conv": kda.q_conv1d.weight}
    if text.indexer:
        weights["index keys"] = last.self_attn.indexer.wk.weight
    if model.config.vision:
        weights["patch embedding"] = model.vision_tower.patch_embed.proj.weight
    rows = {name: value[[0, 1, -1] if len(value) > 2 else ...] for name, value in weights.items()}
    return {name: digest({"": value + 0.0}) for name, value in rows.items()}


def fixed_inputs(config, tokens):
    """A prompt with a still and a clip where the model takes them, made with no random numbers."""
    ids = (torch.arange(tokens)[None] * 37 + 5) % (config.text.vocab_size - 4)
    if not config.vision:
        return {"input_ids": ids}
    grids = torch.tensor([[1, 2, 4], [min(2, config.vision.max_frames), 2, 2]])
    ids[0, [1, 3]] = config.media_token_id
    levels = torch.arange(int(grids.prod(1).sum()) * 588) ** 2 % 251
    pixels = (levels / 128 - 1).float().view(-1, 3, 14, 14)
    return {"input_ids": ids, "pixel_values": pixels, "grid_thws": grids}


def some_logits(model):
    """Of the last token of a prompt that crosses a chunk of KDA."""
    return model(**fixed_inputs(model.config, 70)).logits[0, -1, :6].tolist()


def findings(report):
    """What a JSON report of `diff` or `check` concludes, without its budgets and sentences."""
    keys = ("verdict", "first_failure", "diagnosis", "precision", "declared", "backend")
    return {key: report[key] for key in keys if key in report}


def _marks(name):
    return [pytest.mark.thorough] * name.endswith("-small")


def each(file, holding=None):
    """Runs a test on each `name` and `pinned` value in this file of every release's `folder`."""
    cases = [
        pytest.param(folder, name, pinned, id=f"{folder.name}-{name}", marks=_marks(name))
        for folder in PINNED
        if (folder / file).exists()
        for name, pinned in read(folder / file).items()
        if holding is None or holding in pinned
    ]
    return pytest.mark.parametrize(("folder", "name", "pinned"), cases)


def each_with(file):
    """Runs a test on each release's `folder` that has this file."""
    folders = [folder for folder in PINNED if (folder / file).exists()]
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


each_release = each_with("reports.json")
