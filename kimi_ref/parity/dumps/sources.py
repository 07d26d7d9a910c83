"""A mapping, a file or a folder, as the forward passes of each rank that saved it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps import sglang
from kimi_ref.parity.dumps.entry import Entries, Entry, put
from kimi_ref.parity.dumps.formats import READERS, file_entries
from kimi_ref.parity.dumps.metadata import UNFINISHED, Notes
from kimi_ref.parity.dumps.raw import OPEN_MARK
from kimi_ref.parity.dumps.traffic import Segment
from kimi_ref.parity.dumps.values import mapping_entries


class Saved(NamedTuple):
    ranks: list[list[Entries]]
    in_passes: bool = False  # as an engine ran them, and not yet joined into one trace
    engine: str | None = None  # the name map that applies unless the user gives one
    segments: list[list[Segment]] | None = None  # each pass's requests, if the engine saved them


def _stray(path: Path) -> Entry:
    return Entry.unreadable(path.name, f"{path}: not one of {', '.join(READERS)}")


def _plain_folder(paths: list[Path], notes: Notes) -> Entries:
    entries: Entries = {}
    for path in paths:
        readable = path.suffix.lower() in READERS and not path.is_dir()
        found = file_entries(path, notes) if readable else {path.name: _stray(path)}
        hint = f", again in {path.name}; keep one file for it, or give each rank's dump separately"
        for name, entry in found.items():
            put(entries, name, entry, hint)
    return entries


def _folder(folder: Path, notes: Notes) -> Saved:
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from error
    if (folder / OPEN_MARK).exists():
        raise InputError(f"{folder}: {UNFINISHED}: kimi_dump_close was not reached, or it failed")
    if used := [path for path in paths if sglang.file_tags(path)]:
        hooked = any(sglang.HOOKED in path.name for path in used)
        steps = sglang.dumper_steps(used)
        ranks = [[sglang.step_entries(step, notes.set_aside) for step in rank] for rank in steps]
        engine = sglang.map_for(ranks) if hooked else None
        saved = Saved(ranks, True, engine, sglang.dumped_traffic(steps[0]))
    elif used := list(filter(sglang.is_pass_file, paths)):
        saved = Saved(
            [[sglang.pass_entries(path, notes.set_aside) for path in used]], True, "sglang"
        )
    elif used := [path for path in paths if sglang.rank_of_folder(path) is not None]:
        by_rank = {sglang.rank_of_folder(path) or 0: path for path in used}
        if len(by_rank) < len(used):
            raise InputError(f"{folder}: holds the ranks of several runs; keep one run's")
        saved = Saved(
            [r for n in sorted(by_rank) for r in _folder(by_rank[n], notes).ranks],
            True,
            "sglang",
        )
    elif any(path.suffix.lower() in READERS for path in paths):
        return Saved([[_plain_folder(paths, notes)]])
    elif len(paths) == 1 and paths[0].is_dir() and not paths[0].is_symlink():
        return _folder(paths[0], notes)  # SGLang's dumper makes a folder for each run
    else:
        raise InputError(f"{folder}: holds no file of a dump ({', '.join(READERS)})")
    for name, entry in _plain_folder(sorted(set(paths) - set(used)), notes).items():
        put(saved.ranks[0][0], name, entry)
    return saved


def read_source(source: Any, notes: Notes) -> Saved:
    if isinstance(source, Mapping):
        return Saved([[mapping_entries(source)]])
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a mapping, a file or a folder, got {type(source).__name__}")
    if os.path.isdir(source):  # noqa: PTH112  (Path.is_dir raises on a name that is too long)
        return _folder(Path(source), notes)
    if not os.path.isfile(source):  # noqa: PTH113
        raise InputError(f"{source}: no such file")
    if sglang.is_pass_file(path := Path(source)):
        return Saved([[sglang.pass_entries(path, notes.set_aside)]], True, "sglang")
    return Saved([[file_entries(path, notes)]])
