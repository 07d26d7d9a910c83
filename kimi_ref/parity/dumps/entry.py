"""One tensor of a dump, before it is read."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from kimi_ref.errors import InputError

HEAD_TAP = re.compile(r"logits|language_model|(language_model\.)?lm_head(\.input)?")


class Entry(NamedTuple):
    spelling: str  # its name in the dump
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    from_numpy: bool = False  # which has no bfloat16, so people save the bits as integers
    raw_file: str | None = None  # the name of the raw file that holds it, with no shape
    mapped: bool = False  # `read` costs nothing, and gives a view of the file

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Entry":
        return cls(name, tuple(tensor.shape), lambda: tensor)

    @classmethod
    def unreadable(cls, name: str, cause: str) -> "Entry":
        """It is listed like any other name, and is an error only if it is needed."""

        def refuse() -> NoReturn:
            raise InputError(cause)

        return cls(name, (), refuse)

    def then(self, change: Callable[[Tensor], Tensor]) -> "Entry":
        """The entry after a change of layout, whose shape is found without reading."""
        shape = change(torch.empty(self.shape, device="meta")).shape
        return self._replace(shape=tuple(shape), read=lambda: change(self.read()))


Entries = dict[str, Entry]
"""What one rank saved of one forward pass."""
SetAside = dict[str, str]
"""A dump's own names that are not to be judged -> the reason."""


def put(entries: Entries, name: str, entry: Entry, hint: str = "") -> None:
    if name in entries:
        other = entries[name].spelling
        same = other == entry.spelling
        cause = "appears twice" if same else f"both {other!r} and {entry.spelling!r} stand for it"
        raise InputError(f"{name}: {cause}{hint}")
    entries[name] = entry


def _mismatch(pieces: Sequence[Entry], action: str) -> InputError:
    shapes = ", ".join(str(list(shape)) for shape in dict.fromkeys(p.shape for p in pieces))
    return InputError(f"{pieces[0].spelling}: pieces of shape {shapes} cannot be {action}")


def concatenated(pieces: Sequence[Entry], axis: int) -> Entry:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    if not all(-len(piece.shape) <= axis < len(piece.shape) for piece in pieces):
        raise _mismatch(pieces, f"joined along axis {axis}")
    at = axis % len(first.shape)
    if len({(len(p.shape), p.shape[:at], p.shape[at + 1 :]) for p in pieces}) > 1:
        raise _mismatch(pieces, f"joined along axis {axis}")
    shape = (*first.shape[:at], sum(p.shape[at] for p in pieces), *first.shape[at + 1 :])
    return first._replace(
        shape=shape, read=lambda: torch.cat([p.read() for p in pieces], at), mapped=False
    )


def join_calls(calls: Mapping[str, list[Entry]], set_aside: SetAside) -> Entries:
    """One pass's entries. A module that ran once for each item gives its rows in order."""
    entries: Entries = {}
    for name, pieces in calls.items():
        try:
            entries[name] = concatenated(pieces, 0)
        except InputError:
            set_aside[pieces[0].spelling] = f"its {len(pieces)} calls in one pass do not join"
    return entries


def summed(pieces: Sequence[Entry]) -> Entry:
    """Rounded once to the pieces' own type, as a fused add or an all-reduce leaves it."""
    if len({piece.shape for piece in pieces}) > 1:
        raise _mismatch(pieces, "summed")

    def read() -> Tensor:
        total = torch.zeros(pieces[0].shape, dtype=torch.float64)
        for piece in pieces:
            if not (value := piece.read()).is_floating_point():
                raise InputError(f"{piece.spelling}: holds {value.dtype}; only floats are summed")
            total += value.cpu().double()
        return total.to(value.dtype)

    return pieces[0]._replace(read=read, mapped=False)


def is_media(name: str) -> bool:
    """Whether a name's rows are patches or items, which belong to no step of decoding."""
    return bool(re.search(r"vision|visual|projector|^pixel_values|grid_(thw|hw)", name))
