"""Reading JSON, and writing so that no checkpoint is harmed and nothing is left half done."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit

TRACE_HEADER = b'{"__metadata__":{"format_version"'  # after the first 8 bytes of our safetensors
_BESIDE_CONFIG = re.compile(
    r"(\w+_)?config\.json|.*\.index\.json|token.*\.json|.*\.(model|py|jinja)"
    r"|(pytorch_)?model.*\.(safetensors|bin)"
)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
        found[key] = value
    return found


def read_json(path: Path) -> dict[str, Any]:
    try:
        check_limit(path, path.stat().st_size, "bytes of JSON")
        document = json.loads(path.read_bytes(), object_pairs_hook=_unique_keys)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(path)
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected a JSON object")
    return document


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise InputError(f"{path}: a Git LFS pointer, not the file; run `git lfs pull`")


def _is_of_a_checkpoint(file: Path) -> bool:
    """By its place, or by the names of weights near the start of a binary file."""
    with file.open("rb") as opened:
        head = opened.read(2**20)
    if head.startswith(TRACE_HEADER, 8):
        return False
    for path in (file, file.resolve()):  # the hub's cache links names to blobs
        if _BESIDE_CONFIG.fullmatch(path.name) and path.with_name("config.json").is_file():
            return True
    names_a_weight = re.search(rb"\.weight(?!\.(grad|no_grad|frozen))", head)  # not a step's
    return head.startswith(b"GGUF") or (b"\0" in head[:64] and bool(names_a_weight))


def _is_or_holds(path: Path, file: Path) -> bool:
    """Under any of its names, such as a link's. A page in a folder is never read from there."""
    with suppress(OSError, RuntimeError, ValueError):  # the argument names nothing
        if not (path := path.expanduser()).is_dir():
            return path.samefile(file)
        inside = (x for glob in ("*", "*/*", "*/*/*") for x in path.glob(glob) if x.is_file())
        return any(x.suffix != ".html" and x.samefile(file) for x in inside)
    return False


def refuse_overwriting(target: Path, inputs: Iterable[Path]) -> None:
    with writing(target):
        if target.is_file() and any(_is_or_holds(path, target) for path in inputs):
            raise InputError(f"{target}: is one of the inputs, and would be overwritten")


def _would_join_a_checkpoint(target: Path) -> bool:
    """With no index, every safetensors file beside a config is read as one of its shards."""
    if target.suffix != ".safetensors" or not target.with_name("config.json").is_file():
        return False
    names = ("model.safetensors", "model.safetensors.index.json")
    shards = (path for path in target.parent.glob("*.safetensors") if path.is_file())
    listed = any(target.with_name(name).exists() for name in names)
    return not listed and any(map(_is_of_a_checkpoint, shards))


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{target}: cannot be written: {error.strerror or error}") from error


def scratch_folder(target: Path) -> Path:
    """Refuse a target that must not be written, or give the folder in which to prepare it."""
    with writing(target):
        if target.is_dir():
            if any(target.iterdir()):
                raise InputError(f"{target}: a folder that is not empty is in the way")
            return target
        if target.is_file() and _is_of_a_checkpoint(target):
            raise InputError(f"{target}: belongs to a checkpoint, and would be overwritten")
        if _would_join_a_checkpoint(target):
            raise InputError(f"{target}: would be read as a shard of the checkpoint beside it")
        if target.exists() and not target.is_file():  # a pipe or a device
            return Path(tempfile.gettempdir())
        folder = Path(os.path.realpath(target)).parent
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _publish(made: Path, target: Path) -> None:
    """Renaming is atomic, but it would replace a link, a pipe or someone's working folder."""
    if made.is_dir() and target.is_dir():
        for path in made.iterdir():
            path.replace(target / path.name)
    elif not target.exists():
        made.replace(os.path.realpath(target))
    elif made.is_dir() or (
        target.is_file() and not target.is_symlink() and target.stat().st_nlink == 1
    ):
        made.replace(target)
    else:
        with made.open("rb") as source, target.open("wb") as through:
            shutil.copyfileobj(source, through)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder. On success it becomes `target`."""
    folder = scratch_folder(target)
    with writing(target), tempfile.TemporaryDirectory(prefix=".kimi-ref-", dir=folder) as scratch:
        yield Path(scratch, "staged")
        _publish(Path(scratch, "staged"), target)
