"""A dump past the door: its taps as rows that line up with the golden model's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kimi_ref.model import Kimi
from kimi_ref.parity.arithmetic.twins import Arithmetic
from kimi_ref.parity.dumps import Dump
from kimi_ref.parity.run.case import Case
from kimi_ref.parity.run.following import follow_rows
from kimi_ref.parity.run.graph import Graph
from kimi_ref.parity.run.rows import Rows
from kimi_ref.parity.run.taps import RowKind, Tap
from kimi_ref.text.prompt import Prompt

# A budget drawn from one kept token's error would be noise, so the head runs on more.
EXTRA_LOGIT_ROWS = 32
Reader = Callable[[Tap], Tensor]


class Frame(NamedTuple):
    """The rows of one kind of tap."""

    leading: tuple[int, ...]  # the axes that count them in a dump
    real: Tensor  # [R] not padding
    held: Tensor  # [R] real, and given by the dump
    token: Tensor | None  # [R] the last of the B * T tokens on which each depends
    origin: Tensor  # [R] that token's place in the whole dump; or else the row's own


def head_positions(case: Case) -> Tensor | None:
    """[B, P] the tokens that the head runs on, if not all."""
    if (kept := case.logit_positions) is None or case.rows is None:
        return None
    last = len(case.rows.previous) - 1
    extra = torch.linspace(0, last, min(EXTRA_LOGIT_ROWS, last + 1)).round().to(kept)
    return torch.cat([kept, extra.expand(len(kept), -1)], dim=1)


def frames_of(model: Kimi, case: Case) -> dict[RowKind, Frame]:
    def frame(shape: Any, real: Tensor, token: Tensor | None = None, held: Any = None) -> Frame:
        real, token = real.flatten(), None if token is None else token.flatten()
        origin = torch.arange(len(real), device=real.device) if token is None else token
        return Frame(tuple(shape), real, real if held is None else held.flatten(), token, origin)

    counts: dict[RowKind, int] = {"patches": case.patches, "merged": sum(case.counts)}
    frames = {k: frame([n], model.like.new_ones(n, dtype=torch.bool)) for k, n in counts.items()}
    if (rows := case.rows) is None:
        return frames
    token = torch.arange(rows.real.numel(), device=model.device).view_as(rows.real)
    frames["tokens"] = frames["logits"] = frame(token.shape, rows.real, token)
    if (ids := case.inputs.get("input_ids")) is not None:
        real = case.inputs.get("attention_mask", torch.ones_like(ids)).to(rows.real)
        if case.prompt:  # engines embed some other id where media will go
            real = real & ids.ne(model.config.media_token_id or 0).to(real)
        frames["ids"] = frame(ids.shape, real)
    ends = token.new_tensor(rows.last_columns)
    last = token[:, ends.clamp(min=0)]
    has_tokens = torch.isin(rows.owners.flatten()[last], rows.owners[rows.real]) & (ends >= 0)
    frames["sequences"] = frame([last.numel()], has_tokens, last)
    if (kept := case.logit_positions) is not None and (run := head_positions(case)) is not None:
        real = rows.real.gather(1, run)
        held = real & (torch.arange(run.shape[1], device=model.device) < kept.shape[1])
        frames["logits"] = frame(kept.shape, real, token.gather(1, run), held)
    return frames


def _follow(layer: nn.Module, unit: int, arithmetic: Arithmetic) -> None:
    follow_rows(layer, arithmetic.stepwise)


@dataclass(frozen=True)
class AlignedDump:
    model: Kimi
    source: Dump
    graph: Graph
    case: Case
    frames: dict[RowKind, Frame]
    read: Reader  # a tap as [R, width] in the dump's dtype, with zeros in rows that it leaves out
    incomplete: bool = False  # an input is absent, and NaN stands for what it would give
    # For a subset of the rows: the dump of them all, the edit by which a layer sees the others,
    # and what the pages of keys that a port may have dropped add to a layer's attention.
    parent: "AlignedDump | None" = None
    follow: Callable[[nn.Module, int, Arithmetic], None] = _follow
    pages: Callable[[int, Any], list[Any]] = lambda unit, inside: []
    _recent: dict[Tap, Tensor] = field(default_factory=dict)

    @property
    def whole(self) -> "AlignedDump":
        return self.parent or self

    def frame(self, tap: Tap) -> Frame:
        return self.frames[tap.rows]

    def value(self, tap: Tap) -> Tensor:
        """`read`, which keeps the taps of the latest unit."""
        if tap not in self._recent:
            if any(other.unit != tap.unit for other in self._recent):
                self._recent.clear()
            self._recent[tap] = self.read(tap)
        return self._recent[tap]

    def is_unordered(self, tap: Tap) -> bool:
        """Routing weights come in any order, unless the dump also says whose they are."""
        return tap.kind == "weights" and tap.name.replace("_weight", "_idx") not in self.graph.taps

    def lined_up(self, tap: Tap, ours: Tensor) -> Tensor:
        """`value`, with unordered routing weights put in the order of ours."""
        value = self.value(tap)
        if self.is_unordered(tap):
            return value.sort(-1).values.gather(-1, ours.argsort(-1).argsort(-1))
        return value

    def subset(
        self, columns: Tensor, rows: Rows | None = None, read: Reader | None = None, **changes: Any
    ) -> "AlignedDump":
        """The same `columns` of each lane, as a dump of their own, which `rows` lay out."""
        assert self.case.rows
        tokens = self.frames["tokens"]
        places = torch.arange(len(tokens.real)).to(columns).view(tokens.leading)[:, columns]
        sources = self.case.prompt.source[:, columns] if self.case.prompt else places
        case = _case_at(self.case, columns, sources, rows or self.case.rows.at(columns))
        logits, of_token = self.frames["logits"], torch.full_like(tokens.origin, -1)
        assert logits.token is not None
        of_token[logits.token[logits.held]] = logits.held.nonzero().flatten()
        # Each row's place among this dump's rows of its kind, or -1.
        kept: dict[RowKind, Tensor] = {"tokens": places.flatten()}
        kept["logits"] = of_token[kept["tokens"]]
        if "ids" in self.frames:
            kept["ids"] = sources.where(sources < len(self.frames["ids"].real), -1).flatten()
        # A final state depends on no token of the subset in particular.
        frames = {kind: frame._replace(token=None) for kind, frame in self.frames.items()}
        for kind, at in kept.items():
            held = self.frames[kind].held[at] & (at >= 0)
            real, token = tokens.real[kept["tokens"]], torch.arange(len(at), device=at.device)
            origin = self.frames[kind].origin[at].where(held, 0)
            frames[kind] = Frame(tuple(places.shape), real, held, token, origin)
            if kind == "ids":
                frames[kind] = frames[kind]._replace(real=held, token=None)

        def read_rows(tap: Tap) -> Tensor:
            value, at = (read or self.read)(tap), kept.get(tap.rows)
            return value.clone() if at is None else value[at].masked_fill_((at < 0)[:, None], 0)

        fresh: Any = {"case": case, "frames": frames, "read": read_rows, "follow": _follow}
        return replace(self, parent=self.whole, _recent={}, **fresh | changes)


def _case_at(case: Case, columns: Tensor, sources: Tensor, rows: Rows) -> Case:
    """`sources` [B, n] are the tokens' rows in the table of embeddings and media features."""
    inputs, prompt = dict(case.inputs), None
    if "inputs_embeds" in inputs:
        inputs["inputs_embeds"] = inputs["inputs_embeds"][:, columns.cpu()]
    else:
        ids = inputs["input_ids"].flatten().to(sources)
        inputs["input_ids"] = ids[sources.clamp(max=len(ids) - 1)]
        if case.prompt:
            own = torch.arange(sources.numel()).to(sources).view_as(sources)
            source = own.where(sources < len(ids), sources - len(ids) + sources.numel())
            prompt = Prompt(source, rows.real, case.prompt.ends)
    return replace(case, inputs=inputs, rows=rows, prompt=prompt, logit_positions=None)
