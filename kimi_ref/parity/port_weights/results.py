"""What `compare` found, grouped so that half a million tensors fit on a screen."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Any, NamedTuple

from kimi_ref.errors import printable
from kimi_ref.parity.port_weights.compare import Judged
from kimi_ref.parity.port_weights.cost import Cost, StageCost
from kimi_ref.parity.port_weights.faults import SIXTEEN_BITS, UNEXPLAINED
from kimi_ref.weights.part import format_ranges
from kimi_ref.weights.patterns import group_names

PATTERNS_SHOWN, STAGES_SHOWN = 6, 8  # in the terminal


class Finding(NamedTuple):
    """Tensors with one kind of fault."""

    kind: str
    tensors: int
    patterns: tuple[str, ...]  # such as layers.{1-60}.mlp.experts.{0-383}.up_proj.weight
    worst: str  # the one that is furthest from the source
    note: str  # on that one


class FormatSummary(NamedTuple):
    """Sound tensors in one format."""

    format: str
    tensors: int
    patterns: tuple[str, ...]
    median: float  # distance
    largest: float
    expected: float | None  # the median of what the format should cost; None for plain floats


def patterns_of(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(pattern for pattern, _ in group_names(names))


def _finding(kind: str, members: list[Judged]) -> Finding:
    worst, patterns = max(members, key=lambda m: m.distance), patterns_of(m.name for m in members)
    return Finding(
        kind, len(members), patterns, worst.name, worst.fault.note if worst.fault else ""
    )


def _summary(name: str, members: list[Judged]) -> FormatSummary:
    distances, patterns = [m.distance for m in members], patterns_of(m.name for m in members)
    costs = [member.expected for member in members if member.expected is not None]
    expected = median(costs) if costs else None
    return FormatSummary(name, len(members), patterns, median(distances), max(distances), expected)


@dataclass(frozen=True, repr=False)
class Results:
    weights: tuple[Judged, ...]
    config_changes: tuple[str, ...]  # fields of the other's config that select other maths
    absent: tuple[str, ...]  # the source's weights that a subset or a text-only copy leaves out
    foreign: tuple[str, ...]  # the other's tensors that have no place in the model
    declarations: tuple[str, ...]  # the quantised arithmetic that its config asks of an engine
    cost: Cost | None
    not_given: tuple[str, ...] = ()  # such as "the config", where the weights come without one
    reordered: tuple[str, ...] = ()  # weights whose experts or neurons are in another order
    update_kept: float | None = None  # the share of the source's adapter that the other holds
    # Each pruned MoE -> the source's experts that it lacks.
    removed: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        if self.config_changes or any(finding.kind != UNEXPLAINED for finding in self.findings):
            return "suspect"
        return "inconclusive" if self.findings else "sound"

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """The commonest first."""
        groups = defaultdict(list)
        for weight in self.weights:
            if weight.fault:
                groups[weight.fault.kind].append(weight)
        found = (_finding(*group) for group in groups.items())
        return tuple(sorted(found, key=lambda finding: -finding.tensors))

    @cached_property
    def formats(self) -> tuple[FormatSummary, ...]:
        """The coarsest first."""
        groups = defaultdict(list)
        for weight in self.weights:
            if weight.stored_as and not weight.fault:
                decoded = weight.expected is None and weight.distance > SIXTEEN_BITS
                groups[
                    f"unknown, decoded to {weight.stored_as}" if decoded else weight.stored_as
                ].append(weight)
        found = (_summary(*group) for group in groups.items())
        return tuple(sorted(found, key=lambda summary: -summary.median))

    @property
    def folded(self) -> tuple[str, ...]:
        """The sound weights that have traded scales with a neighbour."""
        return tuple(w.name for w in self.weights if w.folded_with and not w.fault)

    @property
    def not_compared(self) -> tuple[str, ...]:
        counts = {"absent": len(self.absent), "foreign": len(self.foreign)}
        tensors = (f"{n:,} {kind} tensor{'s' * (n > 1)}" for kind, n in counts.items() if n)
        return *tensors, *self.not_given

    def to_dict(self) -> dict[str, Any]:
        cost = self.cost
        return {
            "verdict": self.verdict,
            "findings": [finding._asdict() for finding in self.findings],
            "config_changes": self.config_changes,
            "not_compared": self.not_compared,
            "formats": [summary._asdict() for summary in self.formats],
            "folded": patterns_of(self.folded),
            "reordered": patterns_of(self.reordered),
            "removed": self.removed,
            "update_kept": self.update_kept,
            "absent": patterns_of(self.absent),
            "foreign": patterns_of(self.foreign),
            "declarations": self.declarations,
            "cost": cost
            and {
                "stages": [stage._asdict() for stage in cost.stages],
                "tokens": cost.tokens,
                "other": cost.other and cost.other._asdict(),
                "bfloat16": cost.bfloat16 and cost.bfloat16._asdict(),
            },
            "weights": [weight.result().entry() for weight in self.weights],
        }


def headline(results: Results) -> str:
    left_out = ", ".join(results.not_compared)
    return _verdict_line(results) + f". Not compared: {left_out}" * bool(left_out)


def _verdict_line(results: Results) -> str:
    count, unsure = len(results.weights), sum(f.tensors for f in results.findings)
    if suspects := sum(f.tensors for f in results.findings if f.kind != UNEXPLAINED):
        return f"SUSPECT: {suspects:,} of {count:,} weights differ by more than rounding explains"
    if results.config_changes:
        return "SUSPECT: no weight is suspect, but the config is not the source's"
    if unsure:
        return (
            f"INCONCLUSIVE: only an unknown quantiser could explain {unsure:,} of {count:,} weights"
        )
    removed = sum(map(len, results.removed.values()))
    pruned = f", but {removed:,} experts were removed" * bool(removed)
    return f"SOUND: all {count:,} weights are the source's, to within rounding{pruned}"


def _some(patterns: tuple[str, ...]) -> list[str]:
    more = len(patterns) - PATTERNS_SHOWN
    return [*patterns[:PATTERNS_SHOWN], *[f"... and {more:,} more patterns"] * (more > 0)]


def remarks(results: Results) -> Iterator[tuple[str, str]]:
    """Labelled lines, for the terminal and the page alike."""
    yield from (("Config", change) for change in results.config_changes)
    for label, names, what in [
        ("Folded", results.folded, "have traded scales in a way that keeps the function"),
        ("Reordered", results.reordered, "were matched to the source's in another order"),
        ("Absent", results.absent, "of the source's are not there, and were not compared"),
        ("Foreign", results.foreign, "have no place in the model, and were not compared"),
    ]:
        if names:
            yield label, f"{len(names):,} tensors {what}, such as {patterns_of(names)[0]}"
    for name, experts in list(results.removed.items())[:PATTERNS_SHOWN]:
        yield "Removed", f"{len(experts):,} experts of {name}: {format_ranges(experts):.200}"
    if results.update_kept is not None:
        yield "Adapter", f"{results.update_kept:.0%} of its update survived the merge"
    if results.declarations:
        asked = ", ".join(results.declarations)
        yield "Engine", f"its config also asks for {asked}, whose cost is not measured here"
    if (cost := results.cost) and cost.other and cost.bfloat16:
        for label, drift in ("New weights", cost.other), ("Bfloat16", cost.bfloat16):
            agreement = f"top-1 agreement {drift.top1:.1%} over {cost.tokens:,} tokens"
            yield label, f"KL divergence {drift.kl:.2e} nats, {agreement}"


FORMAT_COLUMNS = ("sound", "median", "largest", "expected", "format")
STAGE_COLUMNS = ("added", "bfloat16", "own error", "stage")


def format_row(summary: FormatSummary) -> tuple[str, ...]:
    figures = (summary.median, summary.largest, summary.expected)
    distances = ("" if x is None else f"{x:.1e}" if x else "0" for x in figures)
    return f"{summary.tensors:,}", *distances, summary.format


def stage_row(stage: StageCost) -> tuple[str, ...]:
    figures = (stage.added, stage.bfloat16, stage.error)
    return *(f"{x:.1e}" if x else "0" for x in figures), stage.stage


def _aligned(*rows: tuple[str, ...]) -> list[str]:
    return ["".join(f"{cell:>10}" for cell in row[:-1]) + f"  {row[-1]}" for row in rows]


def describe(results: Results) -> str:
    sections = [[headline(results)]]
    for finding in results.findings:
        title = f"{finding.kind}, in {finding.tensors:,} tensor{'s' * (finding.tensors > 1)}"
        worst = [f"worst is {finding.worst}:"] * (finding.tensors > 1)
        lines = [*_some(finding.patterns), *worst, f"  {finding.note}"]
        sections.append([title, *(f"  {line}" for line in lines)])
    if results.formats:
        rows = _aligned(FORMAT_COLUMNS, *map(format_row, results.formats))
        sections.append(["Distance from the source:", *rows])
    if results.cost and (costly := [stage for stage in results.cost.stages if stage.added]):
        stages = sorted(costly, key=lambda stage: -stage.added)[:STAGES_SHOWN]
        title = f"The costliest {len(stages)} of {len(results.cost.stages)} stages:"
        sections.append([title, *_aligned(STAGE_COLUMNS, *map(stage_row, stages))])
    sections.append([f"{label:13}{text}" for label, text in remarks(results)])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)
