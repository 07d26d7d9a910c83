"""One pass over a dump in one assumed arithmetic: every tap judged, every failure diagnosed."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from kimi_ref.errors import InputError
from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.coverage import judged_part, overlooked
from kimi_ref.parity.anchoring.ranks import map_over_ranks
from kimi_ref.parity.anchoring.replay import state_before
from kimi_ref.parity.anchoring.runs import Runs
from kimi_ref.parity.anchoring.unrecognised import unrecognised
from kimi_ref.parity.anchoring.verdicts import judge_tap
from kimi_ref.parity.arithmetic.twins import Arithmetic
from kimi_ref.parity.diagnosis.failures import Diagnoser, FailingTap, distinct_failures
from kimi_ref.parity.diagnosis.patterns import error_map
from kimi_ref.parity.dtypes import dtype_name
from kimi_ref.parity.judge.stage import Stage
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


def _judge_span(
    dump: AlignedDump, honest: Arithmetic, diagnoser: Diagnoser, units: range
) -> _SpanResults:
    found = _SpanResults()
    runs = Runs(dump, honest, units.start, state_before(dump, units.start) or State())
    for index in units:
        runs.extend()
        for tap in (tap for tap in dump.graph.held_in[index] if dump.graph.part.holds(tap.module)):
            result, outcome = judge_tap(runs, tap)
            found.taps.append(result)
            if outcome and result.status == "fail":
                if not diagnoser.distinct and isinstance(outcome.stage, Stage):
                    found.error_map = error_map(dump, tap, outcome.stage)
                found.failing.append(diagnoser.examine(runs, tap, outcome, result))
        for tap in dump.graph.choices_in[index]:
            if (choice := runs.golden.choices.get(tap.name)) and not choice.of_keys:
                found.chosen.append(choice.used[dump.frame(tap).real].unique().tolist())
    return found


def _sampled(dump: AlignedDump) -> tuple[int, int] | None:
    if dump.whole is dump:
        return None
    some, every = (int(x.frames["tokens"].real.sum()) for x in (dump, dump.whole))
    return some, every


def judge_dump(dump: AlignedDump, honest: Arithmetic, diagnose: bool, manner: Manner) -> Report:
    # A rank knows only its own spans, so it cannot tell which failure is the first.
    spans, diagnoser = (
        dump.graph.spans(),
        Diagnoser(diagnose, manner.interactive and not manner.distributed),
    )
    judge_span = partial(_judge_span, dump, honest, diagnoser)
    if manner.distributed:
        results = map_over_ranks(judge_span, spans)
    else:
        results = [judge_span(units) for units in progress(spans, "judging")]
    taps = [tap for span in results for tap in span.taps]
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
    chosen = [experts for span in results for experts in span.chosen]
    exercised, idle = exercised_and_idle(
        dump.model.config, dump.whole.case, dump.graph.part.only, chosen, dump.graph.judged
    )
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
        doubt=overlooked(dump, taps, manner.partial),
        exercised=exercised,
        idle=idle,
        unrecognised=unrecognised(dump.source, dump.graph.table),
        set_aside=dict(dump.source.set_aside),
    )
