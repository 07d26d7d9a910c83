"""The rows of serving traffic as a forest, in which a row's value depends only on its path."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from kimi_ref.parity.dumps import MalformedTensor
from kimi_ref.parity.dumps.traffic import NO_ROW

Step = Callable[[slice, Tensor | None], tuple[Tensor, Tensor]]
"""A recurrence on some consecutive rows: from the state before them, to [B, t, ...] and a state."""


class Forest:
    """`previous` [N] is the row before each row; `passes` are the rows of each forward pass."""

    def __init__(
        self, previous: Tensor, passes: Sequence[slice], requests: Tensor | None = None
    ) -> None:
        self.previous, self.passes, self.device = previous.tolist(), passes, previous.device
        self.pass_of = [n for n, rows in enumerate(passes) for _ in range(rows.start, rows.stop)]
        for row, before in enumerate(self.previous):
            if before < NO_ROW or before >= passes[self.pass_of[row]].stop:
                cause = (
                    f"row {row} follows row {before}, which is not in its pass or an earlier one"
                )
                raise MalformedTensor("previous_rows", cause)
        self.depths, trees, self._order = self._walk()
        self.requests: list[int] = trees if requests is None else requests.tolist()

    def _walk(self) -> tuple[list[int], list[int], list[int]]:
        """Each row's depth and tree, and the rows in an order that has descendants next."""
        children: list[list[int]] = [[] for _ in range(len(self.previous) + 1)]  # the last: roots
        for row, before in enumerate(self.previous):
            children[before].append(row)
        depths, trees, order = [0] * len(self.previous), [0] * len(self.previous), list[int]()
        for tree, root in enumerate(children[NO_ROW]):
            stack = [root]
            while stack:
                order.append(row := stack.pop())
                depths[row], trees[row] = 0 if row == root else depths[self.previous[row]] + 1, tree
                stack += children[row]
        if len(order) < len(self.previous):
            raise MalformedTensor("previous_rows", "some rows follow each other in a circle")
        return depths, trees, order

    def path_to(self, row: int) -> list[int]:
        path = [row]
        while (before := self.previous[path[-1]]) != NO_ROW:
            path.append(before)
        return path[::-1]

    def rewired(self, previous_of: Callable[[slice], int]) -> "Forest":
        """The forest in which each segment follows the row that `previous_of` gives for it."""
        previous = torch.tensor(self.previous, device=self.device)
        for rows in self.segments:
            previous[rows.start] = previous_of(rows)
        return Forest(previous, self.passes, torch.tensor(self.requests))

    @cached_property
    def segments(self) -> list[slice]:
        """The runs of rows that follow each other within one request and one pass."""
        kinds = list(zip(self.requests, self.pass_of, strict=True))
        starts = [
            row
            for row, before in enumerate(self.previous)
            if row == 0 or before != row - 1 or kinds[before] != kinds[row]
        ]
        return [slice(a, b) for a, b in pairwise([*starts, len(kinds)])]

    @cached_property
    def last_rows(self) -> list[int]:
        """Each request's last row, in the order of first appearance."""
        return list({request: row for row, request in enumerate(self.requests)}.values())

    @cached_property
    def resumed(self) -> dict[int, int]:
        """The first row of each segment -> the last row that its request had computed before."""
        last, found = dict[int, int](), dict[int, int]()
        for rows in self.segments:
            found[rows.start] = last.get(self.requests[rows.start], NO_ROW)
            last[self.requests[rows.start]] = rows.stop - 1
        return found

    def takes_a_prefix(self, row: int) -> bool:
        before = self.previous[row]
        return before != NO_ROW and self.requests[before] != self.requests[row]

    def rolls_back(self, row: int) -> bool:
        """Whether a later pass starts here, and drops rows that its request had computed."""
        before, latest = self.previous[row], self.resumed.get(row, NO_ROW)
        if NO_ROW in (before, latest) or before == latest or self.takes_a_prefix(row):
            return False
        return self.pass_of[latest] < self.pass_of[row]

    @cached_property
    def _subtrees(self) -> tuple[Tensor, Tensor]:
        """Where each row stands in `_order`, and where its descendants end there."""
        sizes = [1] * (len(self.previous) + 1)
        for row in reversed(self._order):
            sizes[self.previous[row]] += sizes[row]
        first = torch.tensor(self._order, device=self.device).argsort()
        return first, first + first.new_tensor(sizes[:-1])

    def visible(self, rows: slice | Tensor) -> Tensor:
        """The causal mask [1, t, N] of some rows: each sees itself and its ancestors."""
        first, end = self._subtrees
        return ((first <= first[rows, None]) & (first[rows, None] < end))[None]

    def ancestors(self, rows: Tensor, depths: Tensor) -> Tensor:
        """For rows [R] and depths [R, k], the row at that depth on each one's path.

        A depth that is not on the path gives NO_ROW.
        """
        own, (first, _) = torch.tensor(self.depths, device=self.device), self._subtrees
        # Among the rows of one depth, the ancestor is the last that does not come later in order.
        ranked, order = (own * len(own) + first).sort()
        on_path = (depths >= 0) & (depths <= own[rows, None])
        wanted = depths.clamp(0, len(own)) * len(own) + first[rows, None]
        return order[torch.searchsorted(ranked, wanted, right=True) - 1].where(on_path, NO_ROW)

    def where(self, row: int) -> str:
        return (
            f"request {self.requests[row]}, pass {self.pass_of[row]}, position {self.depths[row]}"
        )


class Recurrence:
    """Runs a recurrence segment by segment, each from the state after the row before it."""

    def __init__(self, forest: Forest) -> None:
        self.forest, self.states = forest, dict[int, Tensor]()
        followed = [forest.previous[rows.start] for rows in forest.segments]
        self._readers = Counter([*followed, *forest.last_rows])  # a state goes with its last reader

    def _take(self, row: int) -> Tensor | None:
        self._readers[row] -= 1
        if row == NO_ROW:
            return None
        return self.states[row] if self._readers[row] else self.states.pop(row)

    def run(self, step: Step, block: slice) -> Tensor:
        """The outputs of a block of rows. Blocks come in order, and `step` counts within them."""
        forest, outputs = self.forest, {}
        inside = [s for s in forest.segments if s.start < block.stop and s.stop > block.start]
        for segment in sorted(inside, key=lambda rows: forest.depths[rows.start]):
            start, stop = max(segment.start, block.start), min(segment.stop, block.stop)
            self._readers[stop - 1] += stop < segment.stop
            state, first = self._take(forest.previous[start]), start - block.start
            outputs[start], after = step(slice(first, stop - block.start), state)
            for row in (row for row in range(start, stop) if self._readers.get(row)):
                part = slice(first, row + 1 - block.start)
                self.states[row] = after if row == stop - 1 else step(part, state)[1]
        return torch.cat([outputs[start] for start in sorted(outputs)], dim=1)

    def last_states(self) -> Tensor:
        """Each request's, after its last row."""
        return torch.cat([self.states[row] for row in self.forest.last_rows])
