"""Anchored runs: at each tap that the dump holds, keep our value, then carry on with theirs.

So each stage starts from the backend's own input, and answers only for the error that it adds.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.common.op import Op
from kimi_ref.model import Kimi
from kimi_ref.parity.judge.aligning import AlignedDump
from kimi_ref.parity.judge.choices import Choice
from kimi_ref.parity.judge.components import Contributions
from kimi_ref.parity.judge.dataflow import known_before
from kimi_ref.parity.judge.declarations import apply_declaration
from kimi_ref.parity.judge.rough import RoughArithmetic
from kimi_ref.parity.surgery.calls import after_call
from kimi_ref.parity.surgery.copies import copy_of
from kimi_ref.parity.surgery.edits import replace_forward, replace_module
from kimi_ref.parity.surgery.wide_sums import widen_sums
from kimi_ref.parity.taps.table import Tap, hook
from kimi_ref.parity.taps.units import State

ROUNDINGS_IN_A_UNIT = 4  # of the stream: two branches' results, and two additions

Overrides = Mapping[str, Callable[[Choice], Tensor]]
"""What to choose where the dump doesn't say, by the name of the choice's tap."""


@dataclass(frozen=True)
class Arithmetic:
    dtypes: Mapping[str, torch.dtype]  # by half of the model
    declared: tuple[str, ...] = ()
    rough: int | None = None  # the seed of a rough twin
    carried: int = 0  # units since the state that it starts from was last anchored
    mistake: Callable[[nn.Module, str], None] | None = None  # takes a module and its path


GOLDEN = Arithmetic({"vision": torch.float64, "text": torch.float64})


@dataclass
class Replay:
    """What one anchored run computed."""

    state: State
    values: dict[str, Tensor] = field(default_factory=dict)  # [R, W], of its last unit
    choices: dict[str, Choice] = field(default_factory=dict)
    contributions: Contributions | None = None  # of its last unit, if asked for
    until: Tap | None = None  # where it stopped, if not at the end

    @property
    def same_choices(self) -> Overrides:
        """Makes another run choose as this one did."""
        return {name: partial(_as_used, choice) for name, choice in self.choices.items()}


def _as_used(leader: Choice, _: Choice) -> Tensor:
    return leader.used


class _Reached(Exception):
    """Ends a run at the tap that it was made for."""


def row_errors(value: Tensor, golden: Tensor) -> Tensor:
    """[R] each row's L2 error over the golden row's norm; infinite for NaN or for a zero norm."""
    norm = partial(torch.linalg.vector_norm, dim=-1)
    errors = norm(value - golden) / norm(golden).clamp(min=1e-300)
    return errors.where(errors < 1e30, torch.inf)


def replay(
    dump: AlignedDump,
    arithmetic: Arithmetic,
    units: range,
    state: State,
    overrides: Overrides | None = None,
    until: Tap | None = None,
    take_apart: bool = False,
) -> Replay:
    """Run some units from `state`, or only as far as the tap `until`."""
    run = _Replayer(dump, arithmetic, overrides or {}, until, Replay(state, until=until))
    if run.rough and arithmetic.carried and state.x is not None:
        # That state holds only the plain twin's round-off, which may happen to be small.
        x = run.rough.reround(state.x, times=ROUNDINGS_IN_A_UNIT * arithmetic.carried)
        run.result.state = state._replace(x=x)
    with suppress(_Reached):
        for index in units:
            run.result.values = {}
            run.result.state = run.unit(index, take_apart and index == units[-1])
    return run.result


@dataclass
class _Replayer:
    dump: AlignedDump
    arithmetic: Arithmetic
    overrides: Overrides
    until: Tap | None
    result: Replay

    def __post_init__(self) -> None:
        seed = self.arithmetic.rough
        self.rough = None if seed is None else RoughArithmetic(seed)

    def _as_the_backend_had_it(self, x: Tensor) -> Tensor:
        """A tap may be a rounded copy of a wider value, as of a float32 stream."""
        return self.rough.reround(x) if self.rough else x

    def _altered_copy(self, index: int) -> Kimi:
        unit, arithmetic, rough = self.dump.units[index], self.arithmetic, self.rough
        model = copy_of(self.dump.model, arithmetic.dtypes[unit.half], unit.paths)
        for path in unit.paths:
            module = model.get_submodule(path)
            if arithmetic.mistake:
                arithmetic.mistake(module, path)
            for name in arithmetic.declared:
                apply_declaration(name, module, model.dtype, rough.stretch if rough else 1.0)
            if rough:
                rough.apply(module, model.dtype, self.dump.case.joined_steps)
            if model.like.is_cpu and model.dtype.itemsize == 2:
                widen_sums(module)
        return model

    def unit(self, index: int, take_apart: bool) -> State:
        dump, unit, (x, blocks) = self.dump, self.dump.units[index], self.result.state
        held, has_branches = dump.held_in[index], unit.kind in ("block", "layer")
        if x is not None and dump.incomplete and has_branches and not held and x.isnan().all():
            # Nothing to learn here, and its weights may be absent.
            stacked = unit.kind == "layer" and dump.model.config.text.block_size
            return State(x, (x,) if stacked else ())
        model = self._altered_copy(index)
        # Hooks on inputs go in front of those already there, so they are added last to first.
        inputs = [tap for tap in held if tap.kind == "input"]
        for tap in inputs[::-1] + [tap for tap in held if tap.kind not in ("input", "choice")]:
            hook(model, tap, partial(self._anchor, tap))
        if x is not None:
            x, *rest = (self._as_the_backend_had_it(y.to(model.like)) for y in (x, *blocks))
            blocks = tuple(rest)
        with ExitStack() as hooks:  # left in place, these would tie the run into a cycle
            path = unit.paths[0]
            if unit.kind == "layer":
                hooks.enter_context(dump.mixing(model.get_submodule(path), index, self.arithmetic))
            if take_apart and has_branches and held and x is not None:
                self.result.contributions = Contributions(
                    model.get_submodule(path), path, x.shape[:-1]
                )
            for tap in dump.choices_in[index]:
                chooser: Any = model.get_submodule(tap.module.removesuffix(".choose"))
                bias = getattr(chooser, "e_score_correction_bias", None)
                op = chooser.choose
                hooks.enter_context(after_call(op, partial(self._choose, tap, op, bias)))
            if self.until is not None and unit.kind == "layer" and not self.rough:
                self._skip_known_branches(model, unit.paths[0], self.until)
            return dump.runner.run(model, unit, State(x, blocks), dump.head_positions)

    def _skip_known_branches(self, model: Kimi, layer: str, until: Tap) -> None:
        """A branch's result is about to be replaced by the dump's, so don't compute it."""
        module: Any = model.get_submodule(layer)
        if tap := known_before(self.dump, f"{layer}.self_attn", until):
            attended = self.dump.value(tap).nan_to_num(0, 0, 0)
            replace_module(model, tap.name, lambda x, *_: (attended.to(x).view_as(x), None))
        tap = known_before(self.dump, f"{layer}.{module.feed_forward_name}", until)
        if tap and (known := self.dump.value(tap)).isfinite().all():
            replace_forward(module.feed_forward, lambda x: known.to(x).view_as(x))

    def _anchor(self, tap: Tap, value: Tensor) -> Tensor:
        held = self.dump.frame(tap).held
        ours = value.reshape(len(held), -1)
        self.result.values[tap.name] = ours.sort().values if self.dump.is_unordered(tap) else ours
        if tap == self.until:
            raise _Reached
        theirs = self._as_the_backend_had_it(self.dump.lined_up(tap, ours).to(value.dtype))
        # Only a mistake lets padding matter, and then it is the backend's padding.
        usable = theirs.sum(-1, dtype=torch.float64).isfinite()
        usable &= held | bool(self.arithmetic.mistake)
        anchored = theirs if usable.all() else torch.where(usable[:, None], theirs, ours)
        return anchored.reshape_as(value)

    def _choose(
        self, tap: Tap, op: Op, bias: Tensor | None, arguments: dict[str, Any], own: Tensor
    ) -> Tensor:
        frame = self.dump.frame(tap)
        choice = self.result.choices[tap.name] = Choice(op, arguments, own, frame.leading[0], bias)
        if tap.name in self.dump.taps:
            choice.follow(self.dump.value(tap), frame.held)
        elif override := self.overrides.get(tap.name):
            choice.used = override(choice)
        if tap == self.until:
            raise _Reached
        return choice.used.view_as(own)
