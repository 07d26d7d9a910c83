"""The verdict on one tap."""

import math
from dataclasses import replace

from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.parity.judge.budget import TYPICAL_ROWS, Budget
from kimi_ref.parity.judge.choices import same_sets
from kimi_ref.parity.judge.ties import Ties
from kimi_ref.parity.judge.window import Window
from kimi_ref.parity.report import TapResult
from kimi_ref.parity.report.results import Status
from kimi_ref.parity.taps.table import Tap

FURTHER_RUNS = 6  # honest runs in other orders, asked for only by a tap that is over budget
HOPELESS = 4.0  # after two of them, this many budgets is no matter of luck

# Above these budgets a pass would mean little. A fault in one branch is diluted by the others,
# so a stage that spans more than a layer is held to less.
VAGUE_WITHIN_A_LAYER, VAGUE_ACROSS_LAYERS, VAGUE_TYPICAL = 0.10, 0.05, 0.25


def _is_vague(stage: list[Tap], budget: Budget) -> bool:
    branches = sum(tap.is_branch for tap in stage)
    if any(tap.is_branch for tap in stage[:-1]):
        return budget.worst > (VAGUE_WITHIN_A_LAYER if branches <= 2 else VAGUE_ACROSS_LAYERS)
    return budget.typical > VAGUE_TYPICAL


def _result(window: Window, tap: Tap, status: Status, errors: Tensor, budget: Budget) -> TapResult:
    held = errors[window.evidence.frame(tap).held]
    spread = len(held) >= TYPICAL_ROWS and tap.kind != "choice"
    return TapResult(
        name=window.evidence.dump.spelling(tap.name),
        tap=tap.name,
        status=status,
        error=float(errors.max()),
        budget=budget.worst,
        typical_error=float(held.median()) if spread else None,
        typical_budget=budget.typical if spread else None,
        rows=len(held),
        rows_over=int((errors > budget.worst).sum()),
    )


def _judge_choice(window: Window, tap: Tap) -> TapResult:
    errors, contest = window.errors(tap), window.golden.contests[tap.name]
    for further in range(FURTHER_RUNS + 1):
        budget = window.budget(tap, further)
        share = float(errors.max()) / budget.worst
        if share <= 1 or math.isinf(share) or (further >= 2 and share > HOPELESS):
            break
    ties, status = Ties(window, tap, budget, further), "pass"
    if share > 1:  # an earlier choice that went unrecorded may have moved these scores
        certain = errors.isinf() | ties.settle()
        errors, contest = window.errors(tap), window.golden.contests[tap.name]
        over = errors > budget.worst
        status = "fail" if (over & certain).any() else "inconclusive" if over.any() else "pass"
    if status == "pass" and _is_vague(window.stage(tap), budget):
        status = "inconclusive"
    differs = ~same_sets(contest.used, contest.own) & window.evidence.frame(tap).held
    flips = int((differs & (errors <= budget.worst)).sum())
    return replace(_result(window, tap, status, errors, budget), flips=flips)  # type: ignore[arg-type]


def _judge_values(window: Window, tap: Tap) -> TapResult:
    held, stage = window.evidence.frame(tap).held, window.stage(tap)
    errors, budget = window.errors(tap), window.budget(tap)
    vague = _is_vague(stage, budget)
    if not window.evidence.value(tap)[held].isfinite().all():
        return _result(window, tap, "fail", errors, budget)
    if budget.share(errors[held]) <= 1:
        return _result(window, tap, "inconclusive" if vague else "pass", errors, budget)

    flipped_before = sum(map(len, window.flips.values()))
    for further in range(FURTHER_RUNS + 1):
        ties = Ties(window, tap, window.budget(tap, further), further)
        certain = ties.untouched(errors) if vague else ties.settle()
        errors, budget = window.errors(tap), window.budget(tap, further)
        steady = errors[ties.untouched(errors)]
        share = budget.share(errors[certain], steady)
        doubtful = bool((errors[~certain] > budget.worst).any())
        if (share <= 1 and (vague or not doubtful)) or (further >= 2 and not 1 < share <= HOPELESS):
            break

    result = _result(window, tap, "fail", errors, budget)
    result = replace(result, flips=sum(map(len, window.flips.values())) - flipped_before)
    if share > 1:
        return result
    typical = result.typical_error
    if typical and typical > budget.typical and len(steady) < TYPICAL_ROWS:
        budget = budget._replace(typical=budget.typical + 2 * ties.reach())
        if typical > budget.typical:
            return replace(result, typical_budget=budget.typical)
    # The median of rows that may have flipped was not held against the backend.
    steady_median = float(steady.median()) if len(steady) >= TYPICAL_ROWS else None
    result = replace(result, typical_error=steady_median)
    return replace(result, status="inconclusive" if vague or doubtful else "pass")


def judge_tap(window: Window, tap: Tap) -> TapResult:
    evidence, run = window.evidence, window.golden
    held = evidence.frame(tap).held
    if tap.kind == "choice":
        known = all(x.isfinite().all() for x in run.contests[tap.name].args[:3])
    else:
        known = bool(run.values[tap.name][held].sum().isfinite())
    if not known and not evidence.incomplete:
        raise InputError(f"{tap.name}: the golden model's value is not finite; check its weights")
    if not held.any() or (not known and evidence.value(tap)[held].isfinite().all()):
        return TapResult(name=evidence.dump.spelling(tap.name), tap=tap.name, status="given")
    result = (_judge_choice if tap.kind == "choice" else _judge_values)(window, tap)
    if result.status != "inconclusive":
        return result
    missing = [other for other in window.stage(tap)[:-1] if other.standard]
    names = dict.fromkeys(other.name for other in missing + window.open_choices(tap))
    return replace(result, taps_to_add=tuple(name for name in names if name not in evidence.taps))
