"""The sampled tokens as a dump in which attention still sees all the others."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.components import Contributions
from kimi_ref.parity.arithmetic.twins import GOLDEN, Arithmetic
from kimi_ref.parity.judge.stage import Components
from kimi_ref.parity.run.edits import (
    Call,
    change_arguments,
    change_output,
    find,
    intercept,
    replace_forward,
)
from kimi_ref.parity.run.following import recurrent_seams
from kimi_ref.parity.sampling.attending import PAGE, Attended, RunningAttention
from kimi_ref.parity.sampling.pages import Page
from kimi_ref.parity.sampling.scouting import SCOUT
from kimi_ref.parity.sampling.streaming import Stream, Stretch, feeds_attention
from kimi_ref.text.indexer import selection_mask
from kimi_ref.text.mla import MLA


class _Context:
    """What the other tokens give one run of one layer on the sample."""

    def __init__(self, sample: "Sample", unit: int, arithmetic: Arithmetic) -> None:
        self.columns, self.sequences = sample.columns, len(sample.whole.frames["sequences"].real)
        self.known = feeds_attention(sample.whole, unit)
        self.stream = partial(Stream, sample.whole, unit, arithmetic)
        self.mask = sample.visible  # [B, sampled, all tokens]
        self.attention: RunningAttention | None = None
        self.gate: Tensor | None = None

    @cached_property
    def _recurrences(self) -> list[tuple[Tensor, Any]]:
        """Of each recurrent seam: its outputs at the sampled tokens, and its last states."""
        stream, columns, pieces = self.stream("core"), self.columns, []

        def keep(block: Stretch, _: Any) -> None:
            inside = columns[(columns >= block.rows.start) & (columns < block.rows.stop)]
            pieces.append([out[:, inside - block.rows.start] for out in block.outputs])

        stream.each_block(keep)
        outputs = (torch.cat(outs, dim=1) for outs in zip(*pieces, strict=True))
        states = (each.last_states() for each in stream.recurrences)
        return list(zip(outputs, states, strict=True))

    def recur(self, number: int, call: Call) -> tuple[Tensor, Tensor]:
        if self.known:
            return self._recurrences[number]
        out, state = call()
        return out * torch.nan, state[:1].expand(self.sequences, *state.shape[1:]) * torch.nan

    def choose(self, call: Call) -> Tensor:
        pieces, mask = list[Any](), self.mask
        if self.known:
            self.stream("indexer").each_block(lambda block, _: pieces.append(block.keys))
        else:
            pieces.append(call.keys[:, :1].expand(-1, mask.shape[2], -1) * torch.nan)
        return call(keys=torch.cat(pieces, dim=1), visible=lambda rows: mask[:, rows])

    def keep_chosen(self, chosen: Tensor) -> Tensor:
        self.mask = selection_mask(chosen, self.mask.shape[2])
        return chosen

    def keep_gate(self, gate: Tensor) -> Tensor:
        self.gate = gate.sigmoid()
        return gate

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Any) -> Tensor:
        """`q` are the last of the sampled tokens. The keys of the sample alone are of no use."""
        attention, mask = RunningAttention(q, v.shape[3], scale), self.mask[:, -q.shape[1] :]
        if not self.known:
            return attention.result() * torch.nan

        def add(block: Stretch, _: Any) -> None:
            attention.add(block.keys, block.values, mask[..., block.rows])

        self.stream("core").each_block(add)
        self.attention = self.attention or attention  # a later call only nudges the scale
        return attention.result()


class Sample:
    def __init__(self, whole: AlignedDump, columns: Tensor) -> None:
        assert whole.case.rows
        self.whole, self.columns, self.visible = whole, columns, whole.case.rows.visible(columns)
        self.pages: dict[int, list[Page]] = {}  # suspected of being dropped, by unit
        self._exact: dict[int, _Context] = {}

    def as_dump(self) -> AlignedDump:
        whole = self.whole
        layers = (n for n, unit in enumerate(whole.graph.units) if unit.kind == "layer")
        incomplete = whole.incomplete or not all(feeds_attention(whole, n) for n in layers)
        seeing = {"follow": self._follow, "pages": self._page_components}
        return whole.subset(self.columns, incomplete=incomplete, **seeing)  # type: ignore[arg-type]

    def _follow(self, layer: nn.Module, unit: int, arithmetic: Arithmetic) -> None:
        context = _Context(self, unit, arithmetic)
        if arithmetic is SCOUT or arithmetic == GOLDEN:
            self._exact = {unit: context}
        for number, (_, seam) in enumerate(recurrent_seams(layer)):
            intercept(seam, partial(context.recur, number))
        for mla in find(layer, MLA):
            replace_forward(mla.core, context.attend)
            if mla.config.output_gate:
                change_arguments(mla.gate, gate=context.keep_gate)
            if mla.indexer:
                intercept(mla.indexer.choose, context.choose)
                change_output(mla.indexer, context.keep_chosen)

    def attended(self, unit: int, count: int) -> Attended | None:
        """Of the latest run in float32 or float64."""
        if not (run := self._exact.get(unit)) or not run.attention:
            return None
        return Attended(run.attention, run.mask, run.gate, count)

    def _page_components(self, unit: int, inside: Contributions) -> list[Components]:
        if not (pages := self.pages.get(unit)) or not (run := self.attended(unit, inside.tokens)):
            return []
        columns = self.columns[inside.rows % len(self.columns), None]
        shares = [run.shares(x.start, *x.held)[0] * (columns >= x.dropped_from) for x in pages]
        names = [f"keys {page.start}-{page.start + PAGE - 1}" for page in pages]
        vectors = torch.stack(shares, dim=1) @ inside.mixing.flatten(1).T
        return [inside.as_components("page", names, vectors)]
