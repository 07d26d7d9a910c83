"""A seeded checkpoint from a preset or from a user's `config.json`, cut to size."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.model import Kimi
from kimi_ref.presets import PRESETS, Preset, Storage, find_preset
from kimi_ref.weights.config.quantisation import parse_quantisation
from kimi_ref.weights.config.read import is_tied, parse_config, release_of
from kimi_ref.weights.config.write import Document, config_document, release_like
from kimi_ref.weights.formats import Format
from kimi_ref.weights.loading.loader import load
from kimi_ref.weights.writing.shrink import left_out, shrink
from kimi_ref.weights.writing.writer import PREPROCESSOR, write_folder

_QUANTISATION = ("quantization_config", "quantization")
# What the user's file says of these would not hold of the folder that is written.
_UNTRUE = {"auto_map", "torch_dtype", *_QUANTISATION}
# We write these too, but no weight depends on them.
_USERS_CHOICE = {"model_type", "architectures", "max_position_embeddings", "model_max_length"}


@dataclass(frozen=True)
class Blueprint:
    """What to synthesise."""

    preset: Preset
    warnings: tuple[str, ...] = ()
    file: Path | None = None  # the user's config, whose other keys are kept
    decoded: bool = False

    def model(self, seed: int) -> Kimi:
        return load(self.preset, seed=seed, on_demand=True)

    def write(self, seed: int, folder: Path) -> None:
        storage = self.preset.storage.decoded() if self.decoded else self.preset.storage
        copied = [self.file.with_name(PREPROCESSOR)] if self.file else []
        write_folder(self.model(seed), folder, storage, edit=self._document, copied=copied)

    def _document(self, ours: Document) -> Document:
        if self.file is None and self.preset.trained and ours["model_type"] == "kimi_k2":
            # Without Moonshot's code, transformers 5 opens nothing of a `kimi_k2` folder, not even
            # its tokenizer. This is the same architecture, and the name that every engine knows.
            return ours | {"model_type": "deepseek_v3"}
        if self.file is None:
            return ours
        config, theirs = self.preset.config, read_json(self.file)
        merged = _merged(theirs, ours, config.text.vocab_size)
        try:  # a second spelling of a size, which the cut did not reach, would contradict it
            return merged if parse_config(merged) == config else ours
        except InputError:
            return ours


def _merged(theirs: Document, ours: Document, vocab: int) -> Document:
    """Our keys, which fit the weights, and those of the user's that say something else."""

    def is_kept(key: str, value: Any) -> bool:
        if key.endswith("_token_id"):
            return ours.get(key) is None and not (isinstance(value, int) and value >= vocab)
        return key in _USERS_CHOICE or not (key in ours or key in _UNTRUE)

    merged = ours | {key: value for key, value in theirs.items() if is_kept(key, value)}
    for key in ("text_config", "vision_config"):
        if key in ours:
            merged[key] = _merged(theirs[key], ours[key], vocab)
    return merged


def _weight_formats(document: Document, where: str) -> list[Format]:
    return [scheme.format for scheme in parse_quantisation(document, where).schemes]


def _storage(document: Document, config: Config, where: str) -> Storage:
    """As the config says that its weights are stored."""
    released, owners = release_like(config).storage, [document, document.get("text_config") or {}]
    if not any(owner.get(key) for owner in owners for key in _QUANTISATION):
        wide = "float32" in (document.get("dtype"), document.get("torch_dtype"))
        return released.decoded() if wide else replace(released, quantisation=None)
    stated = _weight_formats(document, where)
    for kind in ("mxfp4", "int4", "fp8"):
        ours = config_document(config, kind)
        if stated == _weight_formats(ours, where) and _method(document) == _method(ours):
            return replace(released, quantisation=kind)
    raise InputError(
        f"{where}: quantization_config: only the releases' own schemes can be written: MXFP4 "
        "or INT4 in groups of 32, and FP8 in blocks of 128. Remove the key, or use --decoded"
    )


def _method(document: Document) -> object:
    """Whose tensor names it uses: several makers store one format in different ways."""
    text = document.get("text_config", document)
    section = text.get("quantization_config") or document.get("quantization_config") or {}
    return section.get("quant_method")


def _read_preset(file: Path, decoded: bool) -> Preset:
    document = read_json(file)
    config = parse_config(document, str(file))
    if is_tied(document):
        raise InputError(f"{file}: tie_word_embeddings: cannot be synthesised; no release ties")
    try:
        config_document(config)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    released = release_like(config).storage
    storage = released.decoded() if decoded else _storage(document, config, str(file))
    return replace(release_of(document), config=config, storage=storage, trained=True)


def _warnings(before: Config, after: Config) -> Iterator[str]:
    if lost := left_out(before, after):
        yield f"this cut leaves out {'; '.join(lost)}"
    for name, old, new in [
        ("media placeholder", before.media_token_id, after.media_token_id),
        ("pad token", before.pad_token_id, after.pad_token_id),
    ]:
        if old != new:
            yield f"the {name}'s id is now {new}, not {old}, to lie within the vocabulary"


def plan_synthesis(source: str, decoded: bool = False, **cuts: int | None) -> Blueprint:
    """`source` is a preset's name, a `config.json` or its folder. `cuts` go to `shrink`."""
    file = None
    if (preset := find_preset(source)) is None:
        file = Path(source).expanduser()
        if not file.exists():
            raise InputError(f"{source}: no such preset, file or folder; try {', '.join(PRESETS)}")
        file = file / "config.json" if file.is_dir() else file
        preset = _read_preset(file, decoded)
    cut = shrink(preset, **cuts)
    return Blueprint(cut, tuple(_warnings(preset.config, cut.config)), file, decoded)
