"""Which part of the model a verdict covers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from kimi_ref.parity.judge.aligning import AlignedDump
from kimi_ref.parity.judge.unrecognised import is_numbered, unknown_names
from kimi_ref.parity.report.results import TapResult
from kimi_ref.parity.taps.table import Tap, Unit
from kimi_ref.weights.part import format_ranges

_NOUNS = {"block": "vision block", "layer": "layer"}
_LABELS = {
    "patch_embed": "the patch embedding",
    "projector": "the projector",
    "embedding": "the embedding",
    "head": "the head",
}


def _in_words(units: Iterable[Unit]) -> Iterator[str]:
    """As in "layers 0-3", then "the head"."""
    for kind, group in groupby(units, key=lambda unit: unit.kind):
        numbers = [unit.number for unit in group]
        plural = "s" * (len(numbers) > 1)
        yield _LABELS.get(kind) or f"{_NOUNS[kind]}{plural} {format_ranges(numbers)}"


def stretch_of(dump: AlignedDump, stage: Sequence[Tap]) -> str | None:
    """In words, all that a tap answers for, if that takes in branches of an earlier unit."""
    if not any(tap.is_branch and tap.unit < stage[-1].unit for tap in stage):
        return None
    units = sorted({tap.unit for tap in stage if tap.standard or tap is stage[-1]})
    return ", ".join(_in_words(dump.units[n] for n in units))


def _answered(dump: AlignedDump, results: Sequence[TapResult]) -> dict[int, list[bool]]:
    """For each unit that the inputs reach, whether each of its pieces was judged."""
    status, case = {result.tap: result.status for result in results}, dump.case
    covered: dict[str, bool] = {}
    answered = False  # walking backwards: whether the next tap that the dump holds was judged
    for tap in reversed(dump.table.values()):
        if tap.rows == "merged" and tap.name == dump.units[tap.unit].output and not case.prompt:
            answered = False  # the text did not use these features
        if tap.name in dump.taps and tap.kind in ("output", "input") and tap.rows != "ids":
            answered = status.get(tap.name, "given") != "given"
        alias = tap.name == "logits" and "logits" not in dump.taps
        if tap.standard and tap.kind == "output" and not alias:
            covered[tap.name] = answered
    head = dump.units[-1].paths[-1]
    covered["logits"] = any(
        status.get(n, "given") != "given" for n in ("logits", head, "language_model")
    )
    by_unit: dict[int, list[bool]] = {}
    for name, judged in covered.items():
        unit = dump.table[name].unit
        if case.grids or dump.units[unit].half == "text":
            by_unit.setdefault(unit, []).append(judged)
    for result in results:  # a tap inside a branch answers for some of its unit
        if result.status != "given" and (unit := dump.table[result.tap].unit) in by_unit:
            by_unit[unit].append(True)
    return by_unit


def judged_part(dump: AlignedDump, results: Sequence[TapResult]) -> str | None:
    """In words, what the judged taps answer for; None if that is all that the inputs reach."""
    by_unit = _answered(dump, results)
    if all(map(all, by_unit.values())) and dump.part.whole:
        return None
    phrases: list[str] = []
    for _, group in groupby(sorted(by_unit), key=lambda n: dump.units[n].kind):
        units = [n for n in group if any(by_unit[n])]
        phrases += _in_words(dump.units[n] for n in units if all(by_unit[n]))
        partly = _in_words(dump.units[n] for n in units if not all(by_unit[n]))
        phrases += (f"some of {words}" for words in partly)
    return ", ".join(phrases) or "the embedding"


def overlooked(dump: AlignedDump, results: Sequence[TapResult]) -> str | None:
    """Why there can be no pass, if no layer was judged while tensors like layers' went unread."""
    by_unit, config, source = _answered(dump, results), dump.model.config, dump.source
    shapes = {name: source.shape(name) for name in unknown_names(source, dump.table)}
    for kind, noun in _NOUNS.items():
        units = [n for n in by_unit if dump.units[n].kind == kind]
        units = [n for n in units if dump.part.holds(dump.units[n].paths[0])]
        if not units or any(any(by_unit[n]) for n in units):
            continue
        if kind == "block" and config.vision:
            width, rows = config.vision.width, dump.case.patches
        else:  # without its inputs, the text's length is unknown, and any will do
            width, rows = config.text.width, 1
        alike = [
            source.spelling(name)
            for name, shape in shapes.items()
            if math.prod(shape) >= rows * width
            and (width in shape or (len(shape) == 1 and shape[0] % width == 0))
        ]
        if kind == "layer" and dump.case.layout:
            alike += filter(is_numbered, source.set_aside)
        if alike:
            return f"no {noun} was judged, and what may be their taps went unread, as {alike[0]}"
    return None
