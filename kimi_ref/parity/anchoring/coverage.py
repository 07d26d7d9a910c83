"""Which part of the model a verdict covers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.unrecognised import layer_number, unknown_names
from kimi_ref.parity.dumps.entry import HEAD_TAP
from kimi_ref.parity.dumps.inference import core_name
from kimi_ref.parity.dumps.names import BY_THE_MAP
from kimi_ref.parity.probes.idle import stops_short
from kimi_ref.parity.report.results import TapResult
from kimi_ref.parity.run.taps import Tap, Unit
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
    return ", ".join(_in_words(dump.graph.units[n] for n in units))


def _covered(dump: AlignedDump, results: Sequence[TapResult]) -> dict[str, bool]:
    """For each standard output that the inputs reach, whether a judged tap answers for it."""
    judged, case = {result.tap for result in results if result.status != "given"}, dump.case
    covered, table = dict[str, bool](), dump.graph.table
    answered = False  # walking backwards: whether the next tap that the dump holds was judged
    for tap in reversed(dump.graph.table.values()):
        if (
            tap.rows == "merged"
            and tap.name == dump.graph.units[tap.unit].output
            and not case.prompt
        ):
            answered = False  # the text did not use these features
        if tap.name in dump.graph.taps and (tap.carries_stream or tap.name.endswith("logprobs")):
            answered = tap.name in judged or (answered and tap.kind == "scores")
        reached = case.grids or dump.graph.units[tap.unit].half == "text"
        if tap.standard and tap.kind == "output" and reached:
            last = {f"{tap.name}.o_proj", f"{tap.name}.down_proj"}  # are their branch's output
            covered[tap.name] = answered or bool(last & judged)
    covered["logits"] = any(
        table[name].rows == "logits" and table[name].kind != "input" for name in judged
    )
    return covered


def _answered(dump: AlignedDump, results: Sequence[TapResult]) -> dict[int, list[bool]]:
    """For each unit that the inputs reach, whether each of its pieces was judged."""
    by_unit: dict[int, list[bool]] = {}
    for name, judged in _covered(dump, results).items():
        by_unit.setdefault(dump.graph.table[name].unit, []).append(judged)
    for result in results:  # a tap inside a branch answers for some of its unit
        if result.status != "given" and (unit := dump.graph.table[result.tap].unit) in by_unit:
            by_unit[unit].append(True)
    return by_unit


def judged_part(dump: AlignedDump, results: Sequence[TapResult]) -> str | None:
    """In words, what the judged taps answer for; None if that is all that the inputs reach."""
    by_unit = _answered(dump, results)
    if all(map(all, by_unit.values())) and dump.graph.part.whole:
        return None
    phrases: list[str] = []
    for _, group in groupby(sorted(by_unit), key=lambda n: dump.graph.units[n].kind):
        units = [n for n in group if any(by_unit[n])]
        phrases += _in_words(dump.graph.units[n] for n in units if all(by_unit[n]))
        partly = _in_words(dump.graph.units[n] for n in units if not all(by_unit[n]))
        phrases += (f"some of {words}" for words in partly)
    return ", ".join(phrases) or "the embedding"


def _rivals(dump: AlignedDump) -> Iterator[str]:
    """One tap under two names, with different values: only one of them was judged."""
    source, held = dump.source, {core_name(tap.name): tap.name for tap in dump.graph.judged}
    for name in unknown_names(source, dump.graph.table):
        tap = held.get(core_name(name))
        if not tap or source.shape(name)[-1:] != source.shape(tap)[-1:]:
            continue
        if not source[name].double().flatten().equal(source[tap].double().flatten()):
            yield (
                f"{source.spelling(name)} and {source.spelling(tap)} differ, and either may be "
                "the tap; set one aside with --names"
            )


def _unread(dump: AlignedDump, missed: Sequence[Tap], any_branch: bool) -> Iterator[str]:
    """Tensors that were not judged, and that look like a tap for which nothing answers."""
    source, cores = dump.source, {core_name(tap.name) for tap in missed}
    layered = [tap for tap in missed if dump.graph.units[tap.unit].kind in _NOUNS]
    numbers = {dump.graph.units[tap.unit].number for tap in layered}
    widths = {math.prod(tap.shape) for tap in missed}
    for name in unknown_names(source, dump.graph.table):
        shape, number = source.shape(name), layer_number(source.spelling(name))
        alike = any(w in shape or (len(shape) == 1 and shape[0] % w == 0) for w in widths)
        alike &= math.prod(shape) >= min(widths, default=0)
        if core_name(name) in cores or (alike and (number in (None, *numbers) or not any_branch)):
            yield source.spelling(name)
    for name, reason in source.set_aside.items():  # a map's are the user's choice, as a rule
        if core_name(name) in cores or layer_number(name) in numbers:
            yield from [name] if reason != BY_THE_MAP or not any_branch else []
        elif HEAD_TAP.fullmatch(core_name(name)) and "logits" in cores and reason != BY_THE_MAP:
            yield name


def _is_one_module(dump: AlignedDump) -> bool:
    """Whether the dump is a module's input and output, with no run around them."""
    first = next(iter(dump.graph.taps.values()))
    inside = all(f"{name}.".startswith(f"{first.module}.") for name in dump.graph.taps)
    ends = {first.module, f"{first.module}.topk_idx"} & dump.graph.taps.keys()
    return dump.incomplete and first.kind == "input" and inside and bool(ends)


def overlooked(dump: AlignedDump, results: Sequence[TapResult], partial: bool) -> str | None:
    """Why there can be no pass, although every tap that was judged may be right. `partial` says
    that the dump's taps are all that the user asks about."""
    wanted = {
        dump.graph.table[name]: judged
        for name, judged in _covered(dump, results).items()
        if dump.graph.part.holds(dump.graph.table[name].module)
    }
    missed = [tap for tap, judged in wanted.items() if not judged]
    reached = {
        dump.graph.units[tap.unit] for tap, judged in wanted.items() if judged and tap.is_branch
    }
    if rival := next(_rivals(dump), None):
        return rival
    if unread := next(_unread(dump, missed, bool(reached)), None):
        what = "some of the model was not judged" if reached else "no layer was judged"
        return f"{what}, and what may be its taps went unread, as {unread}; see --names"
    if partial or _is_one_module(dump):
        return None
    if stops_short(dump.whole.case, dump.graph.judged):
        return (
            "no tap depends on the last tokens; keep each sequence's last logits, or give --partial"
        )
    asked = [
        x
        for x in dump.graph.units
        if x.kind == "layer" and x.number in (dump.graph.part.layers or ())
    ]
    if absent := [unit for unit in asked if unit not in reached]:
        where = f" of {', '.join(_in_words(absent))}"
    elif reached:
        return None
    else:
        where = ""
    return (
        f"no tap answers for an attention or feed-forward branch{where}; add taps, or give "
        "--partial to ask about these alone"
    )
