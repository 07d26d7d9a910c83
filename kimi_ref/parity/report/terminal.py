"""A report as text: the verdict first, then why, then every tap."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from kimi_ref.errors import printable
from kimi_ref.parity.report.results import Findings, TapResult
from kimi_ref.weights.part import format_ranges

MARKS = {"pass": "ok", "fail": "FAIL", "inconclusive": "unclear", "given": "given"}


def grouped(names: Iterable[str]) -> list[str]:
    """Names that differ only in their first number, as one: `layers.{0-3}.mlp`."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for name in names:
        match = re.fullmatch(r"(.*?\.)(\d{1,9})(\..*|)", name)
        key = (match[1], match[3]) if match else (name, "")
        numbers.setdefault(key, []).extend([int(match[2])] if match else [])
    return [
        before + (f"{{{format_ranges(found)}}}" if len(found) > 1 else format_ranges(found)) + after
        for (before, after), found in numbers.items()
    ]


def headline(report: Findings) -> str:
    part = f" (only part of the model was judged: {report.part})" if report.part else ""
    if report.verdict == "fail":
        return f"FAIL at {report.first_failure}{part}"
    if report.verdict == "inconclusive":
        precision = " and ".join(dict.fromkeys(report.precision.values()))
        return f"INCONCLUSIVE: the taps are too sparse for {precision}{part}"
    judged = sum(tap.status == "pass" for tap in report.taps)
    unread = f"; {len(report.unrecognised)} not recognised" if report.unrecognised else ""
    return (
        f"PASS{part}: {judged} tap{'s' * (judged != 1)} within budget, "
        f"the largest budget being {report.largest_budget:.1e}{unread}"
    )


def _failure(tap: TapResult) -> Iterator[str]:
    if not tap.budget:
        return
    if tap.rows_over or not tap.typical_budget:
        rows = f", in {tap.rows_over} of {tap.rows} rows" if tap.rows else ""
        yield f"{tap.error:.1e} against a budget of {tap.budget:.1e}{rows}"
    else:
        yield f"the median row's error is {tap.typical_error:.1e}, against {tap.typical_budget:.1e}"


def _findings(report: Findings) -> Iterator[tuple[str, str]]:
    if failed := [tap for tap in report.taps if tap.status == "fail"]:
        yield from (("Error", line) for line in _failure(failed[0]))
    for explanation in report.explanations:
        yield "Diagnosis", explanation.name
        yield "Fix", explanation.fix
    if failed and not report.explanations:
        yield "Diagnosis", "no known mistake reproduces it"
    yield from (("Pattern", line) for line in report.pattern)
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
    if len(failed) > 1:
        later = grouped(tap.name for tap in failed[1:])
        yield "Also wrong", ", ".join(later[:4]) + (", ..." if len(later) > 4 else "")
    if report.verdict == "inconclusive":
        yield from (("Add taps", names) for names in grouped(report.taps_to_add))
    precision = ", ".join(f"{half} {name}" for half, name in report.precision.items())
    if precision:
        yield "Precision", ", ".join([precision, *report.declared])
    if report.flips:
        yield "Flips", f"{report.flips} choices differ within round-off, and were followed"
    if report.idle:
        yield "Left idle", "; ".join(report.idle)
    for name, nearest in report.unrecognised.items():
        yield "Not a tap", name + (f" (nearest: {', '.join(nearest)})" if nearest else "")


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
