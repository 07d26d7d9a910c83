"""Many tensor names as a few patterns, such as `layers.{1-92}.experts.{0-895}.w1.weight`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from kimi_ref.weights.part import format_ranges

_INDEX = re.compile(r"(?:(?<=layers\.)|(?<=blocks\.)|(?<=experts\.))(0|[1-9][0-9]{0,8})(?=\.)")


def _split(name: str) -> tuple[str, tuple[int, ...]]:
    """A template for `str.format`, and the indices that fill it."""
    escaped = name.replace("{", "{{").replace("}", "}}")
    return _INDEX.sub("{}", escaped), tuple(map(int, _INDEX.findall(name)))


def group_names(names: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each pattern with its count. Together they stand for exactly these names."""
    templates: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    split = cache(_split)
    for name in names:
        # Half a million names are a hundred modules times a few thousand endings.
        module, mark, ending = name.partition(".experts.")
        (text, first), (more, second) = split(module), split(mark + ending)
        templates[text + more].add(first + second)
    for template, indices in templates.items():
        for axes in _products(indices):
            ranges = [f"{{{format_ranges(axis)}}}" if axis[1:] else axis[0] for axis in axes]
            yield template.format(*ranges), math.prod(map(len, axes))


def _products(indices: Iterable[tuple[int, ...]]) -> Iterator[list[list[int]]]:
    """Cover index tuples with products, by joining first indices that have the same rest."""
    rests: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for index in indices:
        if not index:
            yield []
            return
        rests[index[0]].add(index[1:])
    firsts: dict[frozenset[tuple[int, ...]], list[int]] = defaultdict(list)
    for first in sorted(rests):
        firsts[frozenset(rests[first])].append(first)
    for rest, axis in firsts.items():
        yield from ([axis, *axes] for axes in _products(rest))
