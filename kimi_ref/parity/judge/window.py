"""The stretch of the model that a tap answers for, with the runs that it is judged by."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kimi_ref.parity.judge.budget import Budget, derive_budget
from kimi_ref.parity.judge.choices import Contest
from kimi_ref.parity.judge.honest import Reordering
from kimi_ref.parity.judge.replay import GOLDEN, Arithmetic, Overrides, Replayer, Run, row_errors
from kimi_ref.parity.taps.stages import State
from kimi_ref.parity.taps.table import Tap

Flips = Mapping[str, Mapping[int, tuple[int, ...]]]
"""Choices other than the golden model's own, by tap and row."""


def imposing(flips: Flips) -> Overrides:
    return {name: partial(Contest.with_rows, rows=rows) for name, rows in flips.items()}


def _carries_stream(tap: Tap) -> bool:
    return tap.kind in ("output", "input") and tap.rows != "ids"


class Window:
    """Grows by a unit at a time, and starts afresh wherever nothing earlier is in doubt.

    It holds the float64 run and a twin in the backend's precision. Both are anchored to the dump
    and make the same choices, so the twin's error is round-off alone.
    """

    def __init__(self, replayer: Replayer, honest: Arithmetic, unit: int, state: State) -> None:
        self.replayer, self.evidence, self.honest = replayer, replayer.evidence, honest
        self.units = range(unit, unit)
        self.golden_start = self.twin_start = state
        self.golden, self.twin = Run(state), Run(state)
        self.flips: dict[str, dict[int, tuple[int, ...]]] = {}
        self.tried: set[tuple[str, str, int, tuple[int, ...]]] = set()
        self._further: list[Run] = []
        self._latest = (state, state)  # before the last unit
        self._first_unit = unit

    def extend(self) -> None:
        """Take in the next unit."""
        self._forget_settled()
        step = range(self.units.stop, self.units.stop + 1)
        self.units, self._latest = (
            range(self.units.start, step.stop),
            (self.golden.state, self.twin.state),
        )
        golden = self.replayer.run(GOLDEN, step, self.golden.state, {})
        twin = self.replayer.run(self.honest, step, self.twin.state, golden.choices)
        golden.contests = self.golden.contests | golden.contests
        twin.contests = self.twin.contests | twin.contests
        self.golden, self.twin, self._further = golden, twin, []

    def _forget_settled(self) -> None:
        last = self.units.stop - 1
        held = [tap for tap in self.replayer.held.get(last, []) if _carries_stream(tap)]
        if not self.units or not held or self.open_choices(None):
            return
        if held[-1].name == self.evidence.units[last].output:
            first, starts = last + 1, (self.golden.state, self.twin.state)
        else:
            first, starts = last, self._latest
        self.units, (self.golden_start, self.twin_start) = range(first, last + 1), starts
        for kept in (self.golden.contests, self.twin.contests, self.flips):
            for name in [name for name in kept if self.evidence.table[name].unit < first]:
                del kept[name]
        self.tried = set()

    def replay(self, arithmetic: Arithmetic, overrides: Overrides, until: Tap | None = None) -> Run:
        exact = arithmetic.dtypes == GOLDEN.dtypes and not arithmetic.changes
        start = self.golden_start if exact else self.twin_start
        return self.replayer.run(arithmetic, self.units, start, overrides, until)

    def rerun(self) -> None:
        """After `flips` has changed."""
        self.golden = self.replay(GOLDEN, imposing(self.flips))
        self.twin, self._further = self.replay(self.honest, self.golden.choices), []

    def twins(self, further: int) -> list[Run]:
        while len(self._further) < further:
            dtype = self.honest.dtypes[self.evidence.units[self.units[-1]].half]
            reordering = partial(Reordering(len(self._further)), dtype)
            arithmetic = replace(self.honest, changes=(*self.honest.changes, reordering))
            self._further.append(self.replay(arithmetic, self.golden.choices))
        return [self.twin, *self._further[:further]]

    def dtype(self, tap: Tap) -> torch.dtype:
        return self.honest.dtypes[self.evidence.units[tap.unit].half]

    def errors(self, tap: Tap, run: Run | None = None) -> Tensor:
        """[R] the dump's error against a float64 run; zero in rows that it doesn't hold."""
        run, held = run or self.golden, self.evidence.frame(tap).held
        if tap.kind == "choice":
            errors = run.contests[tap.name].shortfall().masked_fill(~run.valid[tap.name], torch.inf)
        else:
            ours = run.values[tap.name]
            errors = row_errors(self.replayer.theirs(tap, ours), ours)
        return errors.masked_fill(~held, 0)

    def budget(self, tap: Tap, further: int = 0) -> Budget:
        """For a choice, this is the margin within which another one is legitimate."""
        real, twins = self.evidence.frame(tap).real, self.twins(further)
        if tap.kind == "choice":
            ours = self.golden.contests[tap.name]
            errors = [ours.noise(twin.contests[tap.name]) for twin in twins]
        else:  # an absorbed twin has no `kv_b_proj` tap
            values = [twin.values[tap.name] for twin in twins if tap.name in twin.values]
            errors = [row_errors(value, self.golden.values[tap.name]) for value in values]
        return derive_budget([e[real] for e in errors], self.dtype(tap))

    def stage(self, tap: Tap) -> list[Tap]:
        """The taps since the last one that the dump holds on the stream, this one included."""
        case, stage = self.evidence.case, [tap]
        for other in reversed(self.replayer.taps[: self.replayer.order[tap.name]]):
            held = other.name in self.evidence.taps and _carries_stream(other)
            if held or other.unit < self._first_unit:
                break
            if case.grids or self.evidence.units[other.unit].half == "text":
                stage.append(other)
        return stage[::-1]

    def _held_before(self, name: str, tap: Tap | None) -> bool:
        order = self.replayer.order
        if name not in self.evidence.taps:
            return False
        return (
            order[name] < order[tap.name] if tap else self.evidence.table[name].unit in self.units
        )

    def open_choices(self, tap: Tap | None) -> list[Tap]:
        """The choices that the dump doesn't give, and whose effect can still reach `tap`.

        Without a tap: those whose effect can reach beyond the window.
        """
        evidence, order, found = self.evidence, self.replayer.order, []
        size = evidence.model.config.text.block_size
        for site in map(evidence.table.__getitem__, self.golden.contests):
            if site.name in evidence.taps or (tap and order[site.name] > order[tap.name]):
                continue
            branch = site.name.rsplit(".", 2)[0]
            covers = [branch]  # taps that overwrite everything that the choice changed
            for unit in evidence.units[site.unit : self.units.stop]:
                if size and unit.number % size == 0 and len(covers) > 1:
                    break  # it has been pushed on the stack
                covers += [unit.paths[0]] if unit.kind == "layer" else []
            if not any(self._held_before(name, tap) for name in covers):
                found.append(site)
        return found

    def stays_in_its_token(self, site: Tap, tap: Tap) -> bool:
        """Whether no attention can have carried a choice's effect to later tokens."""
        for unit in self.evidence.units[site.unit + 1 : tap.unit + 1]:
            path = unit.paths[0]
            cuts = [f"{path}.input_layernorm", f"{path}.self_attn.input", f"{path}.self_attn"]
            passed = self.replayer.order.get(cuts[1], len(self.replayer.order))
            mixes = unit.kind == "layer" and passed < self.replayer.order[tap.name]
            if mixes and not any(self._held_before(name, tap) for name in cuts):
                return False
        return True
