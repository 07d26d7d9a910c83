"""Rows: a run's tokens as a forest, in which a token's value depends only on the path to it.

A sequence is a path, packed sequences are several, a cached prefix is a shared one, and a rejected
draft is a leaf. The T columns of a batch form one forest, which each of its B lanes follows.
Padding keeps its place on a path, and is only marked.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from kimi_ref.parity.dumps import MalformedTensor
from kimi_ref.parity.dumps.traffic import NO_ROW, RECEIVED, UNRECORDED_PREFIX
from kimi_ref.text.layout import Layout

Mixer = Literal["convolution", "state", "attention"]  # the three ways in which tokens meet
Rewiring = Callable[["Rows", slice], int]  # a segment -> the column that it is made to follow


@dataclass(frozen=True, eq=False)
class Rows:
    """It stands in for the model's `Layout`, so a layer's edits are handed it with each call."""

    positions: Tensor  # [B, T]
    sequences: Tensor  # [B, T] as in a `Layout`: -1 on padding
    previous: list[int]  # [T] the column before each on its path
    requests: list[int]  # [T] whose each column is, within its lane
    passes: Sequence[slice]  # the columns of each of the backend's calls
    cu_seqlens: Tensor | None = None
    served: bool = False  # the forest was given, as serving traffic
    misled: Mapping[Mixer, Rewiring] = field(default_factory=dict)  # by a mistake

    @classmethod
    def of(cls, layout: Layout, steps: Sequence[slice] = ()) -> "Rows":
        """The rows of a batch, padded or packed, that ran in these steps."""
        positions, sequences, bounds = layout
        length, previous, requests = sequences.shape[1], list[int](), list[int]()
        for n, (a, b) in enumerate(pairwise([0, length] if bounds is None else bounds.tolist())):
            previous += [NO_ROW, *range(a, b - 1)][: b - a]
            requests += [n] * (b - a)
        return cls(positions, sequences, previous, requests, steps or [slice(0, length)], bounds)

    @classmethod
    def of_traffic(
        cls, previous: Tensor, passes: Sequence[slice], requests: Tensor | None
    ) -> "Rows":
        """Without `requests`, each tree is one. Positions are the depths."""
        if (previous == RECEIVED).any():
            raise MalformedTensor("previous_rows", UNRECORDED_PREFIX)
        for rows in passes:
            for row in ((previous[rows] < NO_ROW) | (previous[rows] >= rows.stop)).nonzero()[:1]:
                row = int(row) + rows.start
                cause = f"row {row} follows row {int(previous[row])}, which is not in its pass"
                raise MalformedTensor("previous_rows", f"{cause} or an earlier one")
        depths, trees, _ = _walk(before := previous.tolist())
        owners = trees if requests is None else requests.tolist()
        sequences = previous.new_tensor([owners]).unique(return_inverse=True)[1]
        return cls(previous.new_tensor([depths]), sequences, before, owners, passes, served=True)

    def _replace(self, **changes: Any) -> "Rows":
        return replace(self, **changes)

    def only(self, columns: list[int]) -> "Rows":
        """Some columns in order, among which are all their ancestors."""
        place = {NO_ROW: NO_ROW} | {column: n for n, column in enumerate(columns)}
        sizes = Counter(self.pass_of[column] for column in columns).values()
        return Rows(
            self.positions[:, columns],
            self.sequences[:, columns],
            [place[self.previous[column]] for column in columns],
            [self.requests[column] for column in columns],
            [slice(a, b) for a, b in pairwise([0, *accumulate(sizes)])],
            served=self.served,
        )

    def at(self, columns: Tensor) -> "Rows":
        """Any columns, as one path. Whoever runs a layer on them says what they really see."""
        return Rows.of(Layout(self.positions[:, columns], self.sequences[:, columns]))

    def layout(self, step: slice) -> Layout:
        """What the model itself plans for one of the passes of a batch."""
        return Layout(self.positions[:, step], self.sequences[:, : step.stop], self.cu_seqlens)

    def seen_by(self, mixer: Mixer) -> "Rows":
        return self._misled_rows.get(mixer, self)

    @cached_property
    def _misled_rows(self) -> dict[Mixer, "Rows"]:
        found = {}
        for mixer, rewiring in self.misled.items():
            previous = self.previous.copy()
            for segment in self.segments:
                previous[segment.start] = rewiring(self, segment)
            found[mixer] = replace(self, previous=previous, misled={})
        return found

    @cached_property
    def real(self) -> Tensor:
        """[B, T] false on padding."""
        return self.sequences >= 0

    @cached_property
    def owners(self) -> Tensor:
        """[B, T] each token's request. A lane that is not packed holds one."""
        lanes = torch.arange(len(self.sequences), device=self.sequences.device)
        return lanes[:, None] + lanes.new_tensor(self.requests)

    @cached_property
    def _walked(self) -> tuple[list[int], list[int], list[int]]:
        return _walk(self.previous)

    @property
    def depths(self) -> list[int]:
        """[T] how many columns come before each on its path."""
        return self._walked[0]

    @cached_property
    def counts(self) -> Tensor:
        """[B, T] how many tokens do, without the padding."""
        return self.sequences.new_tensor(self.depths) - (~self.real).cumsum(1)

    @cached_property
    def pass_of(self) -> list[int]:
        return [n for n, rows in enumerate(self.passes) for _ in range(rows.start, rows.stop)]

    def _runs(self, kinds: Sequence[object]) -> list[slice]:
        starts = [
            row
            for row, before in enumerate(self.previous)
            if row == 0 or before != row - 1 or kinds[before] != kinds[row]
        ]
        return [slice(a, b) for a, b in pairwise([*starts, len(kinds)])]

    @cached_property
    def chains(self) -> list[slice]:
        """The runs of columns that follow each other within one request."""
        return self._runs(self.requests)

    @cached_property
    def segments(self) -> list[slice]:
        """The chains, cut where a pass ends."""
        return self._runs(list(zip(self.requests, self.pass_of, strict=True)))

    @property
    def continued(self) -> list[slice]:
        """The segments that start from a cache."""
        return [rows for rows in self.segments if self.previous[rows.start] != NO_ROW]

    @cached_property
    def last_columns(self) -> list[int]:
        """Each request's, in the order of first appearance; NO_ROW for one that has no token."""
        last = {request: row for row, request in enumerate(self.requests)}
        named = last if self.cu_seqlens is None else range(len(self.cu_seqlens) - 1)
        return [last.get(request, NO_ROW) for request in named]

    @cached_property
    def before(self) -> Tensor:
        """[B, T] the column of the token before each, past any padding."""
        before = self.sequences.new_tensor(self.previous).expand_as(self.real)
        while (padding := (before != NO_ROW) & ~self.real.gather(1, before.clamp(min=0))).any():
            before = before.gather(1, before.clamp(min=0)).where(padding, before)
        return before

    @cached_property
    def after(self) -> Tensor:
        """[B, T] the column of the token that its own request goes on with; the last such one,
        if drafts were rejected."""
        before, columns = self.before, torch.arange(len(self.previous)).to(self.sequences)
        own = (
            self.real
            & (before != NO_ROW)
            & (self.owners.gather(1, before.clamp(min=0)) == self.owners)
        )
        after = torch.full_like(self.sequences, NO_ROW)
        return after.scatter_reduce(1, before.clamp(min=0), columns.where(own, NO_ROW), "amax")

    def path_to(self, row: int) -> list[int]:
        path = [row]
        while (before := self.previous[path[-1]]) != NO_ROW:
            path.append(before)
        return path[::-1]

    @cached_property
    def paths(self) -> list[Tensor]:
        """Each sequence's tokens among the B * T, in order. A request's are those of its last
        path, with the prefix that it took."""
        ends = [torch.tensor(self.path_to(row)) for row in self.last_columns if row != NO_ROW]
        real, length = self.real.cpu(), len(self.previous)
        found = (n * length + path[lane[path]] for n, lane in enumerate(real) for path in ends)
        return [path for path in found if len(path)]

    @cached_property
    def resumed(self) -> dict[int, int]:
        """The first column of each segment -> the last that its request had computed before."""
        last, found = dict[int, int](), dict[int, int]()
        for rows in self.segments:
            found[rows.start] = last.get(self.requests[rows.start], NO_ROW)
            last[self.requests[rows.start]] = rows.stop - 1
        return found

    def takes_a_prefix(self, row: int) -> bool:
        before = self.previous[row]
        return before != NO_ROW and self.requests[before] != self.requests[row]

    def rolls_back(self, row: int) -> bool:
        """Whether a later pass starts here, and drops tokens that its request had computed."""
        before, latest = self.previous[row], self.resumed.get(row, NO_ROW)
        if NO_ROW in (before, latest) or before == latest or self.takes_a_prefix(row):
            return False
        return self.pass_of[latest] < self.pass_of[row]

    def has(self, what: str) -> bool:
        """Whether it has "steps", "padding", "packing" or "traffic"."""
        if what == "packing":
            return any(len(set(self.requests[rows])) > 1 for rows in self.passes)
        if what == "steps":
            return bool(self.continued)
        return not self.real.all() if what == "padding" else self.served

    @cached_property
    def _subtrees(self) -> tuple[Tensor, Tensor]:
        """Where each column stands in a depth-first order, and where its descendants end there."""
        sizes, order = [1] * (len(self.previous) + 1), self._walked[2]
        for row in reversed(order):
            sizes[self.previous[row]] += sizes[row]
        first = torch.tensor(order, device=self.sequences.device).argsort()
        return first.int(), (first + first.new_tensor(sizes[:-1])).int()

    def visible(self, rows: slice | Tensor) -> Tensor:
        """The causal mask [B, t, T] of some columns: each sees itself and its ancestors.

        Padding sees only padding, so that no row of the mask is empty.
        """
        first, end = self.seen_by("attention")._subtrees
        mask = ((first <= first[rows, None]) & (first[rows, None] < end))[None]
        if self.real.all():
            return mask.expand(len(self.real), -1, -1)
        return mask & (self.real[:, rows, None] == self.real[:, None])

    def ancestors(self, rows: Tensor, depths: Tensor) -> Tensor:
        """For columns [R] and depths [R, k], the column at that depth on each one's path.

        A depth that is not on the path gives NO_ROW.
        """
        own, first = depths.new_tensor(self.depths), self._subtrees[0]
        # Among the rows of one depth, the ancestor is the last that does not come later in order.
        ranked, order = (own * len(own) + first).sort()
        on_path = (depths >= 0) & (depths <= own[rows, None])
        wanted = depths.clamp(0, len(own)) * len(own) + first[rows, None]
        return order[torch.searchsorted(ranked, wanted, right=True) - 1].where(on_path, NO_ROW)


def _walk(previous: list[int]) -> tuple[list[int], list[int], list[int]]:
    """Each column's depth and tree, and the columns in an order that has descendants next."""
    children: list[list[int]] = [[] for _ in range(len(previous) + 1)]  # the last: the roots
    for row, before in enumerate(previous):
        children[before].append(row)
    depths, trees, order = [0] * len(previous), [0] * len(previous), list[int]()
    for tree, root in enumerate(children[NO_ROW]):
        stack = [root]
        while stack:
            order.append(row := stack.pop())
            depths[row], trees[row] = 0 if row == root else depths[previous[row]] + 1, tree
            stack += children[row]
    if len(order) < len(previous):
        raise MalformedTensor("previous_rows", "some rows follow each other in a circle")
    return depths, trees, order
