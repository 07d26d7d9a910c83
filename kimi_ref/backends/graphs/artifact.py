"""Which graph files an artifact stands for: our export, transformers' export, or loose files."""

from pathlib import Path
from typing import NamedTuple

from kimi_ref.backends.graphs.graph import GraphFile
from kimi_ref.backends.graphs.pytrees import input_names, output_names
from kimi_ref.errors import InputError
from kimi_ref.export.manifest import MANIFEST, Manifest
from kimi_ref.files import read_json

TRANSFORMERS_MANIFEST = "export.json"


class Artifact(NamedTuple):
    files: list[GraphFile]
    manifest: Manifest | None = None


def _described_by_transformers(path: Path) -> GraphFile:
    """Only a .pte needs the description: the other formats keep their names."""
    manifest = path.parent / TRANSFORMERS_MANIFEST
    if path.suffix != ".pte" or not manifest.is_file():
        return GraphFile(path)
    document = read_json(manifest)
    try:
        for component in document["components"].values():
            if component["file"] == path.name:
                about = component["metadata"]
                skipped = dict(about["out_constants"])
                outputs = enumerate(output_names(about["out_spec"]))
                tensors = [name for n, name in outputs if n not in skipped]
                inputs = input_names(about["in_spec"])
                return GraphFile(path, inputs, tensors, dict(about["in_constants"]))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{manifest}: not as transformers writes it: {error!r}") from error
    return GraphFile(path)


def open_artifact(path: Path, suffixes: tuple[str, ...]) -> Artifact:
    """A file of our export brings its siblings. In a folder, the first suffix found is used."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    folder = path if path.is_dir() else path.parent
    listed = sorted(folder.iterdir()) if path.is_dir() else [path]
    suffix = next((s for s in suffixes if any(file.suffix == s for file in listed)), None)
    if suffix is None:
        raise InputError(f"{path}: expected a {' or '.join(suffixes)} file, or a folder of them")
    if (folder / MANIFEST).is_file():
        manifest = Manifest.read(folder)
        if path.is_dir() or path.stem in manifest.graphs:
            files = [
                GraphFile(folder / f"{name}{suffix}", signature.inputs, signature.outputs)
                for name, signature in manifest.graphs.items()
            ]
            if absent := [file.path for file in files if not file.path.is_file()]:
                raise InputError(f"{absent[0]}: is missing, but {MANIFEST} lists it")
            return Artifact(files, manifest)
    return Artifact([_described_by_transformers(file) for file in listed if file.suffix == suffix])
