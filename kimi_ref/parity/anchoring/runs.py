"""The golden run and its twins, over the units that the next taps answer for.

A twin is the golden model in the backend's precision. It is anchored to the same dump and makes
the same choices, so its error is round-off alone.
"""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial

import torch

from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.components import components_of
from kimi_ref.parity.anchoring.replay import Overrides, Replay, replay
from kimi_ref.parity.arithmetic.rough import RoughArithmetic
from kimi_ref.parity.arithmetic.twins import GOLDEN, Arithmetic
from kimi_ref.parity.judge.choice_tests import ChoiceStage
from kimi_ref.parity.judge.choices import Choice
from kimi_ref.parity.judge.noise import tail_for
from kimi_ref.parity.judge.stage import Components, Stage
from kimi_ref.parity.run.taps import Tap
from kimi_ref.parity.run.units import State
from kimi_ref.weights.loading.reuse import Reuse

# Rough twins run again through at most so many units whose outputs the dump lacks. The round-off
# of earlier ones is the plain twin's alone, which keeps the work linear in the number of layers.
REMEMBERED = 4

Flips = Mapping[str, Mapping[int, tuple[int, ...]]]
"""Unrecorded choices in which the backend seems to differ from the golden model, by tap and row."""


def imposing(flips: Flips) -> Overrides:
    return {name: partial(Choice.with_rows, rows=rows) for name, rows in flips.items()}


class Runs:
    """Grows by a unit at a time, and starts afresh wherever nothing earlier is in doubt."""

    def __init__(
        self, dump: AlignedDump, honest: Arithmetic, first_unit: int, state: State
    ) -> None:
        self.dump, self.honest, self.first_unit = dump, honest, first_unit
        self.units = range(first_unit, first_unit)
        self.golden, self.plain_twin = Replay(state), Replay(state)
        self.flips: Flips = {}
        self._reuse = Reuse()
        self._rough_twins: dict[int, Replay] = {}  # by seed
        self._components: dict[str, list[Components]] = {}
        self._before = {first_unit: (state, state)}  # each unit: the golden run's, the twin's
        self._anchored = first_unit  # the last unit that started from the dump's own state
        # Each tap is asked about each of its rows and each of its channels, in a few ways.
        sizes = (
            len(dump.whole.frame(tap).real) + torch.Size(tap.shape).numel()
            for tap in dump.graph.judged
        )
        self.tail = tail_for(3 * sum(sizes))

    def dtype(self, unit: int) -> torch.dtype:
        return self.honest.dtypes[self.dump.graph.units[unit].half]

    def _needs_components(self, unit: int) -> bool:
        """In plain float32, a row's own budget is below what the test of gains must allow."""
        return self.dtype(unit).itemsize == 2 or bool(self.honest.declared)

    def extend(self) -> None:
        """Take in the next unit."""
        self._before[self.units.stop] = (self.golden.state, self.plain_twin.state)
        self._forget_settled()
        dump, unit = self.dump, self.units.stop
        self.units, step = range(self.units.start, unit + 1), range(unit, unit + 1)
        kept = {self.units.start, *self.units[-REMEMBERED:]}
        self._before = {n: states for n, states in self._before.items() if n in kept}
        self.golden.values, self.golden.contributions, self.plain_twin.values = {}, None, {}
        self._rough_twins, self._components = {}, {}
        self._reuse = self._reuse if len(self.units) > 1 else Reuse()
        with self._reuse.active(keep_products=True):
            golden = replay(
                dump, GOLDEN, step, self.golden.state, take_apart=self._needs_components(unit)
            )
            twin = replay(dump, self.honest, step, self.plain_twin.state, golden.same_choices)
        golden.choices = self.golden.choices | golden.choices
        twin.choices = self.plain_twin.choices | twin.choices
        self.golden, self.plain_twin = golden, twin

    def _forget_settled(self) -> None:
        dump, last = self.dump, self.units.stop - 1
        held = [tap for tap in dump.graph.held_in[last] if tap.carries_stream] if self.units else []
        if not held or dump.graph.open_choices(self.units):
            return
        if held[-1].name == dump.graph.units[last].output:
            first = self._anchored = last + 1
        else:  # the stream still carries the round-off of branches that have no tap
            recent = self.units[-REMEMBERED:]
            first = next((unit for unit in recent if dump.graph.has_untapped_branch(unit)), last)
        self.units = range(first, last + 1)
        for run in (self.golden, self.plain_twin):
            run.choices = {
                n: x for n, x in run.choices.items() if dump.graph.table[n].unit >= first
            }
        self.flips = {
            n: rows for n, rows in self.flips.items() if dump.graph.table[n].unit >= first
        }

    def open_choices(self, tap: Tap) -> list[Tap]:
        """Those that reach the tap. A layer that was skipped for want of input made none."""
        sites = self.dump.graph.open_choices(self.units, tap)
        return [site for site in sites if site.name in self.golden.choices]

    def replay(
        self, arithmetic: Arithmetic, overrides: Overrides, until: Tap | None = None
    ) -> Replay:
        """Another run over the same units."""
        golden_start, twin_start = self._before[self.units.start]
        exact = replace(arithmetic, mistake=None) == GOLDEN
        start = golden_start if exact else twin_start
        if arithmetic.rough is not None:
            # A block of attention residuals whose end has no tap keeps its round-off for good. The
            # plain twin's is one sample, which may miss the direction that a later mix amplifies.
            scatter = RoughArithmetic(arithmetic.rough).scatter
            start = State(start.x, tuple(map(scatter, start.blocks, golden_start.blocks)))
        # A rough twin multiplies by each matrix twice in a row.
        with self._reuse.active(keep_matrices=arithmetic.rough is not None):
            return replay(self.dump, arithmetic, self.units, start, overrides, until)

    def last_layers(self) -> range:
        """The units after the embedding, if the golden run's state there is known; else all."""
        layers = (n for n in self.units if self.dump.graph.units[n].kind == "layer")
        first = next(layers, self.units.start)
        return range(first, self.units.stop) if first in self._before else self.units

    def golden_state(self, unit: int) -> State:
        """Before the first unit, or the first of `last_layers`."""
        return self._before[unit][0]

    def _rerun_golden(self, take_apart: bool) -> None:
        start, flips = self._before[self.units.start][0], imposing(self.flips)
        with self._reuse.active():
            self.golden = replay(self.dump, GOLDEN, self.units, start, flips, None, take_apart)
        self._components = {}

    def adopt(self, flips: Flips) -> None:
        """From now on, every run makes these choices."""
        self.flips = flips
        self._rerun_golden(self._needs_components(self.units[-1]))
        self.plain_twin, self._rough_twins = self.replay(self.honest, self.golden.same_choices), {}

    def assuming(self, honest: Arithmetic, until: Tap) -> "Runs":
        """The same runs up to a tap, had the backend's precision or declarations been these."""
        other = copy(self)
        other.honest, other._rough_twins = honest, {}
        other.plain_twin = other.replay(honest, self.golden.same_choices, until)
        return other

    def _rough_twin(self, seed: int, tap: Tap) -> Replay:
        """Most units have one tap in doubt, so a twin stops there. For a later one it runs all."""
        twin, order = self._rough_twins.get(seed), self.dump.graph.order
        if twin is None or (twin.until and order[twin.until.name] < order[tap.name]):
            rough = replace(self.honest, rough=seed, carried=self.units.start - self._anchored)
            until = None if twin else tap
            twin = self._rough_twins[seed] = self.replay(rough, self.golden.same_choices, until)
        return twin

    def twins(self, rough: int, tap: Tap) -> list[Replay]:
        """That many rough twins, each run at least as far as `tap`; for none, the plain twin."""
        return [self._rough_twin(seed, tap) for seed in range(rough)] or [self.plain_twin]

    def components(self, tap: Tap) -> list[Components]:
        if not self.golden.contributions and self.dump.graph.units[tap.unit].kind in (
            "block",
            "layer",
        ):
            self._rerun_golden(take_apart=True)
        if tap.name not in self._components:
            width, inside = self.golden.values[tap.name].shape[1], self.golden.contributions
            self._components = {tap.name: components_of(self.dump, tap, width, inside)}
        return self._components[tap.name]

    def stage(self, tap: Tap, rough: int = 0) -> Stage:
        golden, frame = self.golden.values[tap.name], self.dump.frame(tap)
        twins = self.twins(rough, tap)
        return Stage.of(
            self.dump.lined_up(tap, golden),
            golden,
            # A twin with absorbed MLA never calls `kv_b_proj`.
            [twin.values[tap.name] for twin in twins if tap.name in twin.values],
            real=frame.real,
            held=frame.held,
            dtype=self.dtype(tap.unit),
            tail=self.tail,
            components=self.components(tap) if self._needs_components(tap.unit) else (),
        )

    def choice_stage(self, tap: Tap, rough: int = 0) -> ChoiceStage:
        twins = [twin.choices[tap.name] for twin in self.twins(rough, tap)]
        golden, real = self.golden.choices[tap.name], self.dump.frame(tap).real
        return ChoiceStage(golden, twins, real, self.dtype(tap.unit), self.tail)
