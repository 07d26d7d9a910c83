"""Runs a layer over all of a dump's tokens, a block at a time, anchored as any other run is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kimi_ref.parity.judge.aligning import AlignedDump
from kimi_ref.parity.judge.replay import Arithmetic, Replay, replay
from kimi_ref.parity.judge.spans import Spans
from kimi_ref.parity.sampling.excerpt import Excerpt, Reader, reader
from kimi_ref.parity.surgery.calls import around_call
from kimi_ref.parity.surgery.edits import Call, find
from kimi_ref.parity.taps.following import forest_for, recurrent_seams, step_of
from kimi_ref.parity.taps.forest import Forest, Recurrence
from kimi_ref.parity.taps.table import Tap
from kimi_ref.parity.taps.units import State
from kimi_ref.progress import progress
from kimi_ref.text.mla import MLA

# A block has about so many values in its widest tensor, but enough tokens to be worth reading the
# layer's weights for.
BLOCK_VALUES, LEAST_TOKENS = 2**22, 2048

Seam = Literal["indexer", "core"]


class _Done(Exception):
    """Ends a block's run where nothing more is wanted of it."""


def _of_indexer(tap: Tap) -> bool:
    return tap.kind == "choice" and ".indexer." in tap.name


class Block(Excerpt):
    """Consecutive tokens. KDA carries on from the block before, and MLA does not attend."""

    def __init__(self, stream: "Stream", rows: slice, read: Reader) -> None:
        whole = stream.tokens.whole
        super().__init__(
            whole, torch.arange(rows.start, rows.stop, device=whole.model.device), read
        )
        self.stream, self.rows, unit = stream, rows, stream.unit
        held = [t for t in whole.held_in[unit] if t.rows != "sequences" and not _of_indexer(t)]
        self.held_in = whole.held_in | {unit: held}
        choices = [tap for tap in whole.choices_in[unit] if not _of_indexer(tap)]
        self.choices_in = whole.choices_in | {unit: choices}
        self.outputs: list[Tensor] = []  # of the recurrent seams
        self.keys: Tensor | None = None  # of the seam at which the run stopped
        self.values: Tensor | None = None
        self.queries: Tensor | None = None

    def _recur(self, number: int, seam: nn.Module, last: bool, call: Call) -> Any:
        recurrences = self.stream.recurrences
        if number == len(recurrences):
            recurrences.append(Recurrence(forest_for(seam, self.stream.tokens.forest)))
        self.outputs.append(recurrences[number].run(partial(step_of, call), self.rows))
        if last and self.stream.stop_at:
            raise _Done
        return self.outputs[-1], None

    def _choose(self, call: Call) -> Tensor:
        if self.stream.stop_at == "indexer":
            self.keys = call.keys
            raise _Done
        return torch.zeros_like(call.q[..., 0, :1], dtype=torch.long)

    def _attend(self, call: Call) -> Tensor:
        if self.stream.stop_at:
            self.queries, self.keys, self.values = call.q, call.k, call.v
            raise _Done
        return call.v.new_full((*call.q.shape[:3], call.v.shape[3]), torch.nan)

    @contextmanager
    def mixing(self, layer: nn.Module, unit: int, arithmetic: Any) -> Iterator[None]:
        with ExitStack() as changes:
            seams = recurrent_seams(layer)
            for n, seam in enumerate(seams):
                recur = partial(self._recur, n, seam, seam is seams[-1])
                changes.enter_context(around_call(seam, recur))
            for mla in find(layer, MLA):
                changes.enter_context(around_call(mla.core, self._attend))
                if mla.indexer:
                    changes.enter_context(around_call(mla.indexer.choose, self._choose))
            yield


class AllTokens:
    """How a dump's tokens are cut into blocks, and which of them each follows."""

    def __init__(self, whole: AlignedDump) -> None:
        assert whole.case.layout
        self.whole, self.layout = whole, whole.case.layout

    @cached_property
    def forest(self) -> Forest:
        """Without traffic, a forest of the columns, which all rows of the batch follow."""
        if forest := self.whole.case.forest:
            return forest
        previous = torch.arange(self.layout.real.shape[1], device=self.layout.real.device) - 1
        if (starts := self.layout.cu_seqlens) is not None:
            previous[starts[starts < len(previous)]] = -1
        return Forest(previous, self.whole.case.steps)

    @cached_property
    def blocks(self) -> list[slice]:
        text, (batch, length) = self.whole.model.config.text, self.layout.real.shape
        widest = max(text.width, text.mla.heads * (text.mla.nope_dim + text.mla.v_dim))
        size = max(LEAST_TOKENS, 2 ** (BLOCK_VALUES // (batch * widest) or 1).bit_length() // 2)
        found = [slice(0, 0)]
        while (start := found[-1].stop) < length:
            stop = min(length, start + size)
            while (latest := max(self.forest.previous[start:stop])) >= stop:
                stop = latest + 1  # a prefix may come from later rows of the same pass
            found.append(slice(start, stop))
        return found[1:]

    def attention_input(self, unit: int) -> Tap | None:
        """A tap that makes the stream before it irrelevant to attention."""
        layer = self.whole.units[unit].paths[0]
        names = ("self_attn.input", "input_layernorm", "input_layernorm.input")
        return next(filter(None, (self.whole.taps.get(f"{layer}.{name}") for name in names)), None)

    def feeds_attention(self, unit: int) -> bool:
        """Whether the dump gives a layer's input at every token, without running earlier layers."""
        return bool(self.attention_input(unit)) or Spans(self.whole).gives_state(unit)


class Stream:
    """One run of a unit over all the blocks. It may `stop_at` attention's "indexer" or "core"."""

    def __init__(
        self, tokens: AllTokens, unit: int, arithmetic: Arithmetic, stop_at: Seam | None
    ) -> None:
        self.tokens, self.unit, self.arithmetic, self.stop_at = tokens, unit, arithmetic, stop_at
        self.recurrences: list[Recurrence] = []

    def state_of(self, block: Excerpt) -> State:
        spans, model = Spans(block), block.model
        needless = self.stop_at and self.tokens.attention_input(self.unit)
        if not needless and spans.gives_state(self.unit):
            return spans.given_state(self.unit)
        shape = (*block.frame_of("tokens").leading, model.config.text.width)
        x = model.like.new_full(shape, 0.0 if needless else torch.nan)
        # Without the finished blocks, a mix of residuals must come out unknown, and not as x.
        return State(x, (x,) if model.config.text.block_size and not needless else ())

    def each_block(self, visit: Callable[[Block, Replay], None], until: Tap | None = None) -> None:
        read, units = reader(self.tokens.whole), range(self.unit, self.unit + 1)
        for rows in progress(self.tokens.blocks, "all tokens"):
            block, run = Block(self, rows, read), Replay(State())
            with suppress(_Done):
                run = replay(block, self.arithmetic, units, self.state_of(block), until=until)
            visit(block, run)
