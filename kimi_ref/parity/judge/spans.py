"""Cuts a dump into spans: runs of units that can be judged without running what precedes them."""

from functools import cached_property

from torch import Tensor

from kimi_ref.parity.judge.aligning import AlignedDump
from kimi_ref.parity.judge.replay import GOLDEN, replay
from kimi_ref.parity.taps.units import State, reads_embedding, state_taps


class Spans:
    def __init__(self, dump: AlignedDump) -> None:
        self.dump = dump
        self.config, units = self.dump.model.config, self.dump.units
        self.embedding = next(n for n, unit in enumerate(units) if unit.kind == "embedding")
        case = self.dump.case
        # The tower matters to the text only where its features are merged into the prompt.
        self.text_stands_alone = case.prompt is None
        judged = {tap.unit for tap in self.dump.judged}
        starts = [n for n in range(max(judged) + 1) if n == 0 or self._can_start(n)]
        self.ranges = [
            range(start, max(inside) + 1)
            for start, stop in zip(starts, [*starts[1:], len(units)], strict=True)
            if (inside := judged & set(range(start, stop)))
        ]

    def _taps_before(self, index: int) -> list[str] | None:
        # A unit's own input is judged against the unit before, unless that is outside the part.
        own = not self.dump.part.holds(self.dump.units[index - 1].paths[0])
        return state_taps(self.config, index, self.dump.taps.__contains__, own)

    def _can_start(self, index: int) -> bool:
        if index == self.embedding and self.text_stands_alone:
            return True
        if self._taps_before(index) is None:
            return False
        first_block = (
            self.text_stands_alone or self._taps_before(self.embedding) or self._given_embedding
        )
        return bool(first_block) or not reads_embedding(self.config, self.dump.units[index])

    @property
    def _given_embedding(self) -> str | None:
        names = (f"{self.dump.model.text_prefix}model.layers.0.input", "inputs_embeds")
        return next((name for name in names if name in self.dump.taps), None)

    def _read(self, name: str) -> Tensor:
        tap = self.dump.taps[name]
        frame, value = self.dump.frame(tap), self.dump.value(tap).double()
        return (
            value.nan_to_num(0, 0, 0).masked_fill(~frame.held[:, None], 0).view(*frame.leading, -1)
        )

    @cached_property
    def _first_block(self) -> Tensor:
        if name := self._given_embedding:
            return self._read(name)
        unit = range(self.embedding, self.embedding + 1)
        x = replay(self.dump, GOLDEN, unit, self.state_before(self.embedding)).state.x
        assert x is not None
        return x

    def state_before(self, index: int) -> State:
        if index == 0 or (index == self.embedding and self.text_stands_alone):
            return State()
        return self._state_from(self._taps_before(index) or [], index)

    def gives_state(self, index: int) -> bool:
        """Whether the state before a unit of the text follows without running any layer."""
        embedded = self.text_stands_alone or self._taps_before(self.embedding) is not None
        if index <= self.embedding + 1:
            return embedded or (index > self.embedding and bool(self._given_embedding))
        needs_first = reads_embedding(self.config, self.dump.units[index])
        taps = state_taps(self.config, index, self.dump.taps.__contains__, own=True)
        return bool(taps) and (embedded or bool(self._given_embedding) or not needs_first)

    def given_state(self, index: int) -> State:
        """That state."""
        if index <= self.embedding + 1:
            return self.state_before(index) if index == self.embedding else State(self._first_block)
        taps = state_taps(self.config, index, self.dump.taps.__contains__, own=True)
        return self._state_from(taps or [], index)

    def _state_from(self, taps: list[str], index: int) -> State:
        x, *blocks = map(self._read, taps)
        if reads_embedding(self.config, self.dump.units[index]):
            blocks.insert(0, self._first_block)
        return State(x, tuple(blocks))
