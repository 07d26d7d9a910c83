"""Which part of the model a verdict covers."""

from collections.abc import Sequence

from kimi_ref.parity.judge.evidence import Evidence
from kimi_ref.parity.report import TapResult
from kimi_ref.weights.part import format_ranges


def judged_part(evidence: Evidence, results: Sequence[TapResult]) -> str | None:
    """In words, what the judged taps answer for; None if that is all that the inputs reach."""
    status, case = {result.tap: result.status for result in results}, evidence.case
    covered: dict[str, bool] = {}
    answered = False  # walking backwards: whether the next tap that the dump holds was judged
    for tap in reversed(evidence.table.values()):
        if tap.rows == "merged" and tap.name == evidence.units[tap.unit].output and not case.prompt:
            answered = False  # the text did not use these features
        if tap.name in evidence.taps and tap.kind in ("output", "input") and tap.rows != "ids":
            answered = status.get(tap.name, "given") != "given"
        alias = tap.name == "logits" and "logits" not in evidence.taps
        if tap.standard and tap.kind == "output" and not alias:
            covered[tap.name] = answered
    head = evidence.units[-1].paths[-1]
    covered["logits"] = any(
        status.get(n, "given") != "given" for n in ("logits", head, "language_model")
    )
    by_unit: dict[int, list[bool]] = {}
    for name, judged in covered.items():
        unit = evidence.table[name].unit
        if case.grids or evidence.units[unit].half == "text":
            by_unit.setdefault(unit, []).append(judged)
    if all(all(flags) for flags in by_unit.values()) and evidence.part.whole:
        return None
    for result in results:  # a tap inside a branch answers for some of its unit
        if result.status != "given" and (unit := evidence.table[result.tap].unit) in by_unit:
            by_unit[unit].append(True)

    phrases = []
    labels = {
        "patch_embed": "the patch embedding",
        "projector": "the projector",
        "head": "the head",
    }
    for kind in ("patch_embed", "block", "projector", "layer", "head"):
        units = {n: flags for n, flags in by_unit.items() if evidence.units[n].kind == kind}
        whole = [n for n, flags in units.items() if all(flags)]
        partly = [n for n, flags in units.items() if any(flags) and not all(flags)]
        for prefix, chosen in (("", whole), ("some of ", partly)):
            numbers = format_ranges(evidence.units[n].number for n in chosen)
            noun = ("vision block" if kind == "block" else "layer") + "s" * (len(chosen) > 1)
            phrases += [prefix + labels.get(kind, f"{noun} {numbers}")] if chosen else []
    return ", ".join(phrases) or "the embedding"
