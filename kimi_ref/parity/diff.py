"""`diff`: is a backend's dump right, and if not, where does it first go wrong and why?"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.diagnosis.patterns import describe, error_map
from kimi_ref.parity.diagnosis.search import explain
from kimi_ref.parity.dtypes import dtype_name
from kimi_ref.parity.dumps import Dump, open_dump
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS, input_names
from kimi_ref.parity.judge.coverage import judged_part
from kimi_ref.parity.judge.evidence import Evidence
from kimi_ref.parity.judge.honest import DECLARATIONS, checked_declarations
from kimi_ref.parity.judge.precision import HALVES, Precision, backend_precision
from kimi_ref.parity.judge.ranks import map_over_ranks
from kimi_ref.parity.judge.replay import Arithmetic, Replayer
from kimi_ref.parity.judge.spans import Spans
from kimi_ref.parity.judge.verdicts import judge_tap
from kimi_ref.parity.judge.window import Window
from kimi_ref.parity.pixels.judge import judge_pixels
from kimi_ref.parity.port_weights.compare import WeightResult, compare_weights
from kimi_ref.parity.report import Report, TapResult
from kimi_ref.parity.taps.idle import idle_mechanisms
from kimi_ref.parity.taps.inputs import plan_case, read_inputs
from kimi_ref.parity.taps.stages import exact_float32
from kimi_ref.progress import progress
from kimi_ref.weights.loading.loader import build, origin_of, require_golden
from kimi_ref.weights.part import Part


@dataclass
class _Findings:
    """Of one span."""

    taps: list[TapResult] = field(default_factory=list)
    experts: list[float] = field(default_factory=list)  # the share that each router reached
    failure: dict[str, Any] = field(default_factory=dict)  # the report's fields on its first


class _Judge:
    def __init__(self, evidence: Evidence, honest: Arithmetic, diagnose: bool) -> None:
        self.evidence, self.honest, self.diagnose = evidence, honest, diagnose
        self.replayer = Replayer(evidence)
        self.spans, self.failed = Spans(self.replayer), False

    def span(self, units: range) -> _Findings:
        state, found = self.spans.state_before(units.start), _Findings()
        window = Window(self.replayer, self.honest, units.start, state)
        for index in units:
            window.extend()
            for tap in self.replayer.held[index]:
                if not self.evidence.part.holds(tap.module):
                    continue
                found.taps.append(result := judge_tap(window, tap))
                if result.status == "fail" and not self.failed:
                    self.failed = True
                    named = explain(window, tap, result) if self.diagnose else ()
                    found.failure = {
                        "explanations": named,
                        "pattern": describe(window, tap, result)[: 1 if named else None],
                        "error_map": error_map(window, tap),
                    }
            for tap in self.replayer.choosers[index]:
                if (contest := window.golden.contests.get(tap.name)) and not contest.of_keys:
                    reached = contest.used[self.evidence.frame(tap).real].unique()
                    found.experts.append(len(reached) / contest.args[0].shape[-1])
        return found


def _judge(
    evidence: Evidence,
    dtypes: dict[str, torch.dtype],
    declared: tuple[str, ...],
    diagnose: bool,
    distributed: bool,
) -> Report:
    judge = _Judge(evidence, Arithmetic(dtypes, [DECLARATIONS[n] for n in declared]), diagnose)
    ranges = judge.spans.ranges
    if distributed:
        spans = map_over_ranks(judge.span, ranges)
    else:
        spans = [judge.span(units) for units in progress(ranges, "judging")]
    taps = [tap for span in spans for tap in span.taps]
    # A first tap that is a module's input starts the judging, if it cannot itself be judged.
    if (
        taps[0].status == "inconclusive"
        and evidence.table[taps[0].tap].kind == "input"
        and taps[1:]
    ):
        taps[0] = TapResult(name=taps[0].name, tap=taps[0].tap, status="given")
    if all(tap.status == "given" for tap in taps):
        raise InputError(
            "nothing to judge: its taps depend on inputs that it lacks. With attention residuals, "
            "a layer also reads the embedding and the layers that end each earlier block"
        )
    halves = {evidence.units[tap.unit].half for tap in evidence.judged}
    return Report(
        taps=tuple(taps),
        precision={half: dtype_name(dtype) for half, dtype in dtypes.items() if half in halves},
        declared=declared,
        part=judged_part(evidence, taps),
        idle=idle_mechanisms(
            evidence.model.config,
            evidence.case,
            evidence.part.only,
            [share for span in spans for share in span.experts],
        ),
        unrecognised=evidence.unrecognised,
        **next((span.failure for span in spans if span.failure), {}),
    )


def _in_any_precision(evidence: Evidence, judge: Callable[..., Report]) -> Report:
    """With the precision unknown, a pass must hold in float32 and a failure in bfloat16."""
    strict = judge(dict.fromkeys(HALVES, torch.float32), diagnose=False)
    if strict.verdict != "fail":
        return strict
    lenient = judge(dict.fromkeys(HALVES, torch.bfloat16))
    if lenient.verdict == "fail":
        return lenient
    wrong = {tap.tap for tap in strict.taps if tap.status == "fail"}

    def doubted(tap: TapResult) -> TapResult:
        unit = evidence.units[evidence.table[tap.tap].unit]
        return replace(tap, status="inconclusive", taps_to_add=(unit.output or "logits",))

    return replace(
        lenient,
        taps=tuple(doubted(tap) if tap.tap in wrong else tap for tap in lenient.taps),
        pattern=("wrong for float32, but no tap shows the precision: give it with --precision",),
    )


def _with_pixels(report: Report, model: Kimi, dump: Dump, images: Any, padded: bool) -> Report:
    """Preprocessing comes before the model, and so does its failure."""
    names = input_names(dump)
    with _naming(dump.where):
        if missing := [name for name in ("pixel_values", "grid_thws") if name not in names]:
            raise InputError(
                f"{missing[0]}: missing, so there is nothing to hold the images against"
            )
        given = read_inputs(model, dump, {n: names[n] for n in ("pixel_values", "grid_thws")})
        inputs = plan_case(model, given, padded).inputs
    found = judge_pixels(model, images, inputs["pixel_values"], inputs["grid_thws"])
    result = TapResult(
        name=dump.spelling(names[found.tap]),
        tap=found.tap,
        status="pass" if found.ok else "fail",
        error=found.error,
        budget=found.budget,
    )
    report = replace(report, taps=(result, *report.taps))
    if found.ok:
        return report
    return replace(report, explanations=found.diagnosis, pattern=(found.message,), error_map=None)


@contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if str(error).startswith(where):
            raise
        raise InputError(f"{where}: {error}") from error


def diff(
    model: Kimi,
    dump: Any,
    *,
    precision: Precision = None,
    declare: str | Iterable[str] = (),
    names: Any = None,
    shards: Mapping[str, int | str] | None = None,
    padded: bool = False,
    layers: str | Iterable[int] | None = None,
    only: str | None = None,
    images: Any = None,
    weights: Any = None,
    diagnose: bool = True,
    distributed: bool = False,
) -> Report:
    """Judge a backend's dump against the golden model.

    Args:
        dump: a mapping of inputs and taps, a file or folder of them, or one such per rank.
        precision: the backend's, as "bfloat16" or {"vision": ..., "text": ...}. By default,
            the narrowest float type that holds its taps exactly.
        declare: what the backend does on purpose: "fp8-kv-cache", "fp16-kv-cache",
            "fp8-activations", "int8-activations", the same in the routed experts alone as
            "fp8-expert-activations" or "int8-expert-activations", and "tf32".
        names: the dump's names -> ours, as a mapping, a JSON file or an engine's name.
        shards: how ranks split each tap: a glob of names -> an axis, "sum" or "first".
        padded: drop the rows that fill an engine's buffers past the real ones.
        layers, only: judge only these decoder layers, or only "vision" or "text".
        images: the original files, to judge `pixel_values` and `grid_thws` against.
        weights: the port's own weights, to compare with the source's and to judge it on.
        diagnose: look for a known mistake that explains the first failure.
        distributed: share the work among the ranks of the default process group.
    """
    require_golden(model)
    declared, origin = checked_declarations(declare), origin_of(model)
    if origin and model.dtype.itemsize == 2:  # its weights have been rounded
        model = build(origin, model.config, torch.float64, model.device)
    part = Part.of(model.config, layers, only)
    part = origin.part if origin and part.whole else part
    opened = open_dump(dump, names, shards)
    compared: list[WeightResult] = []
    if weights is not None:
        model, compared = compare_weights(model, weights, part)
    with torch.no_grad(), exact_float32(model.device), _naming(opened.where):
        if images is not None and opened.keys() <= INPUTS.keys() | ALIASES.keys():
            report = Report(taps=(), precision={}, part="the preprocessing")
        else:
            evidence = Evidence(model, opened, part, padded)
            judge = partial(
                _judge, evidence, declared=declared, diagnose=diagnose, distributed=distributed
            )
            dtypes = backend_precision(evidence, precision)
            report = judge(dtypes) if dtypes else _in_any_precision(evidence, judge)
    if images is not None:
        report = _with_pixels(report, model, opened, images, padded)
    return replace(report, weights=tuple(result._asdict() for result in compared))
