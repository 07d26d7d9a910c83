"""Adds the verdicts on a training step to the report on its forward pass."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from kimi_ref.parity.arithmetic.twins import Arithmetic
from kimi_ref.parity.diagnosis.failures import FailingTap, distinct_failures
from kimi_ref.parity.dtypes import parse_dtype
from kimi_ref.parity.dumps.training import AGAIN, FROZEN, GRAD, LOSS, NO_GRAD
from kimi_ref.parity.gradients.backward import parameters_in, starting_tap
from kimi_ref.parity.gradients.loss import Objective, objective_of
from kimi_ref.parity.gradients.naming import Namer
from kimi_ref.parity.gradients.spans import Span, spans_of
from kimi_ref.parity.gradients.step import NEVER_REACHED, Step
from kimi_ref.parity.gradients.verdicts import GradientCase, GradientVerdict, judge_gradient
from kimi_ref.parity.judge.choice_tests import ChoiceStage
from kimi_ref.parity.judge.rounding import MULTIPLE, rounding
from kimi_ref.parity.judge.stage import row_errors
from kimi_ref.parity.report import Failure, Report, TapResult
from kimi_ref.progress import progress

_OF_SERVING = ("the cache", "prefill in pieces")  # mechanisms that no training step has
_RECOMPUTED = "its recomputation in the backward pass gave another value"
_RANKS_DIFFER = "the ranks hold different gradients for it, so it was left out of their reduction"


def _in_backward_order(span: Span) -> list[str]:
    """A parameter follows the output of its module, or of the next one that has a tap."""
    step, graph = span.step, span.step.dump.graph
    taps = [x for n in span.units for x in graph.held_in[n] if x in graph.judged]
    done = span.later and starting_tap(step, span.later.units)
    taps = [x for x in (starting_tap(step, span.units), *taps) if x and x is not done]
    places = {x.name: float(graph.order[x.name]) for x in taps if x.name in span.golden.needed}
    for unit in span.units:
        place = graph.order[graph.units[unit].output or graph.units[unit].paths[0]] - 0.5
        for name in reversed(parameters_in(step, unit)):
            module = name.rpartition(".")[0]
            place = graph.order.get(f"{module}.input", graph.order.get(module, place + 0.5)) - 0.5
            updates = step.adapter.updates if step.adapter else {}
            pairs = (x.pair for member in step.members(name) for x in updates.get(member, ()))
            for own in {name: None} | {x: None for pair in pairs for x in reversed(pair.names)}:
                if any(map(step.is_judged, step.members(own))) and ".indexer." not in own:
                    places.setdefault(own, place)
    return sorted(places, key=lambda name: -places[name])


def _open_ties(span: Span) -> tuple[str, ...]:
    """Choices that the dump lacks, and that round-off may have made otherwise."""
    dump, found = span.step.dump, []
    for name, choice in span.golden.run.choices.items():
        if name not in dump.graph.taps:
            real, twin = dump.frames["tokens"].real, span.plain_twin.run.choices[name]
            margins = ChoiceStage(choice, [twin], real, span.honest.dtypes["text"], 0).margins
            found += [name] if (choice.lead <= MULTIPLE * margins)[real].any() else []
    return tuple(found)


def _judge_span(span: Span, ties: tuple[str, ...]) -> Iterator[GradientVerdict]:
    for name in _in_backward_order(span):
        if judged := judge_gradient(GradientCase(span, name)):
            if ties and judged.result.status == "fail" and not judged.missing:
                result = replace(judged.result, status="inconclusive", taps_to_add=ties)
                judged = replace(judged, result=result)
            yield judged


def _loss(objective: Objective, head: Span, balance: float) -> tuple[TapResult, Failure]:
    """Trainers differ on whether the loss that they report includes the routers'."""
    golden, theirs = head.golden.loss, objective.theirs / head.golden.scale
    noise = MULTIPLE * abs(head.plain_twin.loss - golden) / max(golden, 1e-30)
    budget = noise + MULTIPLE * rounding(head.honest.dtypes["text"])
    error = min(abs(theirs - x) for x in (golden, golden + balance)) / max(golden, 1e-30)
    result = TapResult(
        name=LOSS,
        tap=LOSS,
        status="pass" if error <= budget else "fail",
        error=error if error < torch.inf else torch.inf,
        budget=budget,
    )
    count = int((objective.targets >= 0).sum())
    said = f"it is {theirs:.6g}, and the mean over the {count:,} labelled tokens is {golden:.6g}"
    return result, Failure(name=LOSS, size=result.error, pattern=(said,))


def _repeated(step: Step, dtype: torch.dtype) -> Iterator[tuple[TapResult, Failure]]:
    """Kernels need not give the same bits twice, so a value may differ by its rounding."""
    for name, first, second in step.second_values():
        budget = 2 * MULTIPLE * rounding(dtype) * first.is_floating_point()
        if not budget:  # a choice is a set
            first, second = first.sort().values + 1, second.sort().values + 1
        errors = row_errors(second.double(), first.double())[(first != second).any(1)]
        if (errors > budget).any() and first.isfinite().all():
            error, why = float(errors.max()), _RANKS_DIFFER if GRAD + AGAIN in name else _RECOMPUTED
            result = TapResult(name=name, tap=name, status="fail", error=error, budget=budget)
            yield result, Failure(name=name, size=error, pattern=(why,))


def _parameters(step: Step) -> Iterator[list[str]]:
    """Those that the loss reaches, for each unit that runs."""
    graph = step.dump.graph
    for unit in filter(graph.runs, range(len(graph.units))):
        yield [name for name in parameters_in(step, unit) if not NEVER_REACHED.search(name)]


def _unmentioned(step: Step, whole: bool) -> Iterator[str]:
    """Parameters that may be frozen, or may have lost their gradient: the dump does not say.
    A dump of some layers answers only for those in which it has a gradient."""
    for names in _parameters(step):
        if whole or any(step.is_judged(member) for x in names for member in step.members(x)):
            yield from (x for x in names if not any(map(step.state, step.members(x))))


def _judged_part(step: Step, results: list[TapResult]) -> str | None:
    names = [name for unit in _parameters(step) for name in unit]
    given = {x.tap for x in results if x.status == "given"}
    known = sum(any(map(step.state, step.members(x))) and x + GRAD not in given for x in names)
    return f"the gradients of {known} of {len(names)} parameters" if known < len(names) else None


def _doubt(step: Step, results: list[TapResult], whole: bool, partial: bool) -> str | None:
    judged = {x.tap for x in results if x.status != "given"}
    if step.unread:
        return f"{step.unread[0]} is the gradient of no parameter of this model"
    if not (judged if partial else any(name + GRAD in judged for name in step.shapes)):
        return "no parameter has a gradient to judge; give --partial to ask about the taps' alone"
    if not partial and (name := next(_unmentioned(step, whole), None)):
        return (
            f"the dump has no {name}{GRAD}, nor {FROZEN} or {NO_GRAD} in its place to say why; "
            "give --partial to ask about the gradients that it has"
        )
    if noisy := [x.name for x in results if x.status == "inconclusive" and not x.taps_to_add]:
        return f"the round-off of {noisy[0]} is too large, or too uncertain, for a verdict"
    return None


def with_gradients(
    report: Report, step: Step, declared: Mapping[str, float], diagnose: bool, partial: bool
) -> Report:
    frozen = [x for x in step.shapes if all(step.state(m) == FROZEN for m in step.members(x))]
    idle = tuple(x for x in report.idle if not x.startswith(_OF_SERVING))
    report = replace(report, frozen=tuple(frozen), idle=idle)
    if report.verdict == "fail":
        return replace(report, doubt=report.doubt or "the gradients wait for a right forward pass")
    dtypes = {half: parse_dtype(name) for half, name in report.precision.items()}
    dtypes = dict.fromkeys(("vision", "text"), next(iter(dtypes.values()))) | dtypes
    honest, config = Arithmetic(dtypes, report.declared), step.dump.model.config
    objective = objective_of(step.dump.case, step.entries, config.text.vocab_size, declared)
    namer, results, failing = Namer(diagnose), list[TapResult](), list[FailingTap]()
    head, balance, ties = None, 0.0, tuple[str, ...]()
    for span in progress(spans_of(step, honest, objective), "judging gradients"):
        ties = _open_ties(span) + (() if span.is_anchored and not config.text.block_size else ties)
        judged = list(_judge_span(span, ties))
        results += [x.result for x in judged]
        failing += namer.failures(span, judged)
        head, balance = head or span, balance + span.golden.balance
    first = list(_repeated(step, min(dtypes.values(), key=lambda dtype: dtype.itemsize)))
    if head and head.objective:
        first.append(_loss(head.objective, head, balance))
    # A wrong loss is named by what it does to the head's gradients.
    of_loss = {x.name for x, _ in objective.mistaken()} if objective else set()
    named = failing[0].failure.explanations if failing and failing[0].mistake in of_loss else ()
    earlier = (
        FailingTap(replace(x, explanations=named) if x.name == LOSS else x, x.pattern[0])
        for result, x in first
        if result.status == "fail"
    )
    failures = distinct_failures([*earlier, *failing])
    return replace(
        report,
        taps=(*report.taps, *(result for result, _ in first), *results),
        part=" and ".join(filter(None, (report.part, _judged_part(step, results)))) or None,
        explanations=failures[0].explanations if failures else (),
        pattern=failures[0].pattern if failures else report.pattern,
        failures=tuple(sorted(failures, key=lambda failure: -failure.size)),
        doubt=report.doubt or _doubt(step, results, report.part is None, partial),
    )
