"""Reading JSON, and writing files so that a failure or Ctrl-C leaves nothing half done."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit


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


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder. On success it becomes `target`."""
    try:
        if target.is_dir() and any(target.iterdir()):
            raise InputError(f"{target}: a folder that is not empty is in the way")
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".kimi-ref-", dir=target.parent))
        try:
            yield scratch / "staged"
            (scratch / "staged").replace(target)
        finally:
            shutil.rmtree(scratch)
    except OSError as error:
        raise InputError(f"{target}: cannot be written: {error.strerror or error}") from error
