"""The declarations and settings under which a failing tap would pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.parity.anchoring.precision import declaring
from kimi_ref.parity.anchoring.runs import Runs
from kimi_ref.parity.anchoring.verdicts import Outcome, judge_tap
from kimi_ref.parity.arithmetic.declarations import DECLARATIONS
from kimi_ref.parity.arithmetic.twins import Arithmetic
from kimi_ref.parity.diagnosis.structure import wrong_gains
from kimi_ref.parity.dtypes import dtype_name
from kimi_ref.parity.judge.stage import Stage
from kimi_ref.parity.report.results import Explanation
from kimi_ref.parity.run.taps import Tap
from kimi_ref.progress import progress

SUGGESTED = 2
# Rounding explains an error of about its own size. A far coarser format would merely hide it.
SIMILAR = (0.35, 5.0)
STEADY, FEWEST_ROWS, MOST_ROWS = 0.2, 12, 256  # for `_steadiness`

# Mistakes that are really another convention -> the setting that adopts it, and its value if the
# mistake has no constant.
SETTINGS = {
    "mla-latent-eps": ("latent_eps", None),
    "kda-l2-eps": ("l2_eps", None),
    "vision-norm-eps": ("vision_eps", None),
    "router-bias-in-weights": ("bias_in_weights", "true"),
    "router-excluded-score-zero": ("excluded_score", "0"),
    "vision-mask-added-to-scores": ("attend_across_items", "true"),
}


def settings_for(explanations: Sequence[Explanation]) -> Iterator[str]:
    for explanation in explanations:
        if explanation.name in SETTINGS:
            setting, value = SETTINGS[explanation.name]
            yield f"--set {setting}={value or format(explanation.constant, '.6g')}"


def _candidates(runs: Runs, half: str, local: bool) -> Iterator[tuple[str, Arithmetic]]:
    honest = runs.honest
    for name, declaration in DECLARATIONS.items():
        if name not in honest.declared and not (local and declaration.is_everywhere):
            yield f"--declare {name}", declaring(runs.dump, honest, [name])
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        if dtype.itemsize < honest.dtypes[half].itemsize and not local:
            yield (
                f"--precision {dtype_name(dtype)}",
                replace(honest, dtypes={**honest.dtypes, half: dtype}),
            )


def _steadiness(error: Tensor, stage: Stage) -> float:
    """How far rows that are alike have errors that are alike, as a correlation over pairs of rows.

    Other weights err in the same way on every row, while rounding errs afresh on each.
    """
    if len(rows := stage.rows.nonzero().flatten()[-MOST_ROWS:]) < FEWEST_ROWS:
        return 0.0
    units = (F.normalize(x[rows].double(), dim=1) for x in (error, stage.noise.golden))
    return float(torch.stack([F.pdist(x).square() for x in units]).corrcoef()[0, 1].nan_to_num())


def like_other_weights(stage: Stage) -> bool:
    """Requantised weights, or an adapter, move every row by a little, and steadily."""
    errors = stage.row_errors[stage.rows]
    even = len(errors) > 0 and errors.median() / 5 < errors.min() and errors.median() < 0.5
    return bool(even) and _steadiness(stage.error, stage) > STEADY


def _resemblance(stage: Stage, option: str) -> tuple[float, float] | None:
    """An error's size over the plain twin's, and their cosine; None if it is of another kind."""
    twin = stage.noise.samples[0]
    error, noise = stage.error[stage.rows], twin[stage.rows]
    ratio = float(error.norm(dim=1).median() / noise.norm(dim=1).median())
    likeness = float(torch.cosine_similarity(error.flatten(), noise.flatten(), 0))
    # Every later token reads a cached value, and so shares its error.
    theirs = 0.0 if option.endswith("cache") else _steadiness(stage.error, stage)
    unlike = theirs > STEADY and abs(theirs - _steadiness(twin, stage)) > 0.15 and likeness < 0.3
    return None if unlike else (ratio, likeness)


def declarations_for(runs: Runs, tap: Tap, outcome: Outcome, local: bool) -> list[str]:
    """Those whose rounding is of the error's size and kind, the most like it first.

    `local` says that a branch just before has passed, so that the cause is not everywhere.
    """
    failed, found, real = outcome.stage, [], runs.dump.frame(tap).real
    candidates = list(_candidates(runs, runs.dump.graph.units[tap.unit].half, local))
    if isinstance(failed, Stage) and not outcome.has_lone_rows:
        several_rows = [x for x in runs.components(tap) if x.kind != "row"]
        if any(wrong_gains(replace(failed, components=several_rows))):  # other rounding is noise
            candidates = [x for x in candidates if x[0] == "--declare truncation"]
    for option, arithmetic in progress(candidates, "trying declarations"):
        other = runs.assuming(arithmetic, tap)
        if tap.kind == "choice":
            stage = other.choice_stage(tap)
            ratio, likeness = float((stage.shortfalls / stage.margins).max()), 0.0
        elif torch.equal(*(x.plain_twin.values[tap.name][real].double() for x in (other, runs))):
            continue  # it does not touch this stage
        else:
            ratio, likeness = _resemblance(other.stage(tap), option) or (0.0, 0.0)
        # The finest declaration allows for the coarsest way to split a product in three.
        if SIMILAR[0] / (10 if option.endswith("bf16x3") else 1) < ratio < SIMILAR[1]:
            found.append((abs(math.log(ratio)) - likeness, option, other))
    found.sort(key=lambda entry: entry[0])
    tried = found[: SUGGESTED + 1]
    return [option for _, option, other in tried if judge_tap(other, tap)[0].status == "pass"][
        :SUGGESTED
    ]
