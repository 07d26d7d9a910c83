"""Re-runs the first failing stage under each known mistake, and names those that reproduce it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kimi_ref.parity.diagnosis.fitting import fit_constant
from kimi_ref.parity.judge.budget import Budget, derive_budget
from kimi_ref.parity.judge.choices import same_sets
from kimi_ref.parity.judge.replay import GOLDEN, Arithmetic, Run, row_errors
from kimi_ref.parity.judge.window import Window
from kimi_ref.parity.mistakes import MISTAKES, Mistake
from kimi_ref.parity.mistakes.catalogue import Site
from kimi_ref.parity.report import Explanation, TapResult
from kimi_ref.parity.taps.table import Tap
from kimi_ref.progress import progress

NAMES = 2
# Close to the budget many changes would nudge an error back under it. A mistake is named only if
# it leaves no more than this share of the squared error that round-off does not account for.
UNEXPLAINED = 0.25
RIVAL = 1.1  # a second name fits within this factor of the best
LONE_SITES = 4  # among up to this many places, a mistake is also tried in each alone


class _Match(NamedTuple):
    misfit: float
    explanation: Explanation


class _Failure:
    def __init__(self, window: Window, tap: Tap, result: TapResult) -> None:
        self.window, self.evidence, self.tap = window, window.evidence, tap
        self.budget = Budget(result.budget, result.typical_budget or result.budget)
        self.held, self.errors = self.evidence.frame(tap).held, window.errors(tap)
        self.margins = {s.name: window.budget(s).worst for s in window.open_choices(tap)}

    def _reaches_tap(self, path: str) -> bool:
        """Whether a module runs before the tap, and no tap on the way overwrites its result."""
        order, parts = self.window.replayer.order, path.split(".")
        for name in (".".join(parts[:n]) for n in range(len(parts), 0, -1)):
            if name in self.evidence.taps and order[name] < order[self.tap.name]:
                return False
            if order.get(f"{name}.input", -1) > order[self.tap.name]:
                return False
        return True

    def sites(self, mistake: Mistake) -> list[Site]:
        model, case = self.evidence.model, self.evidence.case
        if mistake.needs and not case.has(mistake.needs):
            return []
        units = [self.evidence.units[n] for n in self.window.units]
        return [
            site
            for unit in units
            if case.grids or (unit.half == "text")
            for path in unit.paths
            for site in mistake.sites(model.get_submodule(path), path, model.config)
            if self._reaches_tap(site.path)
        ]

    def _making(
        self, base: Arithmetic, mistake: Mistake, at: Sequence[Site], value: float | None
    ) -> Arithmetic:
        paths, evidence = {site.path for site in at}, self.evidence

        def make(root: nn.Module, path: str) -> None:
            for site in mistake.sites(root, path, evidence.model.config, evidence.case.steps):
                if site.path in paths:
                    mistake.make(site, value)

        return replace(base, mistake=make)

    def _steady(self, run: Run) -> Tensor:
        """[R] the rows in whose token no choice that went unrecorded is a near-tie."""
        rows, token = self.held.clone(), self.evidence.frame(self.tap).token
        for name, margin in self.margins.items():
            if token is not None and name in run.contests:
                rows &= (run.contests[name].lead > margin)[token]
        return rows

    def _residual(self, run: Run) -> Tensor:
        """[R, width] what the dump has beyond a run, in units of the golden rows' norms."""
        if self.tap.kind == "choice":
            return self.window.errors(self.tap, run).nan_to_num(posinf=1.0)[:, None]
        ours, golden = run.values[self.tap.name], self.window.golden.values[self.tap.name]
        residual = (self.window.replayer.theirs(self.tap, ours) - ours) / golden.norm(
            dim=1, keepdim=True
        )
        return residual.nan_to_num(1e6, 1e6, -1e6).masked_fill(~self._steady(run)[:, None], 0)

    def _reproduces(self, run: Run, honest: Arithmetic) -> float | None:
        """How far a mistaken run is from the dump, if round-off can account for that."""
        rows, window, name = self._steady(run), self.window, self.tap.name
        before, after = self.errors[rows], window.errors(self.tap, run)[rows]
        if self.tap.kind == "choice":
            contest = run.contests[name]
            fits = self.budget.share(after) <= 1 < self.budget.share(before)
            return float((~same_sets(contest.used, contest.own))[rows].sum()) + 1 if fits else None
        if self.budget.share(before) <= 1 or not after.square().sum() < before.square().sum():
            return None
        # The mistake changes what round-off costs, as a sharper softmax does.
        twin = window.replay(honest, run.choices, self.tap)
        rounding = row_errors(twin.values[name], run.values[name])[rows]
        budget = Budget(*map(max, self.budget, derive_budget([rounding], window.dtype(self.tap))))
        noise, left, found = (float(x.square().mean()) for x in (rounding, after, before))
        fits = budget.share(after) <= 1 and left - noise <= UNEXPLAINED * (found - noise)
        return left**0.5 if fits else None

    def attempt(self, mistake: Mistake, at: Sequence[Site]) -> tuple[_Match | None, bool]:
        """The match, if any, and whether the mistake points the right way at all."""
        runs: dict[float | None, Run] = {}

        def residual(value: float | None) -> Tensor:
            runs.clear()
            runs[value] = self.window.replay(self._making(GOLDEN, mistake, at, value), {}, self.tap)
            return self._residual(runs[value])

        start, value, right = self._residual(self.window.golden), None, None
        if constant := mistake.constant:
            right = constant.right(at[0])
            fitted = constant.fitted and self.tap.kind != "choice"
            tries = constant.wrong_values(at[0])
            value = fit_constant(residual, tries, (right, start) if fitted and right else None)
        left = self._residual(runs[value]) if value in runs else residual(value)
        change = (start - left).flatten()
        promising = float(torch.cosine_similarity(start.flatten(), change, 0, eps=1e-150)) > 0.3
        honest = self._making(self.window.honest, mistake, at, value)
        if not promising or (misfit := self._reproduces(runs[value], honest)) is None:
            return None, promising
        fix = mistake.fix.format(value=f"{value or 0:.6g}", right=f"{right or 0:.6g}")
        return _Match(misfit, Explanation(name=mistake.name, fix=fix, constant=value)), True


def _matches(failure: _Failure) -> Iterator[_Match]:
    partly: list[tuple[Mistake, Site]] = []
    found = False
    suspects = [(m, sites) for m in MISTAKES.values() if (sites := failure.sites(m))]
    for mistake, sites in progress(suspects, "diagnosing"):
        match, promising = failure.attempt(mistake, sites)
        if match:
            found = True
            yield match
        elif promising and 1 < len(sites) <= LONE_SITES:
            partly += [(mistake, site) for site in sites]
    for mistake, site in [] if found else partly:
        if match := failure.attempt(mistake, [site])[0]:
            only = f"{match.explanation.fix.removesuffix('.')} (only in {site.path})."
            yield match._replace(explanation=replace(match.explanation, fix=only))


def explain(window: Window, tap: Tap, result: TapResult) -> tuple[Explanation, ...]:
    if not window.evidence.value(tap)[window.evidence.frame(tap).held].isfinite().all():
        return ()
    matches = sorted(_matches(_Failure(window, tap, result)), key=lambda match: match.misfit)
    close = [match.explanation for match in matches if match.misfit <= RIVAL * matches[0].misfit]
    # A fitted constant always fits a little better than the named slip that gives it.
    close.sort(key=lambda explanation: explanation.constant is not None)
    return tuple({explanation.name: explanation for explanation in close}.values())[:NAMES]
