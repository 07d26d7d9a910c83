"""The declarations and settings under which a failing tap would pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from kimi_ref.parity.diagnosis.structure import wrong_gains
from kimi_ref.parity.dtypes import dtype_name
from kimi_ref.parity.judge.declarations import DECLARATIONS
from kimi_ref.parity.judge.replay import Arithmetic
from kimi_ref.parity.judge.runs import Runs
from kimi_ref.parity.judge.stage import Stage
from kimi_ref.parity.judge.verdicts import Outcome, judge_tap
from kimi_ref.parity.report.results import Explanation
from kimi_ref.parity.taps.table import Tap
from kimi_ref.progress import progress

SUGGESTED = 2
# Rounding explains an error of about its own size. A far coarser format would merely hide it.
SIMILAR = 5.0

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


def _candidates(honest: Arithmetic, half: str) -> Iterator[tuple[str, Arithmetic]]:
    for name in (name for name in DECLARATIONS if name not in honest.declared):
        yield f"--declare {name}", replace(honest, declared=(*honest.declared, name))
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        if dtype.itemsize < honest.dtypes[half].itemsize:
            yield (
                f"--precision {dtype_name(dtype)}",
                replace(honest, dtypes={**honest.dtypes, half: dtype}),
            )


def declarations_for(runs: Runs, tap: Tap, outcome: Outcome) -> list[str]:
    """Those whose rounding is of the error's size, and most like it, first."""
    failed = outcome.stage
    if isinstance(failed, Stage) and any(
        wrong_gains(replace(failed, components=runs.components(tap)))
    ):
        return []  # rounding is noise, and does not scale one head or one step
    found, real = [], runs.dump.frame(tap).real
    candidates = list(_candidates(runs.honest, runs.dump.units[tap.unit].half))
    for option, arithmetic in progress(candidates, "trying declarations"):
        other = runs.assuming(arithmetic, tap)
        if tap.kind == "choice":
            stage = other.choice_stage(tap)
            ratio, likeness = float((stage.shortfalls / stage.margins).max()), 0.0
        elif torch.equal(*(x.plain_twin.values[tap.name][real].double() for x in (other, runs))):
            continue  # it does not touch this stage
        else:
            values = other.stage(tap)
            error, noise = values.error[values.rows], values.noise.samples[0, values.rows]
            ratio = float(error.norm(dim=1).median() / noise.norm(dim=1).median())
            likeness = float(torch.cosine_similarity(error.flatten(), noise.flatten(), 0))
        if 1 / SIMILAR < ratio < SIMILAR:
            found.append((abs(math.log(ratio)) - likeness, option, other))
    found.sort(key=lambda entry: entry[0])
    tried = found[: SUGGESTED + 1]
    return [option for _, option, other in tried if judge_tap(other, tap)[0].status == "pass"][
        :SUGGESTED
    ]
