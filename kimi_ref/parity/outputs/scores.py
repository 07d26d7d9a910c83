"""What a dump has of each token's outputs, and the same of any run of the golden model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.components import token_groups
from kimi_ref.parity.anchoring.replay import Overrides, Replay, replay, state_before
from kimi_ref.parity.arithmetic.twins import GOLDEN, Arithmetic
from kimi_ref.parity.dtypes import narrowest
from kimi_ref.parity.dumps import MalformedTensor
from kimi_ref.parity.dumps.metadata import IN_16_BIT_STEPS
from kimi_ref.parity.judge.distribution import Grouping
from kimi_ref.parity.judge.stage import HUGE
from kimi_ref.parity.run.case import next_ids
from kimi_ref.parity.run.taps import Tap
from kimi_ref.parity.run.units import State

RIVALS = 24  # tokens past the port's k whose values are kept, since a twin may rank them higher
LOGITS_AT_ONCE = 2**25


class Outputs:
    """The logits of a dump's N held tokens. A run's `values` are [N, W]."""

    unit = ""  # of the errors, which here are relative

    def __init__(self, dump: AlignedDump, tap: Tap) -> None:
        """`tap` stands for the outputs in a report."""
        graph, self.tap = dump.graph, tap
        # Routing weights would hide their own faults, and the subject must stay our own value.
        self.dump = replace(dump, graph=graph.anchoring(self._anchors))
        self.head = len(graph.units) - 1
        self.anchored = any(x.carries_stream for x in self.dump.graph.held_in[self.head])
        starts = [n for n in range(len(graph.units)) if graph.start(n) is not None]
        if not graph.holder(graph.embedded):  # the embedding may be what is wrong
            starts = [n for n in starts if n != graph.embedding + 1]
        self.first = self.head if self.anchored else starts[-1]
        frame = dump.frames["logits"]
        self.rows = (frame.held & self._covered()).nonzero()[:, 0]
        if not len(self.rows):
            raise MalformedTensor(tap.name, "covers no token")
        assert frame.token is not None
        self.tokens = frame.token[self.rows]  # among the B * T

    def _anchors(self, tap: Tap) -> bool:
        is_subject = self.tap.kind == "output" and tap.module == self.tap.module
        return tap.kind != "weights" and not (is_subject and tap.kind == "output")

    def _covered(self) -> Tensor | bool:
        return True

    @cached_property
    def theirs(self) -> Tensor:
        return self.dump.value(self.tap)[self.rows]

    @property
    def floor(self) -> float:
        return torch.finfo(narrowest(self.theirs) or torch.float32).eps / 4

    @cached_property
    def _after_tower(self) -> State:
        tower = range(self.first, self.dump.graph.embedding)
        return replay(
            self.dump, GOLDEN, tower, state_before(self.dump, self.first) or State()
        ).state

    def run(
        self, arithmetic: Arithmetic, overrides: Overrides | None = None, skip_tower: bool = False
    ) -> Replay:
        """Up to the head."""
        if self.anchored:  # whatever the head starts from is about to be replaced
            shape = (*self.dump.frames["tokens"].leading, self.dump.model.config.text.width)
            return Replay(State(self.dump.model.like.new_ones(shape)))
        first, start = self.first, state_before(self.dump, self.first) or State()
        if skip_tower and first < self.dump.graph.embedding:
            first, start = self.dump.graph.embedding, self._after_tower
        return replay(self.dump, arithmetic, range(first, self.head), start, overrides)

    def _logits(self, run: Replay, arithmetic: Arithmetic) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of the N tokens at a time, since all their logits may not fit in memory."""
        lanes, length = self.dump.frames["tokens"].leading
        step = max(1, LOGITS_AT_ONCE // (lanes * self.dump.model.config.text.vocab_size))
        for columns in (self.tokens % length).unique().split(step):
            some = torch.isin(self.tokens % length, columns).nonzero()[:, 0]
            part = self.dump.subset(columns, read=self.dump.value)
            state = run.state.map(lambda x, columns=columns: x[:, columns])  # type: ignore[misc]
            logits = replay(part, arithmetic, range(self.head, self.head + 1), state).state.x
            assert logits is not None
            at = self.tokens[some]
            yield some, logits[at // length, torch.searchsorted(columns, at % length)]

    def _keep(self, some: Tensor, logits: Tensor) -> Tensor:
        return logits

    def values(self, run: Replay, arithmetic: Arithmetic) -> Tensor:
        pieces = [(some, self._keep(some, x)) for some, x in self._logits(run, arithmetic)]
        order, values = (torch.cat(piece) for piece in zip(*pieces, strict=True))
        return values[order.argsort()]

    @cached_property
    def golden_run(self) -> Replay:
        return self.run(GOLDEN)

    @cached_property
    def golden(self) -> Tensor:
        values = self.values(self.golden_run, GOLDEN)
        if not values.isfinite().all():
            if self.dump.incomplete:
                raise InputError(f"{self.tap.name}: depends on inputs that the dump lacks")
            raise InputError("logits: the golden model's value is not finite; check its weights")
        return values

    @property
    def scale(self) -> float:
        """The error of outputs that have nothing to do with the right ones."""
        return 1.0

    def residual(self, values: Tensor, twin: Tensor | None = None) -> Tensor:
        """[N, w] how far the dump lies from a run's `values`. A row's norm is its token's error.

        With a `twin`'s values, how far a dump of that twin would lie from them.
        """
        difference = (self.theirs if twin is None else twin) - values.double()
        return (difference / values.double().norm(dim=1, keepdim=True)).nan_to_num(HUGE, HUGE, HUGE)

    def groupings(self) -> list[Grouping]:
        rows, prompt, tokens = self.dump.case.rows, self.dump.case.prompt, self.tokens
        assert rows
        found = [Grouping(*x) for x in token_groups(rows, tokens) if x[0] != "step"]
        takers = [rows.requests[x.start] for x in rows.continued if rows.takes_a_prefix(x.start)]
        marked = {"requests on a cached prefix": torch.isin(rows.owners, tokens.new_tensor(takers))}
        if prompt:
            is_media = (prompt.source >= self.dump.case.inputs["input_ids"].numel()) & rows.real
            after = torch.zeros_like(is_media).flatten()
            for path in rows.paths:
                after[path] = is_media.flatten()[path].cumsum(0) > 0
            marked["tokens after media"] = after
        for name, member in marked.items():
            found.append(Grouping("context", name.format, member.flatten()[tokens].long() - 1))
        return [x._replace(member=x.member.cpu()) for x in found]

    def shown_precision(self) -> torch.dtype | None:
        return None


class Logprobs(Outputs):
    """A run's `values` are the log-probabilities of each token's candidates: the token that follows
    it, the port's top k, and then the golden model's likeliest others."""

    unit = " nats"

    def _covered(self) -> Tensor:
        dump, vocabulary = self.dump, self.dump.model.config.text.vocab_size
        held = {n: dump.value(x) for n, x in dump.graph.taps.items() if x.kind == "scores"}
        frame = dump.frames["logits"]
        for name, other in (("top_ids", "top_logprobs"), ("top_logprobs", "top_ids")):
            if name in held and held[name].shape != held.get(other, frame.held).shape:
                raise MalformedTensor(name, f"needs {other} beside it, in the same shape")
        top = held.get("top_ids", frame.origin.new_zeros(len(frame.held), 0))
        if ((top < -1) | (top >= vocabulary))[frame.held].any():
            raise MalformedTensor("top_ids", f"expected ids below {vocabulary:,}, or -1 for none")
        ranked = top.sort(1).values
        if ((ranked.diff() == 0) & (ranked[:, 1:] >= 0))[frame.held].any():
            raise MalformedTensor("top_ids", "lists one id twice for a token; fill up with -1")
        follows = torch.full_like(frame.origin, -1)
        if (own := held.get("logprobs")) is not None:
            follows = next_ids(dump.whole.case).flatten()[frame.origin]
            if top.shape[1]:
                follows = follows.masked_fill((top < 0).all(1) & own[:, 0].isnan(), -1)
        nothing = top.new_zeros(len(top), 1).double()
        listed = held.get("top_logprobs", nothing[:, :0]).double()
        self._ids = torch.cat([follows[:, None], top], 1)
        self._all = torch.cat([nothing if own is None else own.double(), listed], 1)
        return (self._ids >= 0).any(1)

    @cached_property
    def theirs(self) -> Tensor:
        return self._all[self.rows].masked_fill(~self._given, 0)

    @cached_property
    def _given(self) -> Tensor:
        return self._ids[self.rows] >= 0

    @cached_property
    def _stored(self) -> torch.dtype:
        return narrowest(self.theirs[self._given]) or torch.float32

    @cached_property
    def floor(self) -> float:
        stepped = 16 / 2**16 / 2 if IN_16_BIT_STEPS in self.dump.source.notes.declared else 0
        # The normaliser is a sum over the vocabulary, which a server takes in float32.
        rounding = torch.finfo(
            torch.float64 if self._stored == torch.float64 else torch.float32
        ).eps
        return stepped + 2 * rounding * (1 + float(self.golden[:, 0].abs().max()))

    @cached_property
    def golden(self) -> Tensor:
        width = min(self._ids.shape[1] + RIVALS, self.dump.model.config.text.vocab_size)
        ids = self._ids[self.rows].clamp(min=0)
        self._candidates = torch.cat([ids, ids.new_zeros(len(ids), width)], 1)
        self._sizes = torch.zeros(len(ids), 2).to(self.theirs)  # the top logit, and all logits'
        self._choosing = True
        try:
            return super().golden
        finally:
            self._choosing = False
            listed = self._ids[self.rows][:, None, 1:]
            self._unlisted = (self._candidates[:, -width:, None] != listed).all(2)

    def _keep(self, some: Tensor, logits: Tensor) -> Tensor:
        if self._choosing:
            top = logits.topk(self._candidates.shape[1] - self._ids.shape[1])
            self._candidates[some, self._ids.shape[1] :] = top.indices
            self._sizes[some] = torch.stack([top.values[:, 0].abs(), logits.std(1)], 1)
        return logits.double().log_softmax(1).gather(1, self._candidates[some])

    @property
    def scale(self) -> float:
        return float(self._sizes[:, 1].median())

    def residual(self, values: Tensor, twin: Tensor | None = None) -> Tensor:
        """Its last column says by how much a token that is not listed should have been."""
        given, first = self._given, self._given.shape[1]
        usable = torch.cat([given, self._unlisted], 1)
        usable[:, 0] = False
        listed, places = usable.clone(), torch.arange(first).to(self.rows).expand_as(given)
        listed[:, first:] = False
        theirs = self.theirs
        if twin is not None:  # it lists its own top k, and so too has the luck of a winner
            ranked = twin.masked_fill(~usable, -torch.inf).argsort(1, descending=True)
            ranks = (given[:, 1:].cumsum(1) - 1).clamp(min=0)
            places = torch.cat([places[:, :1], ranked.gather(1, ranks)], 1)
            theirs = twin.gather(1, places).to(self._stored).double()
            listed = torch.zeros_like(usable).scatter(1, places * given, True) & usable
        errors = (theirs - values.gather(1, places)).masked_fill(~given, 0)
        last = theirs.masked_fill(~usable[:, :first], torch.inf).amin(1)
        rival = values.masked_fill(listed | ~usable, -torch.inf).amax(1)
        passed_over = (last - rival).clamp(max=0).nan_to_num(0)[:, None]
        errors = torch.cat([errors, passed_over], 1) / given.sum(1, keepdim=True).sqrt()
        return errors.nan_to_num(HUGE, HUGE, HUGE)

    def shown_precision(self) -> torch.dtype | None:
        """Log-probabilities are float32 whatever the logits were. But two of a token's differ by
        what their logits do, which in 16 bits is a whole number of that type's steps."""
        if self._stored.itemsize == 2:
            return self._stored
        _, values = self.golden, self.theirs[:, 1:].sort(1, descending=True).values
        gaps = (values[:, :1] - values[:, 1:2])[self._given[:, 1:].all(1)].flatten()
        sizes = self._sizes[self._given[:, 1:].all(1), 0]
        for dtype in (torch.bfloat16, torch.float16) if len(gaps) >= 16 else ():
            steps = gaps / (sizes.log2().floor().exp2() * torch.finfo(dtype).eps / 2)
            if ((steps - steps.round()).abs() < 0.02).double().mean() > 0.6:
                return dtype
        return None
