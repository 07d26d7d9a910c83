"""The graph files that an artifact stands for, and what the manifest beside them says."""

from pathlib import Path
from typing import Any, NamedTuple

from kimi_ref.backends.graphs.graph import GraphFile
from kimi_ref.backends.graphs.pytrees import input_names, output_names
from kimi_ref.errors import InputError
from kimi_ref.export.manifest import MANIFEST, Manifest
from kimi_ref.files import read_json

TRANSFORMERS_MANIFEST = "export.json"


class Artifact(NamedTuple):
    files: list[GraphFile]
    manifest: Manifest | None = None  # of our export


def _described(path: Path, about: dict[str, Any]) -> GraphFile:
    traced = {name: kwarg["shape"] for name, kwarg in about["kwargs"].items() if "shape" in kwarg}
    if path.suffix != ".pte":  # the other formats keep their names
        return GraphFile(path, traced_shapes=traced)
    constant = dict(about["out_constants"])
    outputs = [name for n, name in enumerate(output_names(about["out_spec"])) if n not in constant]
    inputs = input_names(about["in_spec"])
    return GraphFile(path, inputs, outputs, dict(about["in_constants"]), traced)


def _foreign(path: Path) -> GraphFile:
    manifest = path.with_name(TRANSFORMERS_MANIFEST)
    document = read_json(manifest) if manifest.is_file() else {}
    try:
        for component in document.get("components", {}).values():
            if component["file"] == path.name:
                return _described(path, component["metadata"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{manifest}: not as transformers writes it: {error!r}") from error
    return GraphFile(path)


def open_artifact(path: Path, suffixes: tuple[str, ...]) -> Artifact:
    """Of a folder's files, those with the first of the suffixes that it has."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    folder, listed = path.parent, [path]
    if path.is_dir():  # macOS leaves a hidden `._name` beside each file that it copies
        folder, listed = path, sorted(path.glob("[!.]*"))
    suffix = next((s for s in suffixes if any(file.suffix == s for file in listed)), None)
    if suffix is None:
        raise InputError(f"{path}: expected a {' or '.join(suffixes)} file, or a folder of them")
    if (folder / MANIFEST).is_file():
        manifest = Manifest.read(folder)
        ours = [folder / f"{name}{suffix}" for name in manifest.graphs]
        if path in ours:
            return Artifact([GraphFile(path)], manifest)
        if path.is_dir():
            if absent := [file for file in ours if not file.is_file()]:
                raise InputError(f"{absent[0]}: is missing, but {MANIFEST} lists it")
            return Artifact([GraphFile(file) for file in ours], manifest)
    return Artifact([_foreign(file) for file in listed if file.suffix == suffix])
