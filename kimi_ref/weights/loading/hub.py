"""A Hugging Face repo id to a folder in the hub's cache. Code is never fetched."""

import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kimi_ref.errors import InputError
from kimi_ref.weights.config.quantisation import GPTQ_CONFIG, MODELOPT_CONFIG
from kimi_ref.weights.loading.checkpoint import INDEX, is_there, readable_size

_REPO_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(?:@[\w./-]+)?")


class _AbsentError(InputError):
    """The hub itself says that the repo has no such file."""


def is_repo_id(source: str) -> bool:
    """A mistyped path into a folder that exists here is not sent to the hub."""
    return bool((match := _REPO_ID.fullmatch(source)) and not Path(match[1]).exists())


def _download(repo: str, revision: str | None, file: str, dry_run: bool = False) -> Any:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise InputError(
            f"{repo}: no such folder, and a repo id needs `pip install 'kimi-ref[hub]'`"
        ) from error
    try:
        return hf_hub_download(repo, file, revision=revision, dry_run=dry_run)
    except Exception as error:  # the library's own, its HTTP client's, or the disk's
        kind = _AbsentError if isinstance(error, errors.RemoteEntryNotFoundError) else InputError
        cause = " ".join(str(error).split())
        raise kind(
            f"{repo}: no such folder, and the hub did not give its {file}: {cause}"
        ) from error


def download_if_there(repo: str, snapshot: Path, file: str) -> None:
    """A hub that does not answer is an error: taking that for "absent" would change the model."""
    from huggingface_hub import constants, try_to_load_from_cache

    if try_to_load_from_cache(repo, file, revision=snapshot.name):
        return  # the cache holds the file, or remembers that this commit has none
    if constants.HF_HUB_OFFLINE:
        print(f"{repo}: offline, and the cache has no {file}; going without", file=sys.stderr)
        return
    with suppress(_AbsentError):
        _download(repo, snapshot.name, file)


@dataclass(frozen=True)
class Repo:
    name: str
    snapshot: Path  # named after its commit

    @classmethod
    def open(cls, source: str) -> "Repo":
        """Fetch the small files of "owner/name" or "owner/name@revision"."""
        name, _, revision = source.partition("@")
        snapshot = Path(_download(name, revision or None, "config.json")).parent
        for file in (INDEX, "preprocessor_config.json", MODELOPT_CONFIG, GPTQ_CONFIG):
            download_if_there(name, snapshot, file)
        return cls(name, snapshot)

    def fetch(self, files: Iterable[str]) -> None:
        """Download those that the cache lacks, after saying how large they are."""
        if not (absent := [file for file in files if not is_there(self.snapshot / file)]):
            return
        commit, free = self.snapshot.name, shutil.disk_usage(self.snapshot).free
        size = sum(_download(self.name, commit, file, dry_run=True).file_size for file in absent)
        amount = f"{len(absent)} shard{'s' * (len(absent) > 1)}, {readable_size(size)}"
        if size > free:
            raise InputError(
                f"{self.name}: needs {amount}, but {readable_size(free)} are free in "
                f"{self.snapshot}; choose a part with `layers` or `only`"
            )
        print(f"{self.name}: fetching {amount}", file=sys.stderr)
        for file in absent:
            _download(self.name, commit, file)


def snapshot_of(folder: Path) -> Path:
    """For a repo's folder in the cache, the snapshot that is meant; otherwise the folder itself."""
    if (folder / "config.json").exists() or not (folder / "snapshots").is_dir():
        return folder
    snapshots = {path.name: path for path in (folder / "snapshots").iterdir() if path.is_dir()}
    main = folder / "refs/main"
    if main.is_file() and (commit := main.read_text(errors="replace").strip()) in snapshots:
        return snapshots[commit]
    if len(snapshots) != 1:
        raise InputError(f"{folder}: holds {len(snapshots)} snapshots and no main; name one")
    return snapshots.popitem()[1]
