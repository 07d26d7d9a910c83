"""What a folder holds to be judged, and what its `parity.json` says of each."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from kimi_ref.backends.checking.reproduction import FAILURES
from kimi_ref.backends.graphs.artifact import TRANSFORMERS_MANIFEST
from kimi_ref.backends.registry import backends_for
from kimi_ref.errors import InputError
from kimi_ref.export.manifest import MANIFEST
from kimi_ref.files import read_json
from kimi_ref.parity.dumps import sglang
from kimi_ref.parity.dumps.formats import READERS
from kimi_ref.parity.dumps.inputs import INPUTS
from kimi_ref.parity.dumps.raw import RAW_DTYPES
from kimi_ref.parity.dumps.replies import REPLY_SUFFIXES
from kimi_ref.parity.kit.folder import CHECKPOINT, DUMPS, Kit

OPTIONS, FORMAT_VERSION = "parity.json", 1

# Each option with its JSON types. They are the arguments of `load`, `diff` and `check`.
_SHARED: dict[str, Any] = {"settings": dict, "declare": str | list}
_KINDS: dict[str, dict[str, Any]] = {
    "dump": _SHARED
    | {"precision": str | dict, "names": str | dict, "shards": dict, "padded": bool}
    | {"layers": str, "only": str, "images": list, "weights": str}
    | {"as_given": bool, "partial": bool},
    "artifact": _SHARED
    | {"precision": str, "names": str | dict, "backend": str, "correct": str | list}
    | {"examples": int, "seed": int, "python": str, "ranks": int, "time_limit": int | float},
}
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
_WEIGHT_FILES = (".bin", ".data", ".onnx_data", ".ptd")  # which a graph keeps beside it
_NOTES = (".json", ".md", ".txt")


class Subject(NamedTuple):
    name: str
    kind: str  # "dump" or "artifact"; else "stray" if it lies among the dumps, or "unknown"
    path: Path
    options: dict[str, Any]


def listing(folder: Path) -> list[Path]:
    """No hidden files, unless they are dumps. macOS adds a `._` file to each that it copies."""

    def is_listed(path: Path) -> bool:
        is_dump = path.suffix.lower() in READERS and not path.name.startswith("._")
        return is_dump or not path.name.startswith(".")

    return sorted(filter(is_listed, folder.iterdir()))


def _is_one_dump(paths: list[Path]) -> bool:
    """Whether a folder's files are the taps of one dump, rather than a dump each."""
    return any(
        path.suffix.lower() in (".npy", *RAW_DTYPES)
        or (path.stem in INPUTS and path.suffix in READERS)
        or sglang.file_tags(path)
        or sglang.is_pass_file(path)
        or sglang.rank_of_folder(path) is not None
        for path in paths
    )


def _is_part_of_a_dump(path: Path) -> bool:
    if path.is_dir():
        return sglang.rank_of_folder(path) is not None
    return path.suffix.lower() in READERS


def _goes_with_another(path: Path, beside: list[Path]) -> bool:
    """A GGUF model brings its tower and its later shards."""
    models = [other for other in beside if other.suffix == ".gguf" and "mmproj" not in other.name]
    return path.suffix == ".gguf" and bool(
        _LATER_SHARD.search(path.name) or (models and path not in models)
    )


class _Walk:
    def __init__(self, root: Path) -> None:
        self.root, self.seen = root, {root.resolve(), (root / CHECKPOINT).resolve()}
        self.kit, file = Kit.find(root), root / OPTIONS
        self.globs = read_json(file) if file.exists() else {}
        if (version := self.globs.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"{file}: format version {version!r}; this reads {FORMAT_VERSION}")
        for glob, options in self.globs.items():
            if not isinstance(options, dict | None):
                raise InputError(f"{file}: {glob}: expected an object of options, or null")
        self.unused = set(self.globs)
        for options in filter(None, self.globs.values()):
            images = options.get("images")
            named = [options.get("weights"), options.get("names")]
            named += images if isinstance(images, list) else []
            self.seen |= {(root / path).resolve() for path in named if isinstance(path, str)}

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _matching(self, path: Path) -> list[str]:
        return [glob for glob in self.globs if fnmatchcase(self._name(path), glob.rstrip("/"))]

    def _subject(self, kind: str, path: Path, backend: str | None = None) -> Subject:
        options: dict[str, Any] = {"backend": backend} if backend else {}
        for glob in self._matching(path) if kind in _KINDS else ():
            self.unused.discard(glob)
            for key, value in (self.globs[glob] or {}).items():
                where = f"{self.root / OPTIONS}: {glob}: {key}"
                if key not in _KINDS[kind]:
                    known = ", ".join(_KINDS[kind])
                    raise InputError(f"{where}: no option of the {kind} {path.name}; try {known}")
                if not isinstance(value, _KINDS[kind][key]):
                    raise InputError(f"{where}: expected {_KINDS[kind][key]}, got {value!r}")
                options[key] = value
        name = self._name(path) + (f"[{options['backend']}]" if "backend" in options else "")
        return Subject(name, kind, path, options)

    def _is_left_out(self, path: Path) -> bool:
        nulls = {glob for glob in self._matching(path) if self.globs[glob] is None}
        self.unused -= nulls
        if self.kit and self.kit.owns(path):
            return True
        return bool(nulls) or path.name == FAILURES or path.resolve() in self.seen

    def _is_among_dumps(self, path: Path) -> bool:
        return self.root / DUMPS in path.parents

    def _may_hold_replies(self, path: Path) -> bool:
        return path.parent == self.root / DUMPS and path.suffix.lower() in REPLY_SUFFIXES

    def _folder(self, folder: Path) -> Iterator[Subject]:
        self.seen.add(folder.resolve())
        paths = listing(folder)
        sharded = any("shards" in self.globs[glob] for glob in self._matching(folder))
        if sharded:
            yield self._subject("dump", folder)
        elif _is_one_dump(paths):
            yield self._subject("dump", folder)
            others = [path for path in paths if not _is_part_of_a_dump(path)]
            yield from self._each(others, paths)
        elif not paths and self._is_among_dumps(folder):
            yield self._subject("stray", folder)
        elif (folder / "config.json").is_file() and not backends_for(folder):
            yield self._subject("artifact", folder)  # a port's own checkpoint
        else:
            yield from self.subjects(folder)

    def subjects(self, folder: Path) -> Iterator[Subject]:
        paths = listing(folder)
        is_export = any(path.name in (MANIFEST, TRANSFORMERS_MANIFEST) for path in paths)
        if is_export:  # one that has lost its graphs must fail, not vanish
            runners = backends_for(folder)
            for backend in runners if runners[1:] else [None]:
                yield self._subject("artifact", folder, backend)
        yield from self._each(paths, paths, is_export)

    def _each(
        self, paths: list[Path], beside: list[Path], is_export: bool = False
    ) -> Iterator[Subject]:
        has_graph = any(path.is_file() and backends_for(path) for path in beside)
        for path in paths:
            if self._is_left_out(path):
                continue
            if path.is_dir():
                yield from self._folder(path)
            elif backends_for(path):
                if not (is_export or _goes_with_another(path, beside)):
                    yield self._subject("artifact", path)
            elif path.suffix.lower() in READERS or self._may_hold_replies(path):
                yield self._subject("dump", path)
            elif (has_graph or is_export) and path.suffix in _WEIGHT_FILES + _NOTES:
                continue
            elif self._is_among_dumps(path):
                yield self._subject("stray", path)
            elif path.suffix not in _NOTES:
                yield self._subject("unknown", path)


def discover(root: Path) -> list[Subject]:
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")
    if not (root / CHECKPOINT).is_dir():
        raise InputError(f"{root}: holds no {CHECKPOINT}/ folder with the model to judge against")
    try:
        search = _Walk(root)
        subjects = list({subject.name: subject for subject in search.subjects(root)}.values())
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
    if search.unused:
        raise InputError(f"{root / OPTIONS}: {min(search.unused)} matches no dump or artifact")
    if all(subject.kind == "unknown" for subject in subjects):
        cause = "it holds no dump and no artifact"
        if search.kit:
            cause += f"; the golden results do not count, so put your port's in {DUMPS}/"
        raise InputError(f"{root}: nothing to judge: {cause}")
    return subjects
