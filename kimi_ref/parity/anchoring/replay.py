"""Anchored runs: at each tap that the dump holds, keep our value, then carry on with theirs.

So each stage starts from the backend's own input, and answers only for the error that it adds.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kimi_ref.common.op import Op
from kimi_ref.model import Kimi
from kimi_ref.parity.anchoring.aligned import AlignedDump, head_positions
from kimi_ref.parity.anchoring.components import Contributions
from kimi_ref.parity.arithmetic.rough import RoughArithmetic
from kimi_ref.parity.arithmetic.twins import GOLDEN, Arithmetic
from kimi_ref.parity.judge.choices import Choice
from kimi_ref.parity.run.edits import release, replace_forward, watch_arguments
from kimi_ref.parity.run.taps import Tap, hook
from kimi_ref.parity.run.units import State, run_unit

ROUNDINGS_IN_A_UNIT = 4  # of the stream: two branches' results, and two additions

Overrides = Mapping[str, Callable[[Choice], Tensor]]
"""What to choose where the dump doesn't say, by the name of the choice's tap."""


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


def state_before(dump: AlignedDump, index: int) -> State | None:
    """The state before a unit, if the dump gives it without running any layer."""
    graph = dump.graph
    if not (names := graph.start(index)):
        return None if names is None else State()

    def read(name: str) -> Any:
        if (tap := graph.holder(name)) is None:
            before, unit = state_before(dump, graph.embedding), graph.embedding
            return replay(dump, GOLDEN, range(unit, unit + 1), before or State()).state.x
        frame, value = dump.frame(tap), dump.value(tap).double().nan_to_num(0, 0, 0)
        return value.masked_fill(~frame.held[:, None], 0).view(*frame.leading, -1)

    x, *blocks = map(read, names)
    for n, block in enumerate(blocks):  # a block is its layer's input, as hooks have left that
        unit = graph.embedding + 1 + n * (graph.config.text.block_size or 0)
        if dump.model.get_submodule(graph.units[unit].paths[0])._forward_pre_hooks:
            before = State(block, tuple(blocks[:n]))
            blocks[n] = replay(dump, GOLDEN, range(unit, unit + 1), before).state.blocks[-1]
    return State(x, tuple(blocks))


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
    run = Replayer(dump, arithmetic, overrides or {}, until, Replay(state, until=until))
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
class Replayer:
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

    def unit(self, index: int, take_apart: bool) -> State:
        dump, graph, (x, blocks, _) = self.dump, self.dump.graph, self.result.state
        unit, held = graph.units[index], graph.held_in[index]
        if x is not None and dump.incomplete and unit.has_branches and not held and x.isnan().all():
            # Nothing to learn here, and its weights may be absent.
            stacked = unit.kind == "layer" and dump.model.config.text.block_size
            return State(x, (x,) if stacked else ())
        follow = partial(dump.follow, unit=index, arithmetic=self.arithmetic)  # type: ignore[call-arg]
        model = self.arithmetic.copy(dump.model, unit, follow, self.rough)
        self._prepare(model, index)
        # Hooks on inputs go in front of those already there, so they are added last to first.
        inputs = [tap for tap in held if tap.kind == "input"]
        for tap in inputs[::-1] + [tap for tap in held if tap.kind not in ("input", "choice")]:
            hook(model, tap, partial(self._anchor, tap))
        state = State(x, blocks).map(lambda y: self._as_the_backend_had_it(y.to(model.like)))
        modules = [model.get_submodule(path) for path in unit.paths]
        if take_apart and unit.has_branches and held and x is not None:
            self.result.contributions = Contributions(modules[0], unit.paths[0], x.shape[:-1])
        with ExitStack() as undone:  # left in place, these would tie the run into a cycle
            for module in modules:
                undone.callback(release, module)
            for tap in graph.choices_in[index]:
                chooser: Any = model.get_submodule(tap.module.removesuffix(".choose"))
                choose = partial(self._choose, tap, chooser, watch_arguments(chooser.choose))
                undone.enter_context(hook(model, tap, choose))
            if self.until is not None and unit.kind == "layer" and not self.rough:
                self._skip_known_branches(modules[0], unit.paths[0], self.until)
            positions = head_positions(dump.case) if unit.kind == "head" else None
            x, blocks, _ = run_unit(model, dump.case, unit, state, logit_positions=positions)
        return State(x, blocks)

    def _prepare(self, model: Kimi, index: int) -> None:
        """For a kind of run that edits each unit's copy further."""

    def _skip_known_branches(self, layer: Any, path: str, until: Tap) -> None:
        """A branch's result is about to be replaced by the dump's, so don't compute it."""
        if tap := self.dump.graph.known_before(f"{path}.self_attn", until):
            attended = self.dump.value(tap).nan_to_num(0, 0, 0)
            release(layer.self_attn)
            layer.self_attn = Op(lambda x, *_: (attended.to(x).view_as(x), None))
        tap = self.dump.graph.known_before(f"{path}.{layer.feed_forward_name}", until)
        if tap and (known := self.dump.value(tap)).isfinite().all():
            replace_forward(layer.feed_forward, lambda x: known.to(x).view_as(x))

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

    def _choose(self, tap: Tap, chooser: Any, given: Any, own: Tensor) -> Tensor:
        frame, bias = self.dump.frame(tap), getattr(chooser, "e_score_correction_bias", None)
        arguments = {n: x.detach() if isinstance(x, Tensor) else x for n, x in vars(given).items()}
        choice = Choice(chooser.choose, arguments, own, frame.leading[0], bias)
        self.result.choices[tap.name] = choice
        if tap.name in self.dump.graph.taps:
            choice.follow(self.dump.value(tap), frame.held)
        elif override := self.overrides.get(tap.name):
            choice.used = override(choice)
        if tap == self.until:
            raise _Reached
        return choice.used.view_as(own)
