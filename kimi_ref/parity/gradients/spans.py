"""The golden backward pass and its twins, over one span after another from the last."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import pairwise

from kimi_ref.parity.anchoring.runs import REMEMBERED
from kimi_ref.parity.arithmetic.rough import RoughArithmetic
from kimi_ref.parity.arithmetic.twins import GOLDEN, Arithmetic
from kimi_ref.parity.gradients.backward import Gradients, run_backward, starting_tap
from kimi_ref.parity.gradients.loss import Objective
from kimi_ref.parity.gradients.step import Step
from kimi_ref.parity.run.units import State


def _handed_on(found: Gradients) -> Gradients:
    """Only what the span before needs."""
    return replace(found, sketches={}, factors={}, run=replace(found.run, choices={}))


class Span:
    """The units from one that the dump gives the start of, up to the next such."""

    def __init__(
        self,
        step: Step,
        honest: Arithmetic,
        objective: Objective | None,
        units: range,
        later: "Span | None",
    ) -> None:
        self.step, self.honest, self.units, self.later = step, honest, units, later
        follows = later.objective if later else step.dump.graph.units[units[-1]].kind == "head"
        self.objective: Objective | None = objective if follows else None
        after = later.golden if later else None
        self.golden: Gradients = run_backward(step, GOLDEN, units, after, self.objective, {})
        self.choices = self.golden.run.same_choices
        self.plain_twin: Gradients = self._run(honest, later.plain_twin if later else None)
        self._rough_twins: dict[int, Gradients] = {}

    def _run(self, arithmetic: Arithmetic, later: Gradients | None) -> Gradients:
        return run_backward(self.step, arithmetic, self.units, later, self.objective, self.choices)

    def settle(self) -> None:
        """Drop what only its own verdicts needed."""
        self.golden, self.plain_twin = _handed_on(self.golden), _handed_on(self.plain_twin)
        self._rough_twins = {seed: _handed_on(x) for seed, x in self._rough_twins.items()}
        oldest: Span | None = self
        for _ in range(REMEMBERED):
            oldest = oldest and oldest.later
        if oldest:
            oldest._rough_twins = {}

    @property
    def is_anchored(self) -> bool:
        """Whether the dump gives the gradient of its output."""
        return not self.later or bool(starting_tap(self.step, self.later.units))

    @property
    def carries_blocks(self) -> bool:
        """Whether its gradients hold those of a block, to which all the later layers add."""
        graph = self.step.dump.graph
        size, units = graph.config.text.block_size, (graph.units[n] for n in self.units)
        return bool(size) and any(
            x.kind != "head" and x.number % (size or 1) == 0 and x.half == "text" for x in units
        )

    def _rough_twin(self, seed: int, depth: int = REMEMBERED) -> Gradients:
        if seed not in self._rough_twins:
            later = self.later.plain_twin if self.later else None
            carries = self.carries_blocks or not self.is_anchored
            if self.later and ((depth and carries) or seed in self.later._rough_twins):
                later = self.later._rough_twin(seed, depth - 1)
            elif self.later and later:  # blocks gather the round-off of all the later layers
                scatter, exact = RoughArithmetic(seed).scatter, self.later.golden.before
                blocks = tuple(map(scatter, later.before.blocks, exact.blocks))
                later = replace(later, before=State(later.before.x, blocks))
            self._rough_twins[seed] = self._run(replace(self.honest, rough=seed), later)
        return self._rough_twins[seed]

    def twins(self, rough: int) -> list[Gradients]:
        return [self._rough_twin(seed) for seed in range(rough)] or [self.plain_twin]

    def mistaken(self, arithmetic: Arithmetic, objective: Objective | None, far: bool) -> Gradients:
        """The golden run under a mistake. One that reaches `far` is made in all later spans too."""
        later = self.later.golden if self.later else None
        if self.later and (far or not self.is_anchored):
            later = self.later.mistaken(arithmetic, objective, far)
        other = copy(self)
        other.objective = self.objective and objective
        return other._run(arithmetic, later)


def spans_of(step: Step, honest: Arithmetic, objective: Objective | None) -> Iterator[Span]:
    graph, later = step.dump.graph, None
    starts = [n for n in range(len(graph.units)) if graph.runs(n) and graph.opens_a_span(n)]
    for first, stop in reversed(list(pairwise([*starts, len(graph.units)]))):
        asked = [n for n in range(first, stop) if graph.part.holds(graph.units[n].paths[-1])]
        tapped = [tap.unit for tap in graph.judged if tap.unit in asked]
        if graph.units[stop - 1].half == "vision" and stop == graph.embedding and not graph.merges:
            later = None  # the text does not use these features
        if asked and (later or tapped):
            to_the_end = later or (objective and asked[-1] == len(graph.units) - 1)
            units = range(first, stop if to_the_end else max(tapped) + 1)
            yield (later := Span(step, honest, objective, units, later))
            later.settle()
        else:
            later = None
