"""`open_dump`: read each rank, rename, merge the ranks, and join the passes."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.engines import chosen_names
from kimi_ref.parity.dumps.entry import Entries
from kimi_ref.parity.dumps.inputs import input_names
from kimi_ref.parity.dumps.metadata import AUTOCAST, Notes
from kimi_ref.parity.dumps.micro_batches import are_data_parallel, join_data_parallel
from kimi_ref.parity.dumps.names import NameMap, Names
from kimi_ref.parity.dumps.nodes import RECEIVED_IDS, join_nodes
from kimi_ref.parity.dumps.shards import Shards, merge_ranks
from kimi_ref.parity.dumps.sources import Saved, read_source
from kimi_ref.parity.dumps.steps import join_passes
from kimi_ref.parity.dumps.training import LOSS


class MalformedTensor(InputError):
    """One tensor of a dump has the wrong shape or type. The others may still be judged."""

    def __init__(self, name: str, cause: str, advice: str = "") -> None:
        super().__init__(name, cause, advice)
        self.name, self.cause, self.advice = name, cause, advice
        self.place = name  # how the message names it

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}" + (f"; {self.advice}" if self.advice else "")


@contextmanager
def _naming(where: str, *parts: str) -> Iterator[None]:
    """Start each refusal with `where`, unless it starts with that or one of `parts`."""
    try:
        yield
    except InputError as error:
        if str(error).startswith((where, *map(os.path.normpath, (where, *parts)))):
            raise
        raise InputError(f"{where}: {error}") from error


class Dump(Mapping[str, Tensor]):
    """Tap name -> tensor. A tensor is read each time that it is asked for, and is not kept."""

    def __init__(self, where: str, entries: Entries, notes: Notes | None = None) -> None:
        self.where, self._entries, self._notes = where, entries, notes or Notes()

    @property
    def entries(self) -> Entries:
        return self._entries

    @property
    def notes(self) -> Notes:
        return self._notes

    @property
    def set_aside(self) -> Mapping[str, str]:
        """The dump's own names that are not to be judged -> the reason. They are not keys."""
        return self.notes.set_aside

    @property
    def declared(self) -> tuple[str, ...]:
        """The declarations that the recorder saw to be true of the run."""
        return tuple(name for name in self.notes.declared if name == AUTOCAST)

    def __getitem__(self, name: str) -> Tensor:
        entry = self.entries[name]
        return entry.read().clone() if entry.mapped else entry.read()

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def with_entries(self, more: Entries) -> "Dump":
        return Dump(self.where, self.entries | more, self.notes)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.entries[name].shape

    def spelling(self, name: str) -> str:
        """The name that the dump itself has for a tap."""
        return self.entries[name].spelling

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Refusals raised inside name this dump, and a malformed tensor as the dump spells it."""
        with _naming(self.where):
            try:
                yield
            except MalformedTensor as error:
                if entry := self.entries.get(input_names(self).get(error.name, error.name)):
                    error.name, error.place = entry.spelling, entry.raw_file or entry.spelling
                error.place = f"{self.where}: {error.place}"
                raise


def _where(source: Any) -> str:
    if isinstance(source, Dump):
        return source.where
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "dump"


def _read(source: Any, notes: Notes) -> Saved:
    if not isinstance(source, Dump):
        return read_source(source, notes)
    notes.update(source.notes)
    return Saved([[source.entries]])


def open_dump(
    source: Any, names: Names | list[Names] | None = None, shards: Shards | None = None
) -> Dump:
    """Open a dump without reading its tensors.

    Args:
        source: a mapping, a file or a folder, or a list with one for each rank or node.
        names: the dump's names -> taps: a mapping, a JSON file, the name of an engine, or a
            list of those, in which later lines replace earlier ones.
        shards: a glob of names -> the axis along which the ranks split them, "sum" or "first".
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise InputError("dump: the list of ranks is empty")
    where = _where(sources[0]) + (f" and {len(sources) - 1} more" if sources[1:] else "")
    name_map = NameMap(names)
    notes = Notes()
    with _naming(where, *map(_where, sources)):
        saved = [_read(one, notes) for one in sources]
        if engine := saved[0].engine:  # the dump knows which of SGLang's maps it needs
            name_map = NameMap(chosen_names(names, engine))
        ranks = [
            [name_map.apply(entries, notes.set_aside) for entries in passes]
            for one in saved
            for passes in one.ranks
        ]
        wholes = [passes[0] for passes in ranks if len(passes) == 1]
        if any(RECEIVED_IDS in entries for entries in wholes[1:]):
            return Dump(where, join_nodes(wholes, notes.set_aside), notes)
        if wholes[1:] and shards in (None, {}, {LOSS: "sum"}) and are_data_parallel(wholes):
            return Dump(where, join_data_parallel(wholes, summed=bool(shards)), notes)
        passes = merge_ranks(ranks, shards)
        first = saved[0]
        entries = join_passes(passes, notes, first.segments) if first.in_passes else passes[0]
    return Dump(where, entries, notes)
