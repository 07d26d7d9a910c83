"""Names a failure: the stage is run again under each known mistake that can reach it."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.parity.anchoring.replay import Replay
from kimi_ref.parity.anchoring.runs import Runs
from kimi_ref.parity.anchoring.verdicts import Outcome
from kimi_ref.parity.arithmetic.twins import GOLDEN, Arithmetic
from kimi_ref.parity.diagnosis.screen import Screen, screen_for
from kimi_ref.parity.diagnosis.suspects import NAMES, Suspect, suspects_in
from kimi_ref.parity.judge.choices import same_sets
from kimi_ref.parity.judge.stage import Stage
from kimi_ref.parity.judge.value_tests import run_tests
from kimi_ref.parity.mistakes import MISTAKES, Mistake
from kimi_ref.parity.report.results import Explanation, Measure
from kimi_ref.parity.run.taps import Tap
from kimi_ref.progress import progress

# Close to the budget many changes would nudge an error back under it. A mistake is named only if
# it leaves no more than this share of the squared error that round-off does not account for.
UNEXPLAINED = 0.25
# A fit that leaves only this share of the squared error is no chance. It is named even if what is
# left is a second, smaller fault, or if its constant is one that nobody would choose.
EXACT = 1e-5
RIVAL = 1.1  # a second name fits within this factor of the best
OUTDONE = 2.0  # on a screen, a misfit so many times that of a match cannot be its rival
PROMISING = 0.2  # the least cosine between the error and what a mistake changes
LONE_SITES = 4  # among up to this many places, a mistake is also tried in each alone


class _Match(NamedTuple):
    misfit: float
    explanation: Explanation
    surprise: float = 0.0  # how far its constant is from the right one, as a log ratio


def _alignment(start: Tensor, left: Tensor) -> float:
    """The cosine between the error and what a mistake changes."""
    return float(torch.cosine_similarity(start.flatten(), (start - left).flatten(), 0, eps=1e-150))


def _passes(measures: Iterable[Measure]) -> bool:
    return all(measure.share <= 1 for measure in measures)


class _Search:
    def __init__(self, runs: Runs, tap: Tap, outcome: Outcome) -> None:
        self.runs, self.dump, self.tap, self.stage = runs, runs.dump, tap, outcome.stage
        sites = runs.open_choices(tap)
        self.margins = {s.name: runs.choice_stage(s, outcome.rough).margins for s in sites}

    def _steady(self, run: Replay) -> Tensor:
        """[R] the rows in whose token no choice that went unrecorded is a near-tie."""
        frame = self.dump.frame(self.tap)
        rows = frame.held.clone()
        for name, margins in self.margins.items():
            if frame.token is not None and name in run.choices:
                rows &= (run.choices[name].lead > margins)[frame.token]
        return rows

    def _residual(self, run: Replay) -> Tensor:
        """[R, W] what the dump has beyond a run, whitened; for a choice, its shortfall."""
        if isinstance(self.stage, Stage):
            residual = self.stage.against(run.values[self.tap.name]).whitened.double()
        else:
            residual = run.choices[self.tap.name].shortfall().nan_to_num(posinf=1.0)[:, None]
        return residual.masked_fill(~self._steady(run)[:, None], 0)

    @cached_property
    def _start(self) -> Tensor:
        return self._residual(self.runs.golden)

    def _choices_fit(self, run: Replay, margins: Tensor) -> float | None:
        rows, name = self._steady(run), self.tap.name
        ours, mistaken = self.runs.golden.choices[name], run.choices[name]
        before, after = (float((~same_sets(c.used, c.own))[rows].sum()) for c in (ours, mistaken))
        within = (mistaken.shortfall() <= margins)[rows].all()
        was_within = (ours.shortfall() <= margins)[rows].all()
        return after + 1 if within and (not was_within or after <= UNEXPLAINED * before) else None

    def _values_fit(self, run: Replay, stage: Stage, honest: Arithmetic, odd: bool) -> float | None:
        """How far a mistaken run is from the dump, if round-off can account for that."""
        rows, name = self._steady(run), self.tap.name
        before = replace(stage, rows=rows, pooled=rows)
        after = before.against(run.values[name])
        found, left = (float(x.whitened[rows].double().square().mean()) for x in (before, after))
        if left <= EXACT * found:
            return left**0.5
        failed = {m.test: m.error for m in run_tests(before) if m.share > 1}
        if not failed or not left < found or (odd and stage.noise.dtype.itemsize == 2):
            return None

        def shrunk(measures: Iterable[Measure]) -> bool:
            again = (m for m in measures if m.test in failed)
            return all(m.error**2 <= UNEXPLAINED * failed[m.test] ** 2 for m in again)

        if _passes(measures := run_tests(after)) and shrunk(measures):
            return left**0.5
        # The mistake changes what round-off costs, as a sharper softmax does.
        twin = self.runs.replay(honest, run.same_choices, self.tap).values[name]
        noise = stage.noise
        own = Stage.of(
            stage.theirs,
            run.values[name],
            [twin],
            real=noise.real,
            held=rows,
            dtype=noise.dtype,
            tail=noise.tail,
            components=stage.components,
        )
        if not (_passes(measures) or _passes(measures := run_tests(own))):
            return None
        # A fault below round-off shows in gains alone, and leaves the squared error as it was.
        in_rows = any(test in failed for test in ("row", "whitened row", "median row"))
        unit = stage.norms * noise.element_levels
        round_off = float(((twin - run.values[name]) / unit)[rows].square().mean())
        removed = in_rows and left - round_off <= UNEXPLAINED * (found - round_off)
        return left**0.5 if shrunk(measures) or removed else None

    def _screened(self, screen: Screen, suspect: Suspect) -> Suspect | None:
        """The suspect, if it is worth a whole run."""
        paths = tuple(f"{self.dump.graph.units[unit].paths[0]}." for unit in screen.units)
        inside = all(f"{site.path}.".startswith(paths) for site in suspect.sites)
        if not suspect.mistake.causal or not (inside or screen.units == self.runs.units):
            return suspect
        blind = False  # some run could not be followed, so another constant may fit better

        @cache
        def residual(value: float | None) -> Tensor:
            nonlocal blind
            if blind:
                return screen.start
            left = screen.residual(suspect.making(value))
            blind = not left.isfinite().all()
            return screen.start if blind else left

        value = suspect.fitted(residual, screen.start)
        left = residual(value)
        if not blind and screen.rules_out(left, UNEXPLAINED):
            return None
        if blind or not screen.loud:
            return suspect
        return suspect._replace(guess=value, misfit=float(left.norm()))

    def attempt(self, suspect: Suspect) -> tuple[_Match | None, bool]:
        """The match, if any, and whether the mistake points the right way at all."""
        latest: dict[float | None, Replay] = {}

        def residual(value: float | None) -> Tensor:
            latest.clear()
            mistaken = replace(GOLDEN, mistake=suspect.making(value))
            latest[value] = self.runs.replay(mistaken, {}, self.tap)
            return self._residual(latest[value])

        start = self._start
        value = suspect.fitted(residual, None if self.tap.kind == "choice" else start)
        right, odd = suspect.right(), not suspect.is_plausible(value)
        left = self._residual(latest[value]) if value in latest else residual(value)
        if not _alignment(start, left) > PROMISING:
            return None, False
        if isinstance(self.stage, Stage):
            honest = replace(self.runs.honest, mistake=suspect.making(value))
            misfit = self._values_fit(latest[value], self.stage, honest, odd)
        else:
            misfit = self._choices_fit(latest[value], self.stage.margins)
        if misfit is None:
            return None, True
        surprise = abs(math.log(value / right)) if value and right else 0.0
        return _Match(misfit, suspect.explanation(value), surprise), True

    def _round(
        self, suspects: list[Suspect], screen: Screen | None
    ) -> tuple[list[_Match], list[Suspect]]:
        """The matches, and the suspects that may be part of the answer."""
        matches, partly, best = list[_Match](), list[Suspect](), math.inf
        if screen:
            trials = [(x, self._screened(screen, x)) for x in progress(suspects, "screening")]
            partly = [suspect for suspect, kept in trials if not kept]
            suspects = sorted((kept for _, kept in trials if kept), key=lambda x: x.misfit)
        for suspect in progress(suspects, "diagnosing"):
            if suspect.misfit > OUTDONE * best:
                break
            match, promising = self.attempt(suspect)
            if match:
                matches.append(match)
                best = min(best, suspect.misfit or math.inf)
            elif promising:
                partly.append(suspect)
        return matches, partly

    def matches(self, mistakes: Iterable[Mistake]) -> list[_Match]:
        suspects = list(suspects_in(self.dump, self.runs.units, mistakes, self.tap))
        screen = None
        if len(suspects) > NAMES and isinstance(self.stage, Stage):
            steady = self._steady(self.runs.golden)
            screen = screen_for(self.runs, self.tap, self.stage, self.margins, steady)
        matches, partly = self._round(suspects, screen)
        few = (suspect for suspect in partly if 1 < len(suspect.sites) <= LONE_SITES)
        alone = [one for suspect in few for one in suspect.at_each_site()]
        return matches or self._round(alone, screen)[0]


def explain(
    runs: Runs, tap: Tap, outcome: Outcome, names: Iterable[str] = MISTAKES
) -> tuple[Explanation, ...]:
    """Those of the named mistakes that reproduce a failing tap, the best first."""
    if not runs.dump.value(tap)[runs.dump.frame(tap).held].isfinite().all():
        return ()
    matches = _Search(runs, tap, outcome).matches(MISTAKES[name] for name in names)
    matches.sort(key=lambda match: list(MISTAKES).index(match.explanation.name))  # for ties
    ranked = sorted(matches, key=lambda match: match.misfit)
    close = [match for match in ranked if match.misfit <= RIVAL * ranked[0].misfit]

    def order(match: _Match) -> tuple[bool, bool, float]:
        # A fitted constant always fits a little better than the named mistake that gives it. Of
        # two constants that fit alike, the one that is less wrong is the likelier.
        worse = match.misfit > RIVAL**0.1 * ranked[0].misfit
        return match.explanation.constant is not None, worse, match.surprise

    named = {match.explanation.name: match.explanation for match in sorted(close, key=order)}
    return tuple(named.values())[:NAMES]
