"""Runs a layer over all of a dump's tokens, a block at a time, anchored as any other run is."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor

from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.replay import Replay, replay, state_before
from kimi_ref.parity.arithmetic.twins import Arithmetic
from kimi_ref.parity.run.edits import Call, find, intercept, replace_forward, watch_arguments
from kimi_ref.parity.run.following import Recurrence, recurrent_seams
from kimi_ref.parity.run.rows import Mixer
from kimi_ref.parity.run.taps import Tap
from kimi_ref.parity.run.units import State
from kimi_ref.progress import progress
from kimi_ref.text.mla import MLA

# A block has about so many values in its widest tensor, but enough tokens to be worth reading the
# layer's weights for.
BLOCK_VALUES, LEAST_TOKENS = 2**22, 2048

Seam = Literal["indexer", "core"]


class _Done(Exception):
    """Ends a block's run where nothing more is wanted of it."""


def blocks_of(whole: AlignedDump) -> list[slice]:
    assert whole.case.rows
    text, previous = whole.model.config.text, whole.case.rows.previous
    widest = max(text.width, text.mla.heads * (text.mla.nope_dim + text.mla.v_dim))
    fitting = BLOCK_VALUES // (len(whole.case.rows.real) * widest)
    size, found = max(LEAST_TOKENS, 2 ** (fitting or 1).bit_length() // 2), [slice(0, 0)]
    while (start := found[-1].stop) < len(previous):
        stop = min(len(previous), start + size)
        while (latest := max(previous[start:stop])) >= stop:
            stop = latest + 1  # a prefix may come from later rows of the same pass
        found.append(slice(start, stop))
    return found[1:]


def _attention_is_given_its_input(whole: AlignedDump, unit: int) -> bool:
    layer = whole.graph.units[unit].paths[0]
    names = ("self_attn.input", "input_layernorm", "input_layernorm.input")
    return any(f"{layer}.{name}" in whole.graph.taps for name in names)


def feeds_attention(whole: AlignedDump, unit: int) -> bool:
    """Whether the dump gives a layer's input at every token, without running earlier layers."""
    return _attention_is_given_its_input(whole, unit) or whole.graph.start(unit) is not None


class Stretch:
    """Consecutive tokens. KDA carries on from the block before, and MLA does not attend."""

    def __init__(self, stream: "Stream", rows: slice, read: Callable[[Tap], Tensor]) -> None:
        self.stream, self.rows = stream, rows
        self.columns = torch.arange(rows.start, rows.stop, device=stream.whole.model.device)
        self.dump = stream.whole.subset(self.columns, read=read, graph=stream.graph)
        self.outputs: list[Tensor] = []  # of the recurrent seams
        # What the seam at which the run stopped was given.
        self.queries = self.keys = self.values = torch.empty(0)

    def _recur(self, number: int, mixer: Mixer, given: Any, call: Call) -> Any:
        stream, rows = self.stream, self.stream.whole.case.rows
        assert rows
        if number == len(stream.recurrences):
            rows = replace(rows, misled=given.layout.misled) if given.layout.misled else rows
            stream.recurrences.append(Recurrence(rows, mixer, stream.arithmetic.stepwise))
        self.outputs.append(stream.recurrences[number].run(call, self.rows))
        if mixer == "state" and stream.stop_at:
            raise _Done
        return self.outputs[-1], None

    def _choose(self, q: Tensor, keys: Tensor, *_: Any) -> Tensor:
        if self.stream.stop_at == "indexer":
            self.keys = keys
            raise _Done
        return torch.zeros_like(q[..., 0, :1], dtype=torch.long)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
        if self.stream.stop_at:
            self.queries, self.keys, self.values = q, k, v
            raise _Done
        return v.new_full((*q.shape[:3], v.shape[3]), torch.nan)

    def follow(self, layer: Any, unit: int, arithmetic: Arithmetic) -> None:
        given = watch_arguments(layer.self_attn)
        for number, (mixer, seam) in enumerate(recurrent_seams(layer)):
            intercept(seam, partial(self._recur, number, mixer, given))
        for mla in find(layer, MLA):
            replace_forward(mla.core, self._attend)
            if mla.indexer:
                replace_forward(mla.indexer.choose, self._choose)


class Stream:
    """One run of a unit over all the blocks. It may `stop_at` attention's "indexer" or "core"."""

    def __init__(
        self, whole: AlignedDump, unit: int, arithmetic: Arithmetic, stop_at: Seam | None
    ) -> None:
        self.whole, self.unit, self.arithmetic, self.stop_at = whole, unit, arithmetic, stop_at
        self.graph = whole.graph.anchoring(lambda x: x.rows != "sequences" and not x.of_indexer)
        self.recurrences: list[Recurrence] = []

    def state_of(self, subset: AlignedDump) -> State:
        model = subset.model
        needless = self.stop_at and _attention_is_given_its_input(self.whole, self.unit)
        if not needless and (state := state_before(subset, self.unit)) is not None:
            return state
        shape = (*subset.frames["tokens"].leading, model.config.text.width)
        x = model.like.new_full(shape, 0.0 if needless else torch.nan)
        # Without the finished blocks, a mix of residuals must come out unknown, and not as x.
        return State(x, (x,) if model.config.text.block_size and not needless else ())

    def each_block(
        self, visit: Callable[[Stretch, Replay], None], until: Tap | None = None
    ) -> None:
        whole, kept = self.whole, cache(self.whole.read)

        def read(tap: Tap) -> Tensor:  # a view of a mapped file is not worth keeping
            mapped = whole.source.entries[tap.name].mapped and whole.model.like.is_cpu
            return whole.read(tap) if mapped else kept(tap)

        for rows in progress(blocks_of(whole), "all tokens"):
            block, run = Stretch(self, rows, read), Replay(State())
            dump, units = replace(block.dump, follow=block.follow), range(self.unit, self.unit + 1)
            with suppress(_Done):
                run = replay(dump, self.arithmetic, units, self.state_of(dump), until=until)
            visit(block, run)
