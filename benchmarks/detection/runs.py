"""From an id to a dump, and from the judge's report on it to a result.

>>> run = trial("f:moe-one-expert:3")
>>> run.judge().first_failure, run.stage
"""

import random
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

import kimi_ref
from benchmarks.detection.effects import effect_of, running
from benchmarks.detection.engines import AUTOCAST
from benchmarks.detection.faults import FAULTS, starting_tap
from benchmarks.detection.inputs import inputs_of
from benchmarks.detection.models import golden_model
from benchmarks.detection.ports import every_tap
from benchmarks.detection.recipes import Recipe, recipe_of
from kimi_ref.model import Kimi
from kimi_ref.parity.run.taps import tap_table, units_of


class Trial(NamedTuple):
    model: Kimi  # the golden one
    dump: dict[str, Tensor]
    inputs: dict[str, Tensor]
    stage: str | None  # the tap at which the fault starts
    recipe: Recipe

    def judge(self, diagnose: bool = False) -> kimi_ref.Report:
        """Autocast is declared, as it is in a recording."""
        declare = {AUTOCAST} & set(self.recipe.arithmetic)
        return kimi_ref.diff(self.model, self.dump, declare=declare, diagnose=diagnose)


@dataclass(frozen=True, kw_only=True)
class Result:
    id: str
    recipe: Recipe
    verdict: str
    tap: str | None  # the first that fails or, if none does, that is inconclusive
    budget_used: float
    stage: str | None = None
    located: bool = False
    moved: float = 0.0  # the row that the fault moves most
    round_off: float = 0.0  # of that row
    must_show: bool = False
    seconds: float = 0.0  # of CPU time


def _taps(recipe: Recipe, golden: Kimi, stage: str | None, has_text: bool) -> list[str]:
    table, units = tap_table(golden.config), units_of(golden.config)
    standard = [tap.name for tap in table.values() if tap.standard]
    last, draw = (
        "logits" if has_text else golden.config.vision.projector_name,
        random.Random(recipe.seed),
    )
    names = {
        "standard": standard,
        "all": every_tap(golden),
        "layers": [unit.output for unit in units if unit.output],
        "some": [name for name in standard if name == last or draw.random() < 0.3],
        "logits": [last],
    }[recipe.taps]
    # Layers after the fault have no say in the first failure, and judging them takes time.
    return [name for name in names if not stage or table[name].unit <= table[stage].unit]


def trial(recipe: Recipe | str, device: str = "cpu") -> Trial:
    recipe = recipe_of(recipe) if isinstance(recipe, str) else recipe
    golden = golden_model(recipe.model, recipe.edits, recipe.seed, device)
    inputs = inputs_of(recipe.inputs, golden.config, recipe.seed, recipe.model)
    stage = starting_tap(golden, recipe.fault, recipe.seed) if recipe.fault else None
    with running(recipe, golden) as port:
        dump = kimi_ref.trace(port, _taps(recipe, golden, stage, "input_ids" in inputs), **inputs)
    if recipe.precision == "float16" and not all(x.isfinite().all() for x in dump.values()):
        return trial(replace(recipe, precision="bfloat16"), device)  # an overflow is a real fault
    return Trial(golden, dump, inputs, stage, recipe)


def _fails_where_it_starts(run: Trial, failure: str | None) -> bool:
    """A MoE's stage includes its router's taps."""
    in_moe = run.recipe.fault in FAULTS and FAULTS[run.recipe.fault].place == "moe"
    return failure == run.stage or (in_moe and (failure or "").startswith(f"{run.stage}."))


def judged(trial_id: str, device: str = "cpu") -> Result:
    start, run = time.process_time(), trial(trial_id, device)
    report = run.judge()
    doubted = next((tap.name for tap in report.taps if tap.status == "inconclusive"), None)
    result = Result(
        id=trial_id,
        recipe=run.recipe,
        verdict=report.verdict,
        tap=report.first_failure or doubted,
        budget_used=report.budget_used,
    )
    if run.stage:
        effect = effect_of(run.recipe, run.model, run.inputs, run.stage)
        row = effect.moved.argmax()
        result = replace(
            result,
            stage=run.stage,
            located=_fails_where_it_starts(run, report.first_failure),
            moved=float(effect.moved[row]),
            round_off=float(effect.round_off[row]),
            must_show=effect.must_show,
        )
    return replace(result, seconds=time.process_time() - start)
