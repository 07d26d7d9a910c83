"""The tensors of a dump that are neither inputs nor taps, and what each may have been meant for."""

import difflib
import re
from collections.abc import Collection

from kimi_ref.parity.dumps import Dump
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS

SUGGESTED = 40  # names that get suggestions; a search for each of thousands would take minutes


def _nearest(name: str, known: list[str]) -> list[str]:
    if lacking_a_prefix := [k for k in known if k.endswith(f".{name}")]:
        return lacking_a_prefix[:2]
    numbers = [piece for piece in name.split(".") if piece.isdigit()][:1]
    in_that_layer = [k for k in known if all(f".{number}." in f"{k}." for number in numbers)]
    return difflib.get_close_matches(name[:200], in_that_layer, 2, 0.5)


def unknown_names(dump: Dump, taps: Collection[str]) -> list[str]:
    return sorted(dump.keys() - {*taps, *INPUTS, *ALIASES})


def unrecognised(dump: Dump, taps: Collection[str]) -> dict[str, list[str]]:
    """Each such name, as the dump spells it -> the nearest taps."""
    known = [*INPUTS, *taps]
    return {
        dump.spelling(name): _nearest(name, known) if n < SUGGESTED else []
        for n, name in enumerate(unknown_names(dump, taps))
    }


def layer_number(name: str) -> int | None:
    """The number that a layer's tensors have in their names, in any engine."""
    found = re.search(r"(?:(?<![A-Za-z\d:])|layers?|blocks?|blks?)(\d{1,9})", name)
    return int(found[1]) if found else None
