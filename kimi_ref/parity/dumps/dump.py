"""`open_dump`: read each rank, rename, merge the ranks, and join the passes."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import Entries
from kimi_ref.parity.dumps.names import NameMap, Names
from kimi_ref.parity.dumps.shards import Shards, merge_ranks
from kimi_ref.parity.dumps.sources import Saved, read_source
from kimi_ref.parity.dumps.steps import join_passes


class Dump(Mapping[str, Tensor]):
    """Tap name -> tensor. A tensor is read each time that it is asked for, and is not kept."""

    def __init__(self, where: str, entries: Entries) -> None:
        self.where, self._entries = where, entries

    @property
    def entries(self) -> Entries:
        return self._entries

    def __getitem__(self, name: str) -> Tensor:
        return self.entries[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.entries[name].shape

    def spelling(self, name: str) -> str:
        """The name that the dump itself has for a tap."""
        return self.entries[name].spelling


def _where(source: Any) -> str:
    if isinstance(source, Dump):
        return source.where
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "dump"


def open_dump(
    source: Any, names: Names | list[Names] | None = None, shards: Shards | None = None
) -> Dump:
    """Open a dump without reading its tensors.

    Args:
        source: a mapping, a file or a folder, or a list with one of those for each rank.
        names: the dump's names -> taps: a mapping, a JSON file, the name of an engine, or a
            list of those, in which later lines replace earlier ones.
        shards: a glob of names -> the axis along which the ranks split them, "sum" or "first".
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise InputError("dump: the list of ranks is empty")
    where = _where(sources[0]) + (f" and {len(sources) - 1} more" if sources[1:] else "")
    name_map = NameMap(names)
    try:
        saved = [Saved([[s.entries]]) if isinstance(s, Dump) else read_source(s) for s in sources]
        name_map = NameMap(saved[0].engine) if names is None else name_map
        ranks = [list(map(name_map.apply, passes)) for one in saved for passes in one.ranks]
        passes = merge_ranks(ranks, shards)
        return Dump(where, join_passes(passes) if saved[0].in_passes else passes[0])
    except InputError as error:
        if str(error).startswith(tuple(os.path.normpath(_where(s)) for s in sources)):
            raise
        raise InputError(f"{where}: {error}") from error
