"""What other weights cost on given inputs: the error that each stage adds, and the logits' drift.

Stages are anchored. Each is given the source model's own input, so its error is its own weights'
and not what it inherited. The logits come from a second run, in which errors add up as in use.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.dumps.inputs import input_names
from kimi_ref.parity.run.case import Case, plan_case, read_inputs, refuse_non_finite
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.taps import Tap, Unit, hook, tap_table, units_of
from kimi_ref.parity.run.tracing import starting_state
from kimi_ref.parity.run.units import State, exact_float32, run_as_called
from kimi_ref.progress import progress
from kimi_ref.weights.part import Part

_LOGITS_AT_ONCE = 2**25
_WORST = 1e30  # stands for a value that is not finite, which JSON cannot hold


class StageCost(NamedTuple):
    """Errors are L2 norms for each token or patch, and then the root mean square over those."""

    stage: str  # the tap that holds its output
    error: float  # as a share of that output
    added: float  # as a share of the residual stream that it is added to
    bfloat16: float  # `added`, for the source's weights in bfloat16 arithmetic


class Drift(NamedTuple):
    kl: float  # KL(source || this) of the next token's distribution, in nats, averaged over tokens
    top1: float  # the share of tokens whose likeliest successor is the source's


@dataclass(frozen=True)
class Cost:
    stages: tuple[StageCost, ...]
    tokens: int  # whose logits were compared; none where the head is not in the part
    other: Drift | None
    bfloat16: Drift | None


def _finite(value: Tensor) -> float:
    return float(value.nan_to_num(_WORST, _WORST))


def _share(error: Tensor, whole: Tensor) -> float:
    """Row by row, so that a few tokens with massive activations do not hide the others."""
    errors, sizes = error.double().norm(dim=-1), whole.double().norm(dim=-1)
    return _finite(torch.where(errors == 0, 0, errors / sizes).square().mean().sqrt())


class CostPlan(NamedTuple):
    case: Case
    measured: list[int]  # the units that are in the part, and that these inputs reach
    start: State | None  # before the first of those, if taps among the inputs give it


def plan_inputs(model: Kimi, inputs: Mapping[str, Any], part: Part) -> CostPlan:
    dump = open_dump(inputs)
    given = read_inputs(model, dump, input_names(dump))
    given.pop("step_lengths", None)  # how tokens are split into steps changes no value
    case = plan_case(model, given)
    refuse_non_finite(given, case)
    if case.grids and "pixel_values" not in given:
        raise InputError("pixel_values: missing, although there is grid_thws")
    units = enumerate(units_of(model.config))
    measured = [n for n, unit in units if _reaches(case, unit) and part.holds(unit.paths[0])]
    if not measured:
        raise InputError("inputs: this part needs input_ids, or pixel_values and grid_thws")
    start = starting_state(model, case, measured[0], dump) if part.layers else None
    return CostPlan(case, measured, start)


def _reaches(case: Case, unit: Unit) -> bool:
    return bool(case.grids) if unit.half == "vision" else case.rows is not None


class _Meter:
    """Runs the source, the other weights and plain bfloat16 side by side, a unit at a time."""

    def __init__(self, source: Kimi, other: Kimi, case: Case, state: State) -> None:
        self.source, self.other, self.case = source, other, case
        self.state, self.free = state, [state, state]  # the source's; the two that are not anchored
        self.costs: list[StageCost] = []

    def _rivals(self, unit: Unit) -> list[Kimi]:
        rounded = copy_of(self.source, torch.bfloat16, unit.paths)
        return [copy_of(self.other, None, unit.paths), rounded]

    def _real(self, x: Tensor, unit: Unit) -> Tensor:
        layout = self.case.rows
        return x[layout.real] if unit.half == "text" and layout else x

    def _run(
        self, model: Kimi, unit: Unit, taps: list[Tap], visit: Callable[[Tap, Tensor], Tensor]
    ) -> State:
        with ExitStack() as hooks:
            for tap in taps:
                hooks.enter_context(hook(model, tap, partial(visit, tap)))
            return run_as_called(model, self.case, unit, self.state)

    def _anchored(self, model: Kimi, unit: Unit, golden: dict[Tap, Tensor]) -> list[Tensor]:
        """Each stage's output, with the source's put in its place for the next."""
        outputs = []

        def anchor(tap: Tap, value: Tensor) -> Tensor:
            outputs.append(value)
            return golden[tap].to(value)

        after = self._run(model, unit, list(golden), anchor)
        return outputs or [cast(Tensor, after.x)]

    def measure(self, unit: Unit, branches: list[Tap], run_free: bool) -> None:
        """A layer's stages are its two branches. Any other unit is one stage."""
        golden: dict[Tap, Tensor] = {}
        after = self._run(copy_of(self.source, None, unit.paths), unit, branches, golden.setdefault)
        stream, rivals = cast(Tensor, after.x), self._rivals(unit)
        names = [tap.name for tap in golden] or [unit.output or unit.paths[0]]
        outputs = [list(golden.values()) or [stream]]
        outputs += [self._anchored(model, unit, golden) for model in rivals]
        for name, *values in zip(names, *outputs, strict=True):
            right, other, rounded, whole = (self._real(x, unit) for x in (*values, stream))
            error, added = (_share(other - right, size) for size in (right, whole))
            self.costs.append(StageCost(name, error, added, _share(rounded - right, whole)))
        self.state = after
        if run_free:
            pairs = zip(rivals, self.free, strict=True)
            self.free = [run_as_called(model, self.case, unit, state) for model, state in pairs]

    def skip(self, unit: Unit) -> None:
        """A unit outside the part runs on the source's weights alone."""
        self.state = run_as_called(self.source, self.case, unit, self.state)
        self.free = [self.state, self.state]

    def finish(self, unit: Unit) -> Cost:
        rivals = self._rivals(unit)
        runs = [(self.source, self.state), *((model, self.state) for model in rivals)]
        runs += zip(rivals, self.free, strict=True)
        assert self.case.rows
        wanted = self.case.rows.real
        if (positions := self.case.logit_positions) is not None:
            wanted = wanted & torch.zeros_like(wanted).scatter(1, positions, True)
        if not (tokens := int(wanted.sum())):
            raise InputError("logit_positions: all of them are padding")
        step = max(1, _LOGITS_AT_ONCE // self.source.config.text.vocab_size // len(wanted))
        squares, kl, agreeing = torch.zeros(3, 2, dtype=torch.float64)
        for columns in wanted.any(0).nonzero()[:, 0].split(step):
            case = replace(self.case, logit_positions=columns.expand(len(wanted), -1))
            logits_of = (run_as_called(model, case, unit, state).x for model, state in runs)
            heads = (cast(Tensor, x)[wanted[:, columns]].double() for x in logits_of)
            golden = next(heads)
            for n in range(2):
                squares[n] += _share(next(heads) - golden, golden) ** 2 * len(golden)
            expected = golden.log_softmax(-1)
            for n, logits in enumerate(heads):
                kl[n] += float((expected.exp() * (expected - logits.log_softmax(-1))).sum())
                agreeing[n] += int((logits.argmax(-1) == golden.argmax(-1)).sum())
        error, rounding = (squares / tokens).sqrt().tolist()
        drifts = (
            Drift(max(_finite(kl[n] / tokens), 0), float(agreeing[n]) / tokens) for n in (0, 1)
        )
        return Cost((*self.costs, StageCost("logits", error, error, rounding)), tokens, *drifts)


def measure_cost(source: Kimi, other: Kimi, plan: CostPlan) -> Cost:
    (case, measured, state), units = plan, units_of(source.config)
    taps, meter = tap_table(source.config).values(), _Meter(source, other, case, state or State())
    has_head = units[measured[-1]].kind == "head"
    with torch.no_grad(), exact_float32(source.device):
        for n in progress(range(measured[0] if state else 0, measured[-1] + 1), "measuring cost"):
            if units[n].kind == "head":
                return meter.finish(units[n])
            if n in measured:
                branches = [tap for tap in taps if tap.unit == n and tap.is_branch]
                meter.measure(units[n], branches, run_free=has_head)
            elif _reaches(case, units[n]):
                meter.skip(units[n])
    return Cost(tuple(meter.costs), 0, None, None)
