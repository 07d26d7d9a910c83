"""Some of a dump's tokens, as a dump of their own."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from kimi_ref.parity.judge.aligning import AlignedDump, Frame
from kimi_ref.parity.taps.inputs import Case
from kimi_ref.parity.taps.table import Rows, Tap
from kimi_ref.parity.taps.units import UnitRunner
from kimi_ref.text.layout import Layout
from kimi_ref.text.prompt import Prompt

Reader = Callable[[Tap], Tensor]


def reader(whole: AlignedDump) -> Reader:
    """Gives a whole tap for each of many excerpts. Only a tap that is not mapped is kept."""
    kept = cache(whole.read)

    def read(tap: Tap) -> Tensor:
        mapped = whole.source.entries[tap.name].mapped and whole.model.like.is_cpu
        return whole.read(tap, copy=False) if mapped else kept(tap)

    return read


def _case_at(case: Case, columns: Tensor, sources: Tensor) -> Case:
    """`sources` [B, n] are the tokens' rows in the table of embeddings and media features."""
    assert case.layout
    layout = Layout(case.layout.positions[:, columns], case.layout.sequences[:, columns])
    inputs, prompt = dict(case.inputs), None
    if "inputs_embeds" in inputs:
        inputs["inputs_embeds"] = inputs["inputs_embeds"][:, columns.cpu()]
    else:
        ids = inputs["input_ids"].flatten().to(sources)
        inputs["input_ids"] = ids[sources.clamp(max=len(ids) - 1)]
        if case.prompt:
            own = torch.arange(sources.numel()).to(sources).view_as(sources)
            source = own.where(sources < len(ids), sources - len(ids) + sources.numel())
            prompt = Prompt(source, layout.real, case.prompt.ends)
    return replace(
        case,
        inputs=inputs,
        layout=layout,
        prompt=prompt,
        steps=[],
        forest=None,
        logit_positions=None,
    )


class Excerpt(AlignedDump):
    """The same `columns` of each row of the batch. A subclass says what attention sees there."""

    def __init__(self, whole: AlignedDump, columns: Tensor, read: Reader) -> None:
        vars(self).update(vars(whole))
        case = whole.case
        assert case.layout
        self._whole, self.columns, self._read_whole = whole, columns, read
        batch, length = case.layout.real.shape
        self._tokens = torch.arange(batch).to(columns)[:, None] * length + columns
        self._sources = case.prompt.source[:, columns] if case.prompt else self._tokens
        self.case, self.head_positions = _case_at(case, columns, self._sources), None
        self.runner, self._frames, self._recent = UnitRunner(self.case), {}, {}

    @property
    def whole(self) -> AlignedDump:
        return self._whole

    def _places(self, rows: Rows) -> Tensor | None:
        """[R] each row's place among the whole dump's, or -1. None if all rows are kept."""
        whole, tokens = self.whole.frame_of(rows), self._tokens.flatten()
        if rows == "ids":
            return self._sources.flatten().where(self._sources.flatten() < len(whole.real), -1)
        if rows == "logits" and self.whole.head_positions is not None:
            assert whole.token is not None
            places = torch.full((len(self.whole.frame_of("tokens").real),), -1).to(tokens)
            places[whole.token[whole.held]] = whole.held.nonzero().flatten()
            return places[tokens]
        return tokens if rows in ("tokens", "logits") else None

    def _frame(self, rows: Rows) -> Frame:
        whole, places = self.whole.frame_of(rows), self._places(rows)
        if places is None:  # a final state depends on no sampled token in particular
            return whole._replace(token=None)
        assert self.case.layout
        real, held = self.case.layout.real.flatten(), whole.held[places] & (places >= 0)
        token = None if rows == "ids" else torch.arange(len(real), device=real.device)
        return Frame(tuple(self._tokens.shape), held if rows == "ids" else real, held, token)

    def origin(self, tap: Tap) -> Tensor:
        places = self._places(tap.rows)
        return self.whole.origin(tap)[slice(None) if places is None else places].where(
            self.frame(tap).held, 0
        )

    def read(self, tap: Tap, copy: bool = True) -> Tensor:
        value, places = self._read_whole(tap), self._places(tap.rows)
        if places is None:
            return value.clone()
        return value[places].masked_fill_((places < 0)[:, None], 0)
