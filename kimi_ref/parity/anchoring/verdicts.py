"""The verdict on one tap: run the tests, with more twins while the answer is in doubt."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.parity.anchoring.coverage import stretch_of
from kimi_ref.parity.anchoring.replay import Replay
from kimi_ref.parity.anchoring.runs import Runs
from kimi_ref.parity.anchoring.ties import Flip, NearTies
from kimi_ref.parity.arithmetic.declarations import DECLARATIONS
from kimi_ref.parity.judge.choice_tests import ChoiceStage, each_choice, one_way_flips
from kimi_ref.parity.judge.gains import regressions
from kimi_ref.parity.judge.noise import rms
from kimi_ref.parity.judge.stage import HUGE, Stage
from kimi_ref.parity.judge.value_tests import POOLED_ROWS, median_row, row_shares, run_tests
from kimi_ref.parity.report.results import Measure, Status, TapResult
from kimi_ref.parity.run.taps import Tap

# Most taps pass beside the plain twin. The others meet more and more rough twins, until they pass
# or are so far over budget that further twins would not help: rough twins -> that many budgets.
HOPELESS = {0: torch.inf, 2: 16.0, 4: 4.0, 8: 1.5, 16: 1.0}
# So few wrong rows among many meet every twin, however far off they are. A saturated softmax takes
# one key or another by round-off, and only some twins take the other.
LONE_ROWS = 2
# Rough twins only estimate the round-off in a state that they start from and that has no tap.
# An excess of up to so many budgets may be the estimate's fault.
NARROW = 3.0

# Above these budgets a pass would mean little. A fault in one branch is diluted by the others,
# so a stage that spans more than a layer is held to less.
VAGUE_WITHIN_A_LAYER, VAGUE_ACROSS_LAYERS, VAGUE_BRANCH = 0.10, 0.05, 0.25


@dataclass(frozen=True)
class Outcome:
    """Of the tests on one tap, beside some number of rough twins."""

    rough: int
    stage: Stage | ChoiceStage
    measures: list[Measure]  # on the rows that are beyond doubt
    shares: Tensor  # [R] how much of its budget each row uses
    certain: Tensor | bool = True  # [R] false where a near-tie may be why a row is over budget

    @property
    def share(self) -> float:
        return max((measure.share for measure in self.measures), default=0.0)

    @property
    def _wrong_rows(self) -> int:
        return int(((self.shares > 1) & self.certain).sum())

    @property
    def doubtful(self) -> bool:
        return int((self.shares > 1).sum()) > self._wrong_rows

    @property
    def has_lone_rows(self) -> bool:
        return 0 < self._wrong_rows <= LONE_ROWS and len(self.shares) >= POOLED_ROWS


def _test_values(
    runs: Runs, tap: Tap, plain: Stage, vague: bool, tried: set[Flip], rough: int
) -> Outcome:
    stage = runs.stage(tap, rough) if rough else plain
    if not rough or not (sites := runs.open_choices(tap)):
        return Outcome(rough, stage, run_tests(stage), row_shares(stage))

    flips, before = runs.flips, stage
    budget = float(stage.noise.row_budgets[stage.rows].max())
    ties = NearTies(
        runs, tap, rough, lambda run: row_shares(before.against(run.values[tap.name])), budget
    )
    certain = ties.untouched() if vague else ties.settle(tried)
    stage = stage if runs.flips is flips else runs.stage(tap, rough)
    shares, untouched = row_shares(stage), ties.untouched()
    measures = run_tests(replace(stage, rows=certain, pooled=untouched))
    for site in sites:
        measures += one_way_flips(runs.choice_stage(site, rough))
    if untouched.sum() < POOLED_ROWS:  # even all the ties together can only do so much
        for median in (m for m in median_row(stage) if m.share > 1):
            measures.append(replace(median, budget=median.budget + 2 * ties.reach()))
    stage = replace(stage, pooled=untouched)
    return Outcome(rough, stage, measures, shares, certain)


def _test_choice(runs: Runs, tap: Tap, tried: set[Flip], rough: int) -> Outcome:
    stage = runs.choice_stage(tap, rough)
    certain, margins = stage.real, stage.margins
    if rough:  # an earlier choice that went unrecorded may have moved these scores

        def shares_in(run: Replay) -> Tensor:
            return run.choices[tap.name].shortfall().masked_fill(~stage.real, 0) / margins

        ties = NearTies(runs, tap, rough, shares_in, float(margins[stage.real].median()))
        certain = ties.settle(tried) | stage.shortfalls.isinf()
        stage = runs.choice_stage(tap, rough)
    shares = (stage.shortfalls / stage.margins).nan_to_num(0, torch.inf)
    measures = [*each_choice(stage, certain), *one_way_flips(replace(stage, real=certain))]
    return Outcome(rough, stage, measures, shares, certain)


def _until_sure(test: Callable[[int], Outcome], vague: bool) -> Outcome:
    for rough, hopeless in HOPELESS.items():
        outcome = test(rough)
        passes = outcome.share <= 1 and (vague or not outcome.doubtful or rough >= 4)
        if passes or (outcome.share > hopeless and not outcome.has_lone_rows):
            break
    return outcome


def _is_vague(runs: Runs, tap: Tap, largest: float, usual: float) -> bool:
    """Whether budgets this large leave too much room for a pass to mean anything."""
    if _takes_in_a_branch(runs, tap):
        taps = runs.dump.graph.stage(tap, runs.first_unit)
        within_a_layer = sum(other.is_branch for other in taps) <= 2
        return largest > (VAGUE_WITHIN_A_LAYER if within_a_layer else VAGUE_ACROSS_LAYERS)
    return usual > VAGUE_BRANCH


def _gain_budget(stage: Stage, kind: str) -> float:
    """The largest among one kind of component. One that is exactly zero has nothing to show."""
    chosen = replace(
        stage, components=[components for components in stage.components if components.kind == kind]
    )
    return max(
        (float(x.budgets.nan_to_num(posinf=0).max()) for x in regressions(chosen)), default=0
    )


def _room(runs: Runs, stage: Stage) -> tuple[float, float]:
    """How far off a row may be and pass: at most, and as a rule."""
    noise, rows = stage.noise, stage.noise.real
    # A massive channel makes an L2 budget look small while the other channels are lost in noise.
    whitened = 1 / rms(noise.whitened_golden, 1)[rows]
    budgets = noise.row_budgets[rows].maximum(whitened.nan_to_num(0, 0))
    usual = float(budgets.median())
    if any(DECLARATIONS[name].quantises for name in runs.honest.declared):
        # Four-bit activations leave each row loose, but the gain of all together is still held.
        usual = min(usual, _gain_budget(stage, "whole tap") or usual)
    return float(budgets.max()), usual


def _takes_in_a_branch(runs: Runs, tap: Tap) -> bool:
    return any(other.is_branch for other in runs.dump.graph.stage(tap, runs.first_unit)[:-1])


def _values_are_vague(runs: Runs, tap: Tap, stage: Stage) -> bool:
    # A branch that has no tap of its own may be too small to show in the stream.
    unseen = _takes_in_a_branch(runs, tap) and _gain_budget(stage, "branch") > VAGUE_BRANCH
    return unseen or _is_vague(runs, tap, *_room(runs, stage))


def _estimated(runs: Runs, tap: Tap) -> list[str]:
    """The taps for want of which the twins only estimate this one's noise."""
    return runs.dump.graph.untapped_state(runs.units.start, tap)


def _may_be_chance(runs: Runs, tap: Tap, outcome: Outcome) -> bool:
    """An untapped branch's round-off is magnified by what follows it, now and then by far more
    than in any twin. So lone rows prove nothing if they are narrowly out, or are off by no more
    than round-off moves some other row."""
    untapped = _takes_in_a_branch(runs, tap) or runs.dump.graph.untapped_state(tap.unit, tap)
    if not (untapped and outcome.has_lone_rows and isinstance(stage := outcome.stage, Stage)):
        return False
    wrong = (outcome.shares > 1) & outcome.certain
    widest = stage.noise.row_budgets[stage.noise.real].max()
    if (wrong & (outcome.shares > NARROW) & (stage.row_errors > widest)).any():
        return False
    rest = replace(stage, rows=stage.rows & outcome.certain & ~wrong, pooled=stage.pooled & ~wrong)
    return all(measure.share <= 1 for measure in run_tests(rest))


def _result(runs: Runs, tap: Tap, outcome: Outcome, status: Status, flips: int) -> TapResult:
    dump, by_test = runs.dump, {measure.test: measure for measure in outcome.measures}
    held, taps = dump.frame(tap).held, dump.graph.stage(tap, runs.first_unit)
    if isinstance(stage := outcome.stage, ChoiceStage):
        errors, budgets = stage.shortfalls, stage.margins
    else:
        errors, budgets = stage.row_errors, stage.noise.row_budgets
    row = int((errors / budgets).nan_to_num(0, torch.inf).masked_fill(~held, -1).argmax())
    median, missing = by_test.get("median row"), []
    if status == "inconclusive":
        if outcome.share > 1:
            missing = _estimated(runs, tap) or dump.graph.untapped_state(tap.unit, tap)
        missing += [t.name for t in [t for t in taps[:-1] if t.standard] + runs.open_choices(tap)]
    return TapResult(
        name=dump.source.spelling(tap.name),
        tap=tap.name,
        status=status,
        error=float(errors[row]) if errors[row] < HUGE else torch.inf,
        budget=float(budgets[row]),
        typical_error=median.error if median else None,
        typical_budget=median.budget if median else None,
        rows=int(held.sum()),
        rows_over=int((outcome.shares > 1).sum()),
        flips=flips,
        taps_to_add=tuple({name: None for name in missing if name not in dump.graph.taps}),
        stretch=stretch_of(dump, taps),
        tests=tuple(outcome.measures),
    )


def _is_finite(values: Tensor, rows: Tensor) -> bool:
    """A sum shows any NaN or infinity, several times as fast as a test of each element."""
    return bool(values.sum(-1, dtype=torch.float64)[rows].isfinite().all())


def judge_tap(runs: Runs, tap: Tap) -> tuple[TapResult, Outcome | None]:
    """There is no outcome for a tap that is taken on trust, since its inputs are unknown."""
    dump, held = runs.dump, runs.dump.frame(tap).held
    finite = _is_finite(dump.value(tap), held)
    if tap.kind == "choice":
        known = runs.golden.choices[tap.name].known
    else:
        known = _is_finite(runs.golden.values[tap.name], held)
    if not known and not dump.incomplete:
        raise InputError(f"{tap.name}: the golden model's value is not finite; check its weights")
    if not held.any() or (not known and finite):
        return TapResult(name=dump.source.spelling(tap.name), tap=tap.name, status="given"), None

    flips_before = sum(map(len, runs.flips.values()))
    if tap.kind == "choice":
        margins = runs.choice_stage(tap).margins[held]
        vague = _is_vague(runs, tap, float(margins.median()), float(margins.median()))
        outcome = _until_sure(partial(_test_choice, runs, tap, set()), vague)
        flips = int((runs.choice_stage(tap).flipped & (outcome.shares <= 1)).sum())
    else:
        plain = runs.stage(tap)
        vague = _values_are_vague(runs, tap, plain)
        test = partial(_test_values, runs, tap, plain, vague, set())
        outcome = _until_sure(test, vague) if finite else test(0)
        flips = sum(map(len, runs.flips.values())) - flips_before
        if outcome.rough and isinstance(outcome.stage, Stage):  # it has needed wider budgets
            vague = vague or _room(runs, outcome.stage)[1] > VAGUE_BRANCH
    unsure = vague or outcome.doubtful or outcome.share > 1
    wrong = outcome.share > (NARROW if _estimated(runs, tap) else 1)
    wrong = wrong and not (finite and _may_be_chance(runs, tap, outcome))
    status: Status = "fail" if wrong else "inconclusive" if unsure else "pass"
    return _result(runs, tap, outcome, status, flips), outcome
