"""The dumps of several ranks, as one."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import Entries, Entry, concatenated, summed
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS

Shards = Mapping[str, int | str]


def _checked(shards: Any) -> dict[str, int | str]:
    if not isinstance(shards, Mapping):
        raise InputError("shards: expected a mapping from globs of names to an axis or 'sum'")
    checked: dict[str, int | str] = {}
    for glob, how in shards.items():
        if not re.fullmatch(r"sum|first|-?[0-9]", str(how)):
            raise InputError(f"shards: {glob}: expected an axis, 'sum' or 'first', got {how!r}")
        checked[str(glob)] = how if how in ("sum", "first") else int(how)
    return checked


def _covers(glob: str, name: str, entry: Entry) -> bool:
    """Every rank has the same inputs, so only its full name declares an input to be split."""
    if name in INPUTS or name in ALIASES:
        return glob in (name, entry.spelling)
    return fnmatchcase(name, glob) or fnmatchcase(entry.spelling, glob)


def _replicated(pieces: list[Entry]) -> Entry:
    def read() -> Tensor:
        first = pieces[0].read()
        for piece in pieces[1:]:
            other = piece.read().to(first.device)
            if other.shape != first.shape or not torch.allclose(
                other.double(), first.double(), rtol=0, atol=0, equal_nan=True
            ):
                raise InputError(
                    f"{piece.spelling}: differs between ranks; declare in `shards` its axis, "
                    "'sum', or 'first' to judge the first rank's alone"
                )
        return first

    return pieces[0]._replace(read=read)


def _merged(name: str, ranks: list[Entries], shards: dict[str, int | str]) -> Entry:
    pieces = [rank[name] for rank in ranks if name in rank]
    globs = [glob for glob in shards if _covers(glob, name, pieces[0])]
    if not globs:
        return _replicated(pieces)
    if (how := shards[max(globs, key=len)]) == "first":
        return pieces[0]
    if len(pieces) < len(ranks):
        absent = next(n for n, rank in enumerate(ranks) if name not in rank)
        raise InputError(f"{pieces[0].spelling}: is split among the ranks, but {absent} lacks it")
    if pieces[0].raw_file and how not in (0, "sum"):
        raise InputError(
            f"{pieces[0].raw_file}: a raw file has no axes to join along; gather the tap before "
            "you write it, or declare axis 0 if each rank holds whole rows"
        )
    return concatenated(pieces, how) if isinstance(how, int) else summed(pieces)


def merge_ranks(ranks: list[list[Entries]], shards: Shards | None) -> list[Entries]:
    """Merge pass by pass. The longest glob that covers a name says how it was split."""
    declared = _checked({} if shards is None else shards)
    held = {
        name: entry for passes in ranks for entries in passes for name, entry in entries.items()
    }
    for glob in declared:
        if not any(_covers(glob, *item) for item in held.items()):
            raise InputError(f"shards: {glob!r} matches none of its names")
    if len(counts := {len(passes) for passes in ranks}) > 1:
        raise InputError(f"its ranks hold from {min(counts)} to {max(counts)} forward passes")
    if len(ranks) == 1:
        return ranks[0]
    return [
        {name: _merged(name, list(same), declared) for name in held if any(name in r for r in same)}
        for same in zip(*ranks, strict=True)
    ]
