"""What a verdict does not cover: parts that were not judged, and mechanisms left idle."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kimi_ref.config import Config, TextConfig
from kimi_ref.parity.evidence import Evidence
from kimi_ref.parity.inputs import Case
from kimi_ref.parity.report import TapResult
from kimi_ref.text.rope import rope_frequencies
from kimi_ref.weights.part import format_ranges

KERNEL_CHUNK = 64  # the chunk of fla's KDA kernels, and of most ports


def yarn_reach(config: TextConfig) -> int:
    """The distance over which YaRN changes some pair's angle by half a radian; 0 without YaRN."""
    if not (rope := config.mla.rope) or not rope.yarn or not config.mla.rope_dim:
        return 0
    scaled, plain = (
        rope_frequencies(config.mla.rope_dim, r) for r in (rope, replace(rope, yarn=None))
    )
    shift = float((plain - scaled).abs().max())
    return math.ceil(0.5 / shift) if shift else 0


def _idle_vision(config: Config, case: Case) -> Iterator[str]:
    if not (vision := config.vision):
        return
    if not case.grids:
        yield "the vision tower (no media)"
        return
    if all((h, w) == vision.table_size for _, h, w in case.grids):
        yield "position-table resampling (only the table's own grid)"
    if all(h == w for _, h, w in case.grids):
        yield "rows against columns (only square grids)"
    if vision.max_frames > 1 and all(t == 1 for t, _, _ in case.grids):
        yield "time embedding and frame pooling (no clip)"
    if len({t * h * w for t, h, w in case.grids}) == 1:
        yield "item boundaries (no two items of different sizes)"


def _idle_text(text: TextConfig, case: Case) -> Iterator[str]:
    if not (layout := case.layout):
        return
    numbers = range(int(layout.sequences.max()) + 1)
    longest = max(int((layout.sequences == n).sum(1).max()) for n in numbers)
    if longest == 1:
        yield "attention between tokens (one token)"
    if text.kda_layers and longest <= KERNEL_CHUNK:
        yield f"KDA's state across chunks (no more than {KERNEL_CHUNK} tokens)"
    if text.indexer and longest <= text.indexer.top_k:
        yield f"key selection (no more than {text.indexer.top_k} tokens)"
    if int(layout.positions.max()) < (reach := yarn_reach(text)):
        yield f"YaRN's frequencies (no more than {reach} positions)"
    if len(case.steps) == 1:
        yield "the cache (no decode steps)"
    if len(layout.real) == 1 and len(numbers) == 1:
        yield "batching (one sequence)"
    if layout.real.all() and layout.cu_seqlens is None:
        yield "padding and packing"


def idle_mechanisms(evidence: Evidence, experts_reached: Sequence[float]) -> tuple[str, ...]:
    config, case, only = evidence.model.config, evidence.case, evidence.part.only
    idle = [] if only == "text" else list(_idle_vision(config, case))
    idle += [] if only == "vision" else _idle_text(config.text, case)
    if experts_reached and (share := 1 - sum(experts_reached) / len(experts_reached)) > 0.1:
        idle.append(f"{share:.0%} of the experts (never chosen)")
    return tuple(idle)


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
