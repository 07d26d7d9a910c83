"""The sampled tokens as a dump in which attention still sees all the others."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.parity.judge.components import Contributions
from kimi_ref.parity.judge.replay import GOLDEN, Arithmetic
from kimi_ref.parity.judge.stage import Components
from kimi_ref.parity.sampling.attending import PAGE, Attended, RunningAttention
from kimi_ref.parity.sampling.excerpt import Excerpt
from kimi_ref.parity.sampling.pages import Page
from kimi_ref.parity.sampling.scouting import SCOUT
from kimi_ref.parity.sampling.streaming import AllTokens, Block, Stream
from kimi_ref.parity.surgery.calls import after_call, around_call, before_call
from kimi_ref.parity.surgery.edits import Call, find
from kimi_ref.parity.taps.following import recurrent_seams
from kimi_ref.text.indexer import selection_mask
from kimi_ref.text.mla import MLA


class _Context:
    """What the other tokens give one run of one layer on the sample."""

    def __init__(self, sample: "Sample", unit: int, arithmetic: Arithmetic) -> None:
        self.sample, self.known = sample, sample.tokens.feeds_attention(unit)
        self.stream = partial(Stream, sample.tokens, unit, arithmetic)
        self.mask = sample.visible  # [B, sampled, all tokens]
        self.attention: RunningAttention | None = None
        self.gate: Tensor | None = None

    @cached_property
    def _recurrences(self) -> list[tuple[Tensor, Tensor]]:
        """Of each recurrent seam: its outputs at the sampled tokens, and its last states."""
        stream, columns, pieces = self.stream("core"), self.sample.columns, []

        def keep(block: Block, _: Any) -> None:
            inside = columns[(columns >= block.rows.start) & (columns < block.rows.stop)]
            pieces.append([out[:, inside - block.rows.start] for out in block.outputs])

        stream.each_block(keep)
        outputs = (torch.cat(outs, dim=1) for outs in zip(*pieces, strict=True))
        states = (self._by_sequence(each.last_states()) for each in stream.recurrences)
        return list(zip(outputs, states, strict=True))

    def _by_sequence(self, states: Tensor) -> Tensor:
        """A packed sequence of no tokens has a row too."""
        real = self.sample.frame_of("sequences").real
        if len(states) == len(real):
            return states
        return states.new_zeros(len(real), *states.shape[1:]).index_put_((real,), states)

    def recur(self, number: int, call: Call) -> tuple[Tensor, Tensor]:
        if self.known:
            return self._recurrences[number]
        out, state = call()
        sequences = len(self.sample.frame_of("sequences").real)
        return out * torch.nan, state[:1].expand(sequences, *state.shape[1:]) * torch.nan

    def index_keys(self, call: Call) -> dict[str, Any]:
        pieces, mask = list[Any](), self.mask
        if self.known:
            self.stream("indexer").each_block(lambda block, _: pieces.append(block.keys))
        else:
            pieces.append(call.keys[:, :1].expand(-1, mask.shape[2], -1) * torch.nan)
        return {"keys": torch.cat(pieces, dim=1), "visible": lambda rows: mask[:, rows]}

    def keep_chosen(self, _: Any, result: tuple[Tensor, Tensor]) -> None:
        self.mask = selection_mask(result[0], self.mask.shape[2])

    def keep_gate(self, given: dict[str, Any], _: Tensor) -> None:
        self.gate = given["gate"].sigmoid()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Any) -> Tensor:
        """`q` are the last of the sampled tokens. The keys of the sample alone are of no use."""
        attention, mask = RunningAttention(q, v.shape[3], scale), self.mask[:, -q.shape[1] :]
        if not self.known:
            return attention.result() * torch.nan

        def add(block: Block, _: Any) -> None:
            assert block.keys is not None and block.values is not None
            attention.add(block.keys, block.values, mask[..., block.rows])

        self.stream("core").each_block(add)
        self.attention = self.attention or attention  # a later call only nudges the scale
        return attention.result()


class Sample(Excerpt):
    def __init__(self, tokens: AllTokens, columns: Tensor) -> None:
        super().__init__(tokens.whole, columns, tokens.whole.read)
        self.tokens = tokens
        self.pages: dict[int, list[Page]] = {}  # suspected of being dropped, by unit
        self._exact: dict[int, _Context] = {}
        layers = [n for n, unit in enumerate(self.units) if unit.kind == "layer"]
        self.incomplete |= not all(map(tokens.feeds_attention, layers))
        self.visible = (tokens.whole.case.forest or tokens.layout).visible(columns)  # type: ignore[arg-type]

    @contextmanager
    def mixing(self, layer: nn.Module, unit: int, arithmetic: Any) -> Iterator[None]:
        context = _Context(self, unit, arithmetic)
        if arithmetic is SCOUT or arithmetic == GOLDEN:
            self._exact = {unit: context}
        with ExitStack() as changes:
            for number, seam in enumerate(recurrent_seams(layer)):
                changes.enter_context(around_call(seam, partial(context.recur, number)))
            for mla in find(layer, MLA):
                mla.core.fn = context.attend  # which the test of the softmax scale calls too
                changes.enter_context(around_call(mla.core, partial(_own_function, mla.core.fn)))
                if mla.config.output_gate:
                    changes.enter_context(after_call(mla.gate, context.keep_gate))
                if mla.indexer:
                    changes.enter_context(before_call(mla.indexer.choose, context.index_keys))
                    changes.enter_context(after_call(mla.indexer, context.keep_chosen))
            yield

    def attended(self, unit: int, count: int) -> Attended | None:
        """Of the latest run in float32 or float64."""
        if not (run := self._exact.get(unit)) or not run.attention:
            return None
        return Attended(run.attention, run.mask, run.gate, count)

    def page_components(self, unit: int, inside: Contributions) -> list[Components]:
        if not (pages := self.pages.get(unit)) or not (run := self.attended(unit, inside.tokens)):
            return []
        columns = self.columns[inside.rows % len(self.columns), None]
        shares = [run.shares(x.start, *x.held)[0] * (columns >= x.dropped_from) for x in pages]
        names = [f"keys {page.start}-{page.start + PAGE - 1}" for page in pages]
        vectors = torch.stack(shares, dim=1) @ inside.mixing.flatten(1).T
        return [inside.as_components("page", names, vectors)]


def _own_function(attend: Any, call: Call) -> Tensor:
    """Mistakes that edit the mask count on having every token, so they are passed over."""
    return attend(call.q, call.k, call.v, call.scale, call.visible)
