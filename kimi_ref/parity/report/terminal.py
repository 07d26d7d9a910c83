"""A report as text: the verdict first, then why, then every tap."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from statistics import median
from typing import Any

from kimi_ref.errors import printable
from kimi_ref.parity.report.results import FAR, Failure, Findings, TapResult, TokenErrors
from kimi_ref.weights.part import format_ranges

MARKS = {"pass": "ok", "fail": "FAIL", "inconclusive": "unclear", "given": "given"}
LISTED = 8  # lines of one kind, after which the rest are counted
# The tests whose reach a pass states, and what each would have seen.
SEEN = {
    "row": "any row",
    "typical row": "a typical row",
    "whole tap gain": "a stage's gain",
    "head gain": "a typical head",
    "expert gain": "a typical expert",
    "softmax scale gain": "the softmax scale",
    "head's decay gain": "a typical KDA head's decay",
    "gradient's whole tap gain": "a gradient's gain",
    "gradient's expert gain": "a typical expert's gradient",
}


_NUMBERED = re.compile(r"(.*?\.)(\d{1,9})(\..*|)")


def _without_number(name: str) -> tuple[str, str]:
    """What stands before and after a name's first number."""
    return (match[1], match[3]) if (match := _NUMBERED.fullmatch(name)) else (name, "")


def grouped(names: Iterable[str]) -> list[str]:
    """Names that differ only in their first number, as one: `layers.{0-3}.mlp`."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for name in names:
        match = _NUMBERED.fullmatch(name)
        numbers.setdefault(_without_number(name), []).extend([int(match[2])] if match else [])
    return [
        before + (f"{{{format_ranges(found)}}}" if len(found) > 1 else format_ranges(found)) + after
        for (before, after), found in numbers.items()
    ]


def _joined(names: Iterable[str]) -> str:
    groups = grouped(names)
    return ", ".join(groups[:4]) + (", ..." if len(groups) > 4 else "")


def _where(report: Findings, name: str | None) -> str:
    stretch = next((tap.stretch for tap in report.taps if tap.name == name), None)
    return f"{name}, which answers for {stretch}" if stretch else str(name)


def headline(report: Findings) -> str:
    part = f" (only part of the model was judged: {report.part})" if report.part else ""
    if report.sampled:
        part += " (sampled: {:,} of {:,} tokens)".format(*report.sampled)
    if report.verdict == "fail":
        return f"FAIL at {_where(report, report.first_failure)}{part}"
    if report.verdict == "inconclusive":
        precision = " and ".join(dict.fromkeys(report.precision.values()))
        return f"INCONCLUSIVE: {report.doubt or f'the taps are too sparse for {precision}'}{part}"
    judged = sum(tap.status == "pass" for tap in report.taps)
    unread = {"not recognised": len(report.unrecognised), "set aside": len(report.set_aside)}
    return (
        f"PASS{part}: {judged} tap{'s' * (judged != 1)} within budget, "
        f"the largest budget being {report.largest_budget:.1e}"
    ) + "".join(f"; {count} {what}" for what, count in unread.items() if count)


def _error(tap: TapResult) -> Iterator[str]:
    worst = tap.worst
    if tap.budget and tap.error > tap.budget:
        rows = f", in {tap.rows_over} of {tap.rows} rows" if tap.rows else ""
        yield f"{tap.error:.1e} against a budget of {tap.budget:.1e}{rows}"
    elif worst.test.startswith("whitened"):
        yield f"{worst.where} is off by {worst.error:.3g} times its channels' own round-off"
    elif "far " in worst.test:
        yield f"{worst.error:.0f} are far off in {worst.where}; chance allows {worst.budget:.0f}"
    elif worst.test.startswith("median ") and worst.test != "median row":
        yield f"the median of {worst.where} is off by {worst.error:.1e}, against {worst.budget:.1e}"
    elif worst.test == "one-way flips":
        yield f"{worst.where}, in {worst.error:.0%} of the rows; chance allows {worst.budget:.0%}"
    elif worst.budget:
        what = f"the gain of {worst.where}" if worst.test.endswith("gain") else worst.where
        yield f"{what} is off by {worst.error:.1e}, against a budget of {worst.budget:.1e}"


def located(tap: TapResult) -> str:
    """A failing tap in one line, before there is a report."""
    return ": ".join([f"FAIL at {tap.name}", *_error(tap)])


def _failure(report: Findings, failure: Failure) -> Iterator[tuple[str, str]]:
    if len(report.failures) > 1:
        yield "Largest" if failure is report.failures[0] else "Next", _where(report, failure.name)
    tap = next(tap for tap in report.taps if tap.name == failure.name)
    yield from (("Error", line) for line in _error(tap))
    for explanation in failure.explanations:
        yield "Diagnosis", explanation.name
        yield "Fix", explanation.fix
    if report.diagnosed and not failure.explanations and tap.budget_used:
        yield "Diagnosis", "no known mistake reproduces it"
    yield from (("Pattern", line) for line in failure.pattern)
    if failure.passes_with:
        yield "If meant", f"it would pass with {' or '.join(failure.passes_with)}"
    if failure.other_weights:
        yield (
            "If meant",
            "give requantised weights with --weights, or tuned ones as the source",
        )
    if failure.also:
        yield "Also wrong", _joined(failure.also)


def _percent(x: float) -> str:
    return f"{100 * x:.2g}%" if x < 0.995 else f"{x:.0%}"


def _unread(report: Findings) -> Iterator[tuple[str, str]]:
    unknown = report.unrecognised
    nearest = {name: f" (nearest: {', '.join(near)})" for name, near in unknown.items() if near}
    # A range of names is shown with the suggestions for its first.
    firsts = {_without_number(name): name for name in reversed(unknown)}
    groups = zip(grouped(unknown), dict.fromkeys(map(_without_number, unknown)), strict=True)
    lines = [names + nearest.get(firsts[key], "") for names, key in groups]
    yield from (("Not a tap", line) for line in lines[:LISTED])
    if len(lines) > LISTED:
        yield "Not a tap", f"... {len(unknown)} in all, which --json lists"
    for reason in dict.fromkeys(report.set_aside.values()):
        names = [name for name, why in report.set_aside.items() if why == reason]
        yield "Set aside", f"{len(names)} ({reason}): {_joined(names)}"


def _reach(report: Findings, tokens: TokenErrors) -> str:
    tests = {x.test: x for tap in report.taps if tap.tap == tokens.tap for x in tap.tests}
    far = f"any one token by {2 * tests['lone token'].budget:.2g}{tokens.unit}"
    if "median token" not in tests:
        return f"a fault that moves {far}"
    size, noise = tests["median token"].budget, max(median(tokens.twins[0]), tokens.floor)
    counts = {times: int(tests[f"{how} tokens"].budget) + 1 for how, times in FAR.items()}
    few = "; ".join(f"{count} tokens by {times * size:.2g}" for times, count in counts.items())
    return (
        f"a fault that moves the median of {len(tokens.errors):,} tokens by {2 * size:.2g}"
        f"{tokens.unit} (round-off moves it by {noise:.2g}); {few}; or {far}"
    )


def _findings(report: Findings) -> Iterator[tuple[str, str]]:
    for n, failure in enumerate(report.failures):
        if n < LISTED or failure.name == report.first_failure:
            yield from _failure(report, failure)
    if len(report.failures) > LISTED:
        yield "Next", f"... {len(report.failures)} failures in all, which --json lists"
    if report.verdict == "fail" and report.doubt:
        yield "In doubt", report.doubt
    if report.verdict == "pass":
        seen = report.sensitivity
        if sizes := [f"{SEEN[test]} by {_percent(seen[test])}" for test in SEEN if test in seen]:
            yield "Finds", "a fault that moves " + "; ".join(sizes)
        yield from (("Finds", _reach(report, tokens)) for tokens in report.tokens)
    if suspects := [tensor for tensor in report.weights if tensor["suspect"]]:
        first = suspects[0]
        yield "Weights", f"{len(suspects)} of {len(report.weights)} are not the source's"
        yield "Weights", f"{first['name']}: {first['note']}"
    elif report.weights:
        furthest = max(tensor["distance"] for tensor in report.weights)
        yield (
            "Weights",
            f"judged on the port's own, which are within {furthest:.1e} of the source's",
        )
    if report.verdict == "inconclusive" or (report.tokens and not report.explanations):
        yield from (("Add taps", names) for names in grouped(report.taps_to_add))
    precision = ", ".join(f"{half} {name}" for half, name in report.precision.items())
    if precision:
        yield "Precision", ", ".join([precision, *report.declared])
    if report.frozen:
        yield "Frozen", f"{len(report.frozen):,} parameters: {_joined(report.frozen)}"
    if report.flips:
        yield "Flips", f"{report.flips} choices differ within round-off, and were followed"
    if report.idle:
        yield "Left idle", "; ".join(report.idle)
    yield from _unread(report)


def summary(report: Findings) -> Iterator[tuple[str, str]]:
    """What follows the headline, as lines with a label on the first of each kind."""
    for label, lines in groupby(_findings(report), key=lambda line: line[0]):
        yield from ((label * (n == 0), text) for n, (_, text) in enumerate(lines))


def figures_of(tap: TapResult) -> tuple[str, str, str]:
    """Its error, its budget and the share of that used."""
    if not tap.budget:
        return "", "", ""
    used = format(tap.budget_used, ".2f" if tap.budget_used < 1000 else ".0e")
    return f"{tap.error:.1e}", f"{tap.budget:.1e}", used


def by_suspicion(report: Findings) -> list[dict[str, Any]]:
    return sorted(report.weights, key=lambda w: (not w["suspect"], -w["distance"]))


def _weights(report: Findings) -> Iterator[str]:
    yield f"{'weight':8}{'distance':>9}"
    for tensor in by_suspicion(report)[:12]:
        mark, note = "SUSPECT" if tensor["suspect"] else "ok", tensor["note"] or ""
        yield f"{mark:8}{tensor['distance']:9.1e}  {tensor['name']}  {note}".rstrip()
    if len(report.weights) > 12:
        yield f"... and {len(report.weights) - 12} more, which --json lists"


def render(report: Findings, table: bool = True) -> str:
    lines = [headline(report)]
    lines += [f"  {label and label + ':':12}{text}" for label, text in summary(report)]
    if table:
        lines += ["", f"{'':8}{'error':>9}{'budget':>9}{'used':>7}  tap"]
        for tap in report.taps:
            figures = "{:>9}{:>9}{:>7}".format(*figures_of(tap))
            flips = f"  ({tap.flips} flipped)" if tap.flips else ""
            lines.append(f"{MARKS[tap.status]:8}{figures}  {tap.name}{flips}")
        lines += ["", *_weights(report)] if report.weights else []
    return "\n".join(map(printable, lines))
