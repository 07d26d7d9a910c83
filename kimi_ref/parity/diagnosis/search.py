"""Names a failure: the stage is run again under each known mistake that can reach it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kimi_ref.parity.diagnosis.fitting import fit_constant
from kimi_ref.parity.judge.choices import same_sets
from kimi_ref.parity.judge.dataflow import open_choices
from kimi_ref.parity.judge.replay import GOLDEN, Arithmetic, Replay
from kimi_ref.parity.judge.runs import Runs
from kimi_ref.parity.judge.stage import Stage
from kimi_ref.parity.judge.value_tests import run_tests
from kimi_ref.parity.judge.verdicts import Outcome
from kimi_ref.parity.mistakes import MISTAKES, Mistake
from kimi_ref.parity.mistakes.catalogue import Site
from kimi_ref.parity.report.results import Explanation, Measure
from kimi_ref.parity.taps.table import Tap
from kimi_ref.progress import progress

NAMES = 2
# Close to the budget many changes would nudge an error back under it. A mistake is named only if
# it leaves no more than this share of the squared error that round-off does not account for.
UNEXPLAINED = 0.25
# A fit that leaves only this share of the squared error is no chance. It is named even if what is
# left is a second, smaller fault, or if its constant is one that nobody would choose.
EXACT = 1e-5
RIVAL = 1.1  # a second name fits within this factor of the best
LONE_SITES = 4  # among up to this many places, a mistake is also tried in each alone


class _Match(NamedTuple):
    misfit: float
    explanation: Explanation
    surprise: float = 0.0  # how far its constant is from the right one, as a log ratio


def _passes(measures: Iterable[Measure]) -> bool:
    return all(measure.share <= 1 for measure in measures)


class _Search:
    def __init__(self, runs: Runs, tap: Tap, outcome: Outcome) -> None:
        self.runs, self.dump, self.tap, self.stage = runs, runs.dump, tap, outcome.stage
        sites = open_choices(self.dump, runs.units, tap)
        self.margins = {s.name: runs.choice_stage(s, outcome.rough).margins for s in sites}

    def _reaches_tap(self, path: str) -> bool:
        """Whether a module runs before the tap, and no tap on the way overwrites its result."""
        order, parts = self.dump.order, path.split(".")
        for name in (".".join(parts[:n]) for n in range(len(parts), 0, -1)):
            if name in self.dump.taps and order[name] < order[self.tap.name]:
                return False
            if order.get(f"{name}.input", -1) > order[self.tap.name]:
                return False
        return True

    def sites(self, mistake: Mistake) -> list[Site]:
        model, case = self.dump.model, self.dump.whole.case
        if mistake.needs and not case.has(mistake.needs):
            return []
        return [
            site
            for unit in map(self.dump.units.__getitem__, self.runs.units)
            if case.grids or unit.half == "text"
            for path in unit.paths
            for site in mistake.sites(model.get_submodule(path), path, model.config)
            if self._reaches_tap(site.path)
        ]

    def _making(
        self, base: Arithmetic, mistake: Mistake, at: Sequence[Site], value: float | None
    ) -> Arithmetic:
        paths, dump = {site.path for site in at}, self.dump

        def make(root: nn.Module, path: str) -> None:
            for site in mistake.sites(root, path, dump.model.config, dump.case.joined_steps):
                if site.path in paths:
                    mistake.make(site, value)

        return replace(base, mistake=make)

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
        if not (_passes(measures := run_tests(after)) or _passes(measures := run_tests(own))):
            return None
        shrunk = all(
            m.error**2 <= UNEXPLAINED * failed[m.test] ** 2 for m in measures if m.test in failed
        )
        # A fault below round-off shows in gains alone, and leaves the squared error as it was.
        in_rows = any(test in failed for test in ("row", "whitened row", "median row"))
        unit = stage.norms * noise.element_levels
        round_off = float(((twin - run.values[name]) / unit)[rows].square().mean())
        removed = in_rows and left - round_off <= UNEXPLAINED * (found - round_off)
        return left**0.5 if shrunk or removed else None

    def attempt(self, mistake: Mistake, at: Sequence[Site]) -> tuple[_Match | None, bool]:
        """The match, if any, and whether the mistake points the right way at all."""
        latest: dict[float | None, Replay] = {}

        def residual(value: float | None) -> Tensor:
            latest.clear()
            latest[value] = self.runs.replay(self._making(GOLDEN, mistake, at, value), {}, self.tap)
            return self._residual(latest[value])

        start, value, right, odd = self._residual(self.runs.golden), None, None, False
        if constant := mistake.constant:
            right = constant.right(at[0])
            fitted = constant.fitted and self.tap.kind != "choice"
            tries = constant.wrong_values(at[0])
            value = fit_constant(residual, tries, (right, start) if fitted and right else None)
            odd = not constant.plausible(at[0], value)
        left = self._residual(latest[value]) if value in latest else residual(value)
        change = (start - left).flatten()
        if not float(torch.cosine_similarity(start.flatten(), change, 0, eps=1e-150)) > 0.2:
            return None, False
        if isinstance(self.stage, Stage):
            honest = self._making(self.runs.honest, mistake, at, value)
            misfit = self._values_fit(latest[value], self.stage, honest, odd)
        else:
            misfit = self._choices_fit(latest[value], self.stage.margins)
        if misfit is None:
            return None, True
        fix = mistake.fix.format(value=f"{value or 0:.6g}", right=f"{right or 0:.6g}")
        surprise = abs(math.log(value / right)) if value and right else 0.0
        return _Match(
            misfit, Explanation(name=mistake.name, fix=fix, constant=value), surprise
        ), True

    def matches(self, mistakes: Iterable[Mistake]) -> Iterator[_Match]:
        partly: list[tuple[Mistake, Site]] = []
        found = False
        suspects = [(mistake, sites) for mistake in mistakes if (sites := self.sites(mistake))]
        for mistake, sites in progress(suspects, "diagnosing"):
            match, promising = self.attempt(mistake, sites)
            if match:
                found = True
                yield match
            elif promising and 1 < len(sites) <= LONE_SITES:
                partly += [(mistake, site) for site in sites]
        for mistake, site in [] if found else partly:
            if match := self.attempt(mistake, [site])[0]:
                only = f"{match.explanation.fix.removesuffix('.')} (only in {site.path})."
                yield match._replace(explanation=replace(match.explanation, fix=only))


def explain(
    runs: Runs, tap: Tap, outcome: Outcome, names: Iterable[str] = MISTAKES
) -> tuple[Explanation, ...]:
    """Those of the named mistakes that reproduce a failing tap, the best first."""
    if not runs.dump.value(tap)[runs.dump.frame(tap).held].isfinite().all():
        return ()
    matches = _Search(runs, tap, outcome).matches(MISTAKES[name] for name in names)
    ranked = sorted(matches, key=lambda match: match.misfit)
    close = [match for match in ranked if match.misfit <= RIVAL * ranked[0].misfit]

    def order(match: _Match) -> tuple[bool, bool, float]:
        # A fitted constant always fits a little better than the named mistake that gives it. Of
        # two constants that fit alike, the one that is less wrong is the likelier.
        worse = match.misfit > RIVAL**0.1 * ranked[0].misfit
        return match.explanation.constant is not None, worse, match.surprise

    named = {match.explanation.name: match.explanation for match in sorted(close, key=order)}
    return tuple(named.values())[:NAMES]
