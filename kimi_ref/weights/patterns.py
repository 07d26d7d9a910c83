"""Many tensor names as a few patterns, such as `layers.{1-92}.experts.{0-895}.w1.weight`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from kimi_ref.weights.part import format_ranges

_INDEX = re.compile(r"(?:(?<=layers\.)|(?<=blocks\.)|(?<=experts\.))(0|[1-9][0-9]{0,8})(?=\.)")


def group_names(names: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each pattern with its count. Together they stand for exactly these names."""
    templates: dict[tuple[str, ...], set[tuple[int, ...]]] = defaultdict(set)
    for name in names:
        pieces = _INDEX.split(name)
        templates[tuple(pieces[::2])].add(tuple(map(int, pieces[1::2])))
    for template, indices in templates.items():
        for axes in _products(indices):
            pattern, count = template[0], 1
            for axis, text in zip(axes, template[1:], strict=True):
                ranges = format_ranges(axis)
                pattern += (ranges if len(axis) == 1 else f"{{{ranges}}}") + text
                count *= len(axis)
            yield pattern, count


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
