"""One pass over a dump in one assumed arithmetic: every tap judged, every failure diagnosed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from kimi_ref.errors import InputError
from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.coverage import judged_part, overlooked
from kimi_ref.parity.anchoring.ranks import map_over_ranks
from kimi_ref.parity.anchoring.replay import Replay, state_before
from kimi_ref.parity.anchoring.runs import Runs
from kimi_ref.parity.anchoring.unrecognised import unrecognised
from kimi_ref.parity.anchoring.verdicts import judge_tap
from kimi_ref.parity.arithmetic.twins import Arithmetic
from kimi_ref.parity.diagnosis.failures import Diagnoser, FailingTap, distinct_failures
from kimi_ref.parity.diagnosis.patterns import error_map
from kimi_ref.parity.dtypes import dtype_name
from kimi_ref.parity.judge.stage import Stage
from kimi_ref.parity.outputs.scores import Outputs
from kimi_ref.parity.outputs.verdict import OutputVerdict, answered_by_outputs
from kimi_ref.parity.probes.idle import exercised_and_idle
from kimi_ref.parity.report import Report, TapResult
from kimi_ref.parity.run.units import State
from kimi_ref.progress import progress


class Manner(NamedTuple):
    """Those of `diff`'s options that hold for every pass."""

    distributed: bool = False
    interactive: bool = False
    partial: bool = False


@dataclass
class _SpanResults:
    taps: list[TapResult] = field(default_factory=list)
    failing: list[FailingTap] = field(default_factory=list)
    chosen: list[list[int]] = field(default_factory=list)  # the experts that each router chose
    error_map: Any = None  # of its first failure


def _experts(dump: AlignedDump, run: Replay, unit: int | None = None) -> list[list[int]]:
    """Those that each router of a run chose, in one unit or in all."""
    choices = (x for name, x in run.choices.items() if unit in (None, dump.graph.table[name].unit))
    return [x.used[dump.frames["tokens"].real].unique().tolist() for x in choices if not x.of_keys]


def _judge_span(
    dump: AlignedDump, honest: Arithmetic, diagnoser: Diagnoser, units: range
) -> _SpanResults:
    found, judged = _SpanResults(), set(dump.graph.judged)
    runs = Runs(dump, honest, units.start, state_before(dump, units.start) or State())
    for index in units:
        runs.extend()
        for tap in (tap for tap in dump.graph.held_in[index] if tap in judged):
            result, outcome = judge_tap(runs, tap)
            found.taps.append(result)
            if outcome and result.status == "fail":
                if not diagnoser.distinct and isinstance(outcome.stage, Stage):
                    found.error_map = error_map(dump, tap, outcome.stage)
                found.failing.append(diagnoser.examine(runs, tap, outcome, result))
        found.chosen += _experts(dump, runs.golden, index)
    return found


def _sampled(dump: AlignedDump) -> tuple[int, int] | None:
    if dump.whole is dump:
        return None
    some, every = (int(x.frames["tokens"].real.sum()) for x in (dump, dump.whole))
    return some, every


def _judge_spans(
    dump: AlignedDump, honest: Arithmetic, diagnoser: Diagnoser, distributed: bool
) -> list[_SpanResults]:
    judge_span, spans = partial(_judge_span, dump, honest, diagnoser), dump.graph.spans()
    if distributed:
        return map_over_ranks(judge_span, spans)
    return [judge_span(units) for units in progress(spans, "judging")]


def _settled(verdicts: Sequence[OutputVerdict]) -> dict[str, TapResult]:
    """The taps that need no anchored run: decided outputs, and the routes that those followed."""
    found = {}
    for verdict in verdicts:
        graph, result = verdict.outputs.dump.graph, verdict.result
        if result.status != "inconclusive" or verdict.outputs.tap.kind == "scores":
            found[result.tap] = result
        in_layers = [tap for tap in graph.taps.values() if graph.units[tap.unit].kind == "layer"]
        if not verdict.outputs.anchored and all(tap.kind == "choice" for tap in in_layers):
            routes = (verdict.routes(tap) for tap in in_layers)
            found |= {route.tap: route for route in routes if route.status == "pass"}
    return found


def judge_dump(
    dump: AlignedDump,
    outputs: Sequence[Outputs],
    honest: Arithmetic,
    diagnose: bool,
    manner: Manner,
) -> Report:
    # In 16 bits, logits alone are judged as a distribution. In float32 each row can be, by itself.
    coarse = honest.dtypes["text"] == torch.bfloat16 or bool(honest.declared)
    verdicts = [OutputVerdict(x, honest) for x in outputs if coarse or x.tap.kind == "scores"]
    found = _settled(verdicts)
    graph = dump.graph.judging(lambda tap: tap.name not in found and tap.kind != "scores")
    # A rank knows only its own spans, so it cannot tell which failure is the first.
    diagnoser = Diagnoser(diagnose, manner.interactive and not manner.distributed)
    results = _judge_spans(replace(dump, graph=graph), honest, diagnoser, manner.distributed)
    found |= {tap.tap: tap for span in results for tap in span.taps}
    unclear = [x for x in outputs if found[x.tap.name].status == "inconclusive"]
    verdicts += [OutputVerdict(x, honest) for x in unclear if not coarse and x.tap.kind == "output"]
    verdicts = [
        x for x in verdicts if x.outputs in unclear or found[x.outputs.tap.name] == x.result
    ]
    found |= {x.outputs.tap.name: x.result for x in verdicts}
    taps = sorted(found.values(), key=lambda tap: dump.graph.order[tap.tap])
    if any(x.result.status == "pass" and not x.outputs.anchored for x in verdicts):
        taps = answered_by_outputs(taps)
    # A first tap that is a module's input starts the judging, if it cannot itself be judged.
    if (
        taps[0].status == "inconclusive"
        and dump.graph.table[taps[0].tap].kind == "input"
        and taps[1:]
    ):
        taps[0] = TapResult(name=taps[0].name, tap=taps[0].tap, status="given")
    if all(tap.status == "given" for tap in taps):
        raise InputError(
            "nothing to judge: its taps depend on inputs that it lacks. With attention residuals, "
            "a layer also reads the embedding and the layers that end each earlier block"
        )
    halves = {dump.graph.units[tap.unit].half for tap in dump.graph.judged}
    failures = distinct_failures(tap for span in results for tap in span.failing)
    wrong = (x for x in verdicts if x.result.status == "fail")
    failures += [x.failure(diagnoser.search and not failures) for x in wrong]
    chosen = [experts for span in results for experts in span.chosen]
    chosen = max([chosen, *(_experts(dump, x.outputs.golden_run) for x in verdicts)], key=len)
    exercised, idle = exercised_and_idle(
        dump.model.config, dump.whole.case, dump.graph.part.only, chosen, dump.graph.judged
    )
    doubts = filter(None, (x.doubt() for x in verdicts))
    return Report(
        taps=tuple(taps),
        precision={half: dtype_name(x) for half, x in honest.dtypes.items() if half in halves},
        declared=honest.declared,
        part=judged_part(dump, taps),
        explanations=failures[0].explanations if failures else (),
        pattern=failures[0].pattern if failures else (),
        error_map=next((span.error_map for span in results if span.failing), None),
        failures=tuple(sorted(failures, key=lambda failure: -failure.size)),
        sampled=_sampled(dump),
        diagnosed=diagnoser.search,
        doubt=overlooked(dump, taps, manner.partial) or next(doubts, None),
        tokens=tuple(x.evidence() for x in verdicts),
        exercised=exercised,
        idle=idle,
        unrecognised=unrecognised(dump.source, dump.graph.table),
        set_aside=dict(dump.source.set_aside),
    )
