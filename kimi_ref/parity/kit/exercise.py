"""What passing dumps have shown of a model: which modules, and under which mechanisms."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.model import Kimi
from kimi_ref.parity.probes.idle import BYTE_IDS, SHORT_IDS, TOWER, Component, mechanisms
from kimi_ref.parity.report import Report
from kimi_ref.parity.run.case import plan_case
from kimi_ref.parity.run.taps import Unit, tap_table, units_of
from kimi_ref.weights.part import Part, format_ranges

# Steps of preprocessing -> the probes that need them, if a port makes its own pixels.
PREPROCESSING = {
    "a picture's alpha": ("transparent", "resized"),
    "resizing a picture": ("resized",),
}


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


def _judged_components(config: Config, modules: frozenset[str]) -> set[Component]:
    """Those that the model lacks, or of which at least one was judged."""
    text, whole = config.text, _whole_units(config, modules)
    layers = [unit for unit in units_of(config) if unit.kind == "layer"]
    having: dict[Component, tuple[str, set[int]]] = {
        "KDA": ("self_attn", set(text.kda_layers)),
        "MLA": ("self_attn", set(range(text.layers)) - set(text.kda_layers)),
        "indexer": ("self_attn", set(text.sparse_layers)),
        "experts": ("", set(text.moe_layers)),
        "embedding": ("input_layernorm", {0}),
    }

    def is_judged(unit: Unit, module: str) -> bool:
        return f"{unit.paths[0]}.{module}" in modules if module else unit in whole

    judged = {
        name
        for name, (module, numbers) in having.items()
        if not numbers or any(is_judged(x, module) for x in layers if x.number in numbers)
    }
    return judged | {"tower"} if _has_tower(config, whole) else judged


def exercise_of(config: Config, report: Report, part: Part) -> Exercise:
    """A mechanism counts only if the inputs reached it and the taps judged where it runs."""
    if report.verdict != "pass":
        return Exercise()
    modules = frozenset(_judged_modules(config, report, part))
    judged = _judged_components(config, modules)
    reached = {
        mechanism.name
        for mechanism in mechanisms(config)
        if mechanism.name in report.exercised and judged.issuperset(mechanism.components)
    }
    if report.probe and any(tap.tap == "pixel_values" for tap in report.taps):
        probe = report.probe.removesuffix("-expanded")
        reached |= {step for step, probes in PREPROCESSING.items() if probe in probes}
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


def _advice(model: Kimi, probes: Mapping[str, Mapping[str, Tensor]]) -> dict[str, str]:
    """Each mechanism -> how to reach it: with the first probe that does, as a rule."""
    cases = {name: plan_case(model, inputs) for name, inputs in probes.items()}
    advice = {}
    for mechanism in mechanisms(model.config):
        probe = next((name for name, case in cases.items() if mechanism.reached(case)), None)
        probe = "long" if "experts" in mechanism.components else probe  # many tokens, many experts
        otherwise = "record an engine's traffic" if mechanism.traffic else "give inputs of your own"
        advice[mechanism.name] = f"run the probe {probe}" if probe else f"no probe: {otherwise}"
    for step, (probe, *_) in PREPROCESSING.items():
        if probe in probes:
            advice[step] = f"run the probe {probe} from its picture, and dump pixel_values"
    return advice


def _too_small_for(config: Config) -> Iterator[str]:
    if config.text.vocab_size <= SHORT_IDS:
        yield "token ids past 16 bits"
    if config.text.moe and config.text.moe.experts <= BYTE_IDS:
        yield "expert ids past 8 bits"


def summary(
    model: Kimi, probes: Mapping[str, Mapping[str, Tensor]], exercise: Exercise
) -> Iterator[str]:
    """Lines that say what has been exercised and, with a way to reach each, what has not."""
    advice = _advice(model, probes)
    done = "; ".join(name for name in advice if name in exercise.mechanisms)
    yield from textwrap.wrap(f"Exercised: {done or 'nothing'}", 96, subsequent_indent="  ")
    if unjudged := list(_unjudged(model.config, exercise)):
        yield f"Not wholly judged by a passing dump: {', '.join(unjudged)}"
    left = {name: way for name, way in advice.items() if name not in exercise.mechanisms}
    yield "Not exercised:" if left else "Not exercised: nothing"
    yield from (f"  {name:34}{way}" for name, way in left.items())
    if beyond := list(_too_small_for(model.config)):
        yield f"This checkpoint has no {' and no '.join(beyond)}: see the -wide presets"
