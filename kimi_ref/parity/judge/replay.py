"""Anchored runs: at each tap that the dump holds, keep our value, then carry on with theirs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.common.op import Op
from kimi_ref.model import Kimi
from kimi_ref.parity.judge.choices import Contest
from kimi_ref.parity.judge.evidence import Evidence
from kimi_ref.parity.judge.honest import Change
from kimi_ref.parity.surgery.copies import copy_of
from kimi_ref.parity.surgery.wide_sums import widen_sums
from kimi_ref.parity.taps.stages import Stages, State
from kimi_ref.parity.taps.table import Tap, hook

Overrides = Mapping[str, Callable[[Contest], Tensor]]
"""What to choose where the dump doesn't say, by the name of the choice's tap."""


@dataclass(frozen=True)
class Arithmetic:
    dtypes: Mapping[str, torch.dtype]  # by half of the model
    changes: Sequence[Change] = ()
    mistake: Callable[[nn.Module, str], None] | None = None  # takes a module and its path


GOLDEN = Arithmetic({"vision": torch.float64, "text": torch.float64})


@dataclass
class Run:
    state: State
    values: dict[str, Tensor] = field(default_factory=dict)  # [R, width], of the last unit
    contests: dict[str, Contest] = field(default_factory=dict)
    valid: dict[str, Tensor] = field(default_factory=dict)  # [R], for the dump's choices

    @property
    def choices(self) -> Overrides:
        """Makes another run choose as this one did."""
        return {name: partial(_as_used, contest) for name, contest in self.contests.items()}


def _as_used(leader: Contest, _: Contest) -> Tensor:
    return leader.used


class _Reached(Exception):
    """Ends a run at the tap that it was made for."""


def row_errors(value: Tensor, golden: Tensor) -> Tensor:
    """[R] each row's L2 error over the golden row's norm; infinite for NaN or for a zero norm."""
    norm = partial(torch.linalg.vector_norm, dim=-1)
    errors = norm(value - golden) / norm(golden).clamp(min=1e-300)
    return errors.where(errors < 1e30, torch.inf)


class Replayer:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.stages = evidence, Stages(evidence.case)
        self.taps = list(evidence.table.values())
        self.order = {tap.name: n for n, tap in enumerate(self.taps)}
        self.held: dict[int, list[Tap]] = {n: [] for n in range(len(evidence.units))}
        self.choosers: dict[int, list[Tap]] = {n: [] for n in range(len(evidence.units))}
        for tap in evidence.table.values():
            if tap.name in evidence.taps:
                self.held[tap.unit].append(tap)
            if tap.kind == "choice":
                self.choosers[tap.unit].append(tap)

    def theirs(self, tap: Tap, ours: Tensor) -> Tensor:
        """The dump's value, lined up with ours."""
        value = self.evidence.value(tap)
        if tap.kind == "weights" and tap.name.replace("_weight", "_idx") not in self.evidence.taps:
            return value.sort(-1).values.gather(-1, ours.argsort(-1).argsort(-1))
        return value

    def run(
        self,
        arithmetic: Arithmetic,
        units: range,
        state: State,
        overrides: Overrides,
        until: Tap | None = None,
    ) -> Run:
        run = Run(state)
        with suppress(_Reached):
            for index in units:
                run.values = {}
                run.state = self._run_unit(arithmetic, index, run, overrides, until)
        return run

    def _run_unit(
        self, arithmetic: Arithmetic, index: int, run: Run, overrides: Overrides, until: Tap | None
    ) -> State:
        evidence, unit, (x, _) = self.evidence, self.evidence.units[index], run.state
        unknown = evidence.incomplete and x is not None and bool(x.isnan().all())
        if unknown and unit.kind in ("block", "layer") and not self.held[index]:
            assert x is not None  # nothing to learn here, and its weights may be absent
            stacked = unit.kind == "layer" and evidence.model.config.text.block_size
            return State(x, (x,) if stacked else ())
        model = copy_of(evidence.model, arithmetic.dtypes[unit.half], unit.paths)
        for path in unit.paths:
            if arithmetic.mistake:
                arithmetic.mistake(model.get_submodule(path), path)
            for change in arithmetic.changes:
                change(model.get_submodule(path))
            if model.like.is_cpu and model.dtype.itemsize == 2:
                widen_sums(model.get_submodule(path))
        # Hooks on inputs go in front of those already there, so they are added last to first.
        inputs = [tap for tap in self.held[index] if tap.kind == "input"]
        others = [tap for tap in self.held[index] if tap.kind not in ("input", "choice")]
        for tap in inputs[::-1] + others:
            # Only a mistake lets padding matter, and then it is the backend's padding.
            hook(model, tap, partial(self._anchor, tap, run, bool(arithmetic.mistake), until))
        with ExitStack() as hooks:  # left in place, these would tie the run into a cycle
            for tap in self.choosers[index]:
                choose = partial(self._choose, tap, run, overrides.get(tap.name), until)
                hooks.enter_context(model.get_submodule(tap.module).register_forward_hook(choose))
            if until is not None:
                self._skip_known_attention(model, index, until)
            return self.stages.run(model, unit, run.state, evidence.head_positions)

    def _skip_known_attention(self, model: Kimi, index: int, until: Tap) -> None:
        """Attention's result is about to be replaced by the dump's, so don't compute it."""
        path = f"{self.evidence.units[index].paths[0]}.self_attn"
        tap = self.evidence.taps.get(path)
        if (
            tap is None
            or until.module.startswith(path)
            or self.order[path] > self.order[until.name]
        ):
            return
        known = self.evidence.value(tap).nan_to_num(0, 0, 0)
        stand_in = Op(lambda x, *_: (known.to(x).view_as(x), None))
        model.set_submodule(path, stand_in)

    def _anchor(
        self, tap: Tap, run: Run, padding: bool, until: Tap | None, value: Tensor
    ) -> Tensor:
        held = self.evidence.frame(tap).held
        ours = run.values[tap.name] = value.reshape(len(held), -1)
        if tap == until:
            raise _Reached
        theirs = self.theirs(tap, ours).to(value.dtype)
        usable = theirs.sum(-1, dtype=torch.float64).isfinite() & (held | padding)
        return (theirs if usable.all() else torch.where(usable[:, None], theirs, ours)).reshape_as(
            value
        )

    def _choose(
        self, tap: Tap, run: Run, override: Any, until: Tap | None, op: Any, args: Any, own: Tensor
    ) -> Tensor:
        frame = self.evidence.frame(tap)
        contest = run.contests[tap.name] = Contest(op, args, own, frame.leading[0])
        if tap.name in self.evidence.taps:
            chosen, run.valid[tap.name] = contest.tidy(self.evidence.value(tap))
            contest.used = torch.where(frame.held[:, None], chosen, contest.own)
        elif override:
            contest.used = override(contest)
        if tap == until:
            raise _Reached
        return contest.used.view_as(own)
