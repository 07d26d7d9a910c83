"""Sorts failing taps into distinct failures, so that each is diagnosed once and none is masked."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kimi_ref.parity.anchoring.runs import Runs
from kimi_ref.parity.anchoring.verdicts import Outcome
from kimi_ref.parity.diagnosis.options import declarations_for, like_other_weights, settings_for
from kimi_ref.parity.diagnosis.patterns import describe
from kimi_ref.parity.diagnosis.search import explain
from kimi_ref.parity.judge.stage import HUGE, Stage
from kimi_ref.parity.report.results import Failure, TapResult
from kimi_ref.parity.report.terminal import located
from kimi_ref.parity.run.taps import Tap
from kimi_ref.progress import note

LARGER = 5.0  # an error this many times that of an unexplained one like it is another failure
CLEARLY = 30.0  # budgets; a cause of this size would have shown wherever else it acts
SEARCHES = 8  # after so many, only an error that is `LARGER` than all so far gets its own


@dataclass(frozen=True)
class FailingTap:
    failure: Failure
    place: str  # alike in every layer that has the same mechanism there

    @property
    def mistake(self) -> str | None:
        return self.failure.explanations[0].name if self.failure.explanations else None

    def repeats(self, earlier: "FailingTap") -> bool:
        if self.mistake:
            return self.mistake == earlier.mistake
        unexplained = self.place == earlier.place and not earlier.mistake
        return unexplained and self.failure.size <= LARGER * earlier.failure.size


def _size(outcome: Outcome) -> float:
    if isinstance(stage := outcome.stage, Stage):
        largest = float(stage.row_errors.max())
        return largest if largest < HUGE else float("inf")
    return float(stage.flipped.sum() / stage.real.sum()) if stage.golden.valid.all() else 1.0


class Diagnoser:
    """Meets the failing taps in order. With `search` off it only describes them."""

    def __init__(self, search: bool, interactive: bool = False) -> None:
        self.search, self.interactive, self.distinct = search, interactive, list[FailingTap]()
        self._failed: set[Tap] = set()

    def examine(self, runs: Runs, tap: Tap, outcome: Outcome, result: TapResult) -> FailingTap:
        if self.search and self.interactive:
            try:
                if not self.distinct:
                    note(f"{located(result)}. Diagnosing; Ctrl-C skips that.")
                return self._examine(runs, tap, outcome)
            except KeyboardInterrupt:  # every run is on a copy, so none is left half done
                self.search = False
                note("Diagnosis skipped. Judging the remaining taps; Ctrl-C again to quit.")
        return self._examine(runs, tap, outcome)

    def _examine(self, runs: Runs, tap: Tap, outcome: Outcome) -> FailingTap:
        dump = runs.dump
        self._failed.add(tap)
        mechanism = type(dump.model.get_submodule(tap.module)).__name__
        place = re.sub(r"\.\d+", "", tap.name) + f" {mechanism}"
        failure = Failure(name=dump.source.spelling(tap.name), size=_size(outcome))
        # Most often it is a mistake that has been found already, which is quick to confirm.
        known = [earlier.mistake for earlier in self.distinct if earlier.mistake]
        found = FailingTap(replace(failure, explanations=explain(runs, tap, outcome, known)), place)
        if any(map(found.repeats, self.distinct)):
            return found
        largest = max((earlier.failure.size for earlier in self.distinct), default=0.0)
        pattern = describe(runs, tap, outcome)
        if self.search and (len(self.distinct) < SEARCHES or failure.size > LARGER * largest):
            named = explain(runs, tap, outcome)
            held = dump.graph.held_in[tap.unit]
            passed = (x.is_branch and x not in self._failed for x in held[: held.index(tap)])
            local = outcome.share > CLEARLY and any(passed)
            options = settings_for(named) if named else declarations_for(runs, tap, outcome, local)
            failure = replace(failure, explanations=named, passes_with=tuple(options))
            shapeless = not (named or failure.passes_with or pattern[1:])
            if shapeless and isinstance(outcome.stage, Stage):
                failure = replace(failure, other_weights=like_other_weights(outcome.stage))
        pattern = pattern[: 1 if failure.explanations else None]
        self.distinct.append(found := FailingTap(replace(failure, pattern=pattern), place))
        return found


def distinct_failures(taps: Iterable[FailingTap]) -> list[Failure]:
    """In the order of their first taps. Each has the size of its largest."""
    groups: dict[FailingTap, list[Failure]] = {}
    for tap in taps:
        groups.setdefault(next(filter(tap.repeats, groups), tap), []).append(tap.failure)
    return [
        replace(first, also=tuple(x.name for x in rest), size=max(x.size for x in (first, *rest)))
        for first, *rest in groups.values()
    ]
