"""Makes a layer follow `Rows`. MLA does by itself, through its mask; KDA needs an edit.

KDA's seams are then called as an engine calls its kernels: on packed segments, each with the
state that the token before it left. So a mistake in one call needs no second form for traffic.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.parity.dumps.traffic import NO_ROW
from kimi_ref.parity.run.edits import Call, find, intercept, watch_arguments
from kimi_ref.parity.run.rows import Mixer, Rows
from kimi_ref.text.kda import KDA, ShortConv

# Each recurrent seam's arguments that have a row for each token, and the one for its state.
_ARGUMENTS = {
    "convolution": (("x", "real"), "history"),
    "state": (("q", "k", "v", "log_decay", "beta"), "state"),
}


def recurrent_seams(layer: nn.Module) -> Iterator[tuple[Mixer, nn.Module]]:
    """Those that carry a state from token to token: KDA's convolutions, then its delta rule."""
    yield from (("convolution", conv.conv) for conv in find(layer, ShortConv))
    yield from (("state", kda.core) for kda in find(layer, KDA))


def _joined(pieces: list[Tensor], axis: int) -> Tensor:
    return torch.cat(pieces, axis) if pieces[1:] else pieces[0]


def _stacked(states: list[Tensor | None]) -> Tensor | None:
    """With zeros for the sequences that have none yet."""
    if (known := next((state for state in states if state is not None), None)) is None:
        return None
    return _joined([torch.zeros_like(known) if x is None else x for x in states], 0)


class Recurrence:
    """One seam's run over all the rows. It goes pass by pass if `stepwise`; otherwise in as few
    calls as can be, which gives a right seam the same result."""

    def __init__(self, rows: Rows, mixer: Mixer, stepwise: bool) -> None:
        self.rows, self.mixer, self.stepwise = (rows := rows.seen_by(mixer)), mixer, stepwise
        self._pieces, self._states = rows.segments if stepwise else rows.chains, dict[int, Tensor]()
        followed = [rows.previous[piece.start] for piece in self._pieces]
        self._readers = Counter([*followed, *rows.last_columns])  # a state goes with its last one

    def _take(self, row: int) -> Tensor | None:
        self._readers[row] -= 1
        if row == NO_ROW:
            return None
        return self._states[row] if self._readers[row] else self._states.pop(row)

    def _calls(self, block: slice) -> Iterator[list[slice]]:
        """The pieces of a block, in groups of which none needs a state from its own or a later."""
        rows, groups, wave_of = self.rows, defaultdict(list), dict[int, tuple[int, int]]()
        inside = [x for x in self._pieces if x.start < block.stop and x.stop > block.start]
        for piece in sorted(inside, key=lambda piece: rows.depths[piece.start]):
            self._readers[block.stop - 1] += block.stop < piece.stop
            piece = slice(max(piece.start, block.start), min(piece.stop, block.stop))
            before, level = wave_of.get(rows.previous[piece.start], (0, -1))
            own = rows.pass_of[piece.start] if self.stepwise else 0
            groups[wave := max((own, 0), (before, level + 1))].append(piece)
            wave_of |= dict.fromkeys(range(piece.start, piece.stop), wave)
        return (sorted(groups[wave], key=lambda piece: piece.start) for wave in sorted(groups))

    def _call(self, call: Call, pieces: list[slice], first: int, state: Tensor | None) -> Any:
        per_token, carried = _ARGUMENTS[self.mixer]
        spans, given = [slice(x.start - first, x.stop - first) for x in pieces], call.arguments
        tokens = {name: _joined([given[name][:, x] for x in spans], 1) for name in per_token}
        bounds = torch.tensor([0, *accumulate(x.stop - x.start for x in spans)])
        return call(**tokens, **{carried: state}, cu_seqlens=bounds if pieces[1:] else None)

    def run(self, call: Call, block: slice) -> Tensor:
        """The outputs of a call that holds a block of the columns. Blocks come in order."""
        outputs = {}
        for pieces in self._calls(block):
            before = [self._take(self.rows.previous[piece.start]) for piece in pieces]
            out, after = self._call(call, pieces, block.start, _stacked(before))
            each = out.split([x.stop - x.start for x in pieces], 1), after.chunk(len(pieces))
            for piece, state, own, last in zip(pieces, before, *each, strict=True):
                outputs[piece.start], self._states[piece.stop - 1] = own, last
                for row in filter(self._readers.get, range(piece.start, piece.stop - 1)):
                    fork = [slice(piece.start, row + 1)]  # another piece goes on from its middle
                    self._states[row] = self._call(call, fork, block.start, state)[1]
                if not self._readers.get(piece.stop - 1):
                    del self._states[piece.stop - 1]
        return _joined([outputs[start] for start in sorted(outputs)], 1)

    def last_states(self) -> Tensor | None:
        """Each request's, after its last token."""
        return _stacked([self._states.get(row) for row in self.rows.last_columns])


def _along_paths(given: Any, mixer: Mixer, stepwise: bool, call: Call) -> Any:
    recurrence = Recurrence(given.layout, mixer, stepwise)
    return recurrence.run(call, slice(0, len(given.layout.previous))), recurrence.last_states()


def follow_rows(layer: nn.Module, stepwise: bool) -> None:
    """Edit a copy of a layer that will be given `Rows` as its layout."""
    for kda in find(layer, KDA):
        given = watch_arguments(kda)
        for mixer, seam in recurrent_seams(kda):
            intercept(seam, partial(_along_paths, given, mixer, stepwise))
