"""What passing dumps have shown of a model: which modules, and under which mechanisms."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kimi_ref.config import Config
from kimi_ref.parity.report import Report
from kimi_ref.parity.taps.idle import NEVER_CHOSEN, TOWER, Component, mechanisms
from kimi_ref.parity.taps.table import Unit, tap_table, units_of
from kimi_ref.weights.part import Part, format_ranges

EXPERTS = "nine in ten of the experts"


@dataclass(frozen=True)
class Exercise:
    modules: frozenset[str] = frozenset()
    mechanisms: frozenset[str] = frozenset()

    def __or__(self, other: "Exercise") -> "Exercise":
        return Exercise(self.modules | other.modules, self.mechanisms | other.mechanisms)


def _judged_modules(config: Config, report: Report, part: Part) -> Iterator[str]:
    """A module is judged by the next tap that the dump holds, unless that was taken on trust."""
    status, units = {tap.tap: tap.status for tap in report.taps}, units_of(config)
    judged = False
    for tap in reversed(tap_table(config).values()):
        unit = units[tap.unit]
        if unit.kind == "projector" and tap.name == unit.output and report.part:
            judged = False  # the text may have started from embeddings of its own
        if tap.name in status and tap.kind in ("output", "input") and tap.rows != "ids":
            judged = status[tap.name] == "pass"
        ran = unit.half == "text" or TOWER.idle not in report.idle
        if judged and ran and tap.kind == "output" and part.holds(tap.module):
            yield tap.module


def _whole_units(config: Config, modules: Iterable[str]) -> list[Unit]:
    judged = set(modules)
    taps = (tap for tap in tap_table(config).values() if tap.standard and tap.kind == "output")
    lacking = {tap.unit for tap in taps if tap.module not in judged}
    return [unit for n, unit in enumerate(units_of(config)) if n not in lacking]


def _has_tower(config: Config, whole: list[Unit]) -> bool:
    return all(unit in whole for unit in units_of(config) if unit.half == "vision")


def _missing_components(config: Config, modules: frozenset[str]) -> set[Component]:
    """Those that the model has, and of which not one was judged."""
    text, layers = config.text, [unit for unit in units_of(config) if unit.kind == "layer"]
    attending = {unit.number for unit in layers if f"{unit.paths[0]}.self_attn" in modules}
    having: dict[Component, set[int]] = {
        "KDA": set(text.kda_layers),
        "MLA": set(range(text.layers)) - set(text.kda_layers),
        "indexer": set(text.sparse_layers),
    }
    missing = {name for name, numbers in having.items() if numbers and not numbers & attending}
    return missing if _has_tower(config, _whole_units(config, modules)) else missing | {"tower"}


def exercise_of(config: Config, report: Report, part: Part) -> Exercise:
    """A mechanism counts only if the inputs reached it and the taps judged where it runs."""
    if report.verdict != "pass":
        return Exercise()
    modules = frozenset(_judged_modules(config, report, part))
    missing = _missing_components(config, modules)
    reached = {
        mechanism.name
        for mechanism in mechanisms(config)
        if mechanism.idle not in report.idle and missing.isdisjoint(mechanism.components)
    }
    whole = {unit.number for unit in _whole_units(config, modules) if unit.kind == "layer"}
    few_chosen = any(line.endswith(NEVER_CHOSEN) for line in report.idle)
    if whole & set(config.text.moe_layers) and not few_chosen:
        reached.add(EXPERTS)
    return Exercise(modules, frozenset(reached))


def _unjudged(config: Config, exercise: Exercise) -> Iterator[str]:
    whole = _whole_units(config, exercise.modules)
    if not _has_tower(config, whole):
        yield "the tower"
    lacking = [unit for unit in units_of(config) if unit not in whole]
    if layers := [unit.number for unit in lacking if unit.kind == "layer"]:
        yield f"layer{'s' * (len(layers) > 1)} {format_ranges(layers)}"
    if any(unit.kind == "head" for unit in lacking):
        yield "the head"


def summary(config: Config, exercise: Exercise) -> Iterator[str]:
    """Lines that say what has been exercised and, with a probe for each, what has not."""
    probes = {mechanism.name: mechanism.probe for mechanism in mechanisms(config)}
    probes |= {EXPERTS: "long"} if config.text.moe_layers else {}
    done = [name for name in probes if name in exercise.mechanisms]
    yield f"Exercised: {'; '.join(done) or 'nothing'}"
    if unjudged := list(_unjudged(config, exercise)):
        yield f"Not wholly judged by a passing dump: {', '.join(unjudged)}"
    if left := {name: probe for name, probe in probes.items() if name not in done}:
        yield "Not exercised:"
        yield from (f"  {name:34}run the probe {probe}" for name, probe in left.items())
    else:
        yield "Not exercised: nothing"
