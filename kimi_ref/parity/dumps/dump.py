"""`open_dump`."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from kimi_ref.parity.dumps.entry import Entry
from kimi_ref.weights.checkpoint import open_safetensors, read_headers


class Dump(Mapping[str, Tensor]):
    """Tap name -> tensor. A tensor is read each time it is asked for, and not kept."""

    def __init__(self, where: str, entries: Mapping[str, Entry]) -> None:
        self.where, self.entries = where, entries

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
        """The name that the dump itself uses for a tap."""
        return self.entries[name].spelling


def _read(path: Path, name: str) -> Tensor:
    with open_safetensors(path) as file:
        return file.get_tensor(name).clone()


def open_dump(source: Any, names: Any = None, shards: Any = None) -> Dump:
    if isinstance(source, Dump):
        return source
    if isinstance(source, Mapping):
        return Dump("dump", {name: Entry.of(name, value) for name, value in source.items()})
    path = Path(source)
    headers = read_headers(path).items()
    return Dump(str(path), {n: Entry(n, h.shape, partial(_read, path, n)) for n, h in headers})
