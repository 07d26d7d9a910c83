"""The results of judging a dump, as plain data."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from kimi_ref import __version__

FORMAT_VERSION = 1
# Times the median token's error. Round-off seldom gets there, though another expert may.
FAR = {"far": 5.0, "very far": 25.0}
_PLOTTED = ("error_map", "tokens")  # too long for JSON
Verdict = Literal["pass", "fail", "inconclusive"]
Status = Literal["pass", "fail", "inconclusive", "given"]


@dataclass(frozen=True)
class Measure:
    """One of the tests on a tap, and its worst answer."""

    test: str  # as in "row" or "head gain"
    where: str  # as in "head 5"
    error: float
    budget: float
    usual_budget: float  # the median of all its answers' budgets
    widest_budget: float = 0.0  # the largest of them that is finite

    @property
    def share(self) -> float:
        return self.error / self.budget if self.budget else math.inf if self.error else 0.0


@dataclass(frozen=True, kw_only=True)
class TapResult:
    """Errors are a row's L2 error over the golden row's norm; for a choice, its shortfall."""

    name: str  # as the dump spells it
    tap: str  # as the golden model does
    status: Status  # "given": taken on trust, as the start of what was judged
    error: float = 0.0  # of the row that uses most of its budget
    budget: float = 0.0
    typical_error: float | None = None  # of the median row
    typical_budget: float | None = None
    rows: int = 0
    rows_over: int = 0
    flips: int = 0  # choices that differ from the golden model's within round-off
    taps_to_add: tuple[str, ...] = ()
    stretch: str | None = None  # all that it answers for, if that takes in untapped layers
    tests: tuple[Measure, ...] = ()

    @property
    def worst(self) -> Measure:
        """The test that comes closest to failing, or fails by most."""
        row = Measure("row", "", self.error, self.budget, self.budget)
        return max(self.tests, key=lambda measure: measure.share, default=row)

    @property
    def budget_used(self) -> float:
        return self.worst.share


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """A known mistake that reproduces the backend's output."""

    name: str
    fix: str
    constant: float | None = None  # the value that the backend seems to use


@dataclass(frozen=True, kw_only=True)
class Failure:
    """One distinct way in which a dump is wrong."""

    name: str  # of the first tap that fails in this way, as the dump spells it
    size: float  # the largest error of a row; for a choice, the share of rows that are wrong
    explanations: tuple[Explanation, ...] = ()
    pattern: tuple[str, ...] = ()  # what the error looks like
    passes_with: tuple[str, ...] = ()  # options of `kimi-ref diff`, any of which would explain it
    other_weights: bool = False  # the error is like that of weights that are not the source's
    also: tuple[str, ...] = ()  # later taps that fail in the same way


@dataclass(frozen=True, kw_only=True)
class TokenErrors:
    """Of outputs that were judged by how their errors are distributed."""

    tap: str
    unit: str  # " nats", or "" for an error relative to the golden logits
    errors: list[float]
    twins: list[list[float]]  # the plain twin's, then any rough twins'
    floor: float  # what storing the values costs
    scale: float  # the error of an unrelated model
    plain_16_bits: bool  # with nothing quantised


@dataclass(frozen=True, kw_only=True)
class Findings:
    """All that a report holds. `Report` adds the ways to show it."""

    taps: tuple[TapResult, ...]  # in the order of execution
    precision: dict[str, str]  # by half of the model
    declared: tuple[str, ...] = ()
    part: str | None = None  # what was judged, if not the whole model
    sampled: tuple[int, int] | None = None  # so many tokens were judged, of so many
    explanations: tuple[Explanation, ...] = ()  # of the first failure
    pattern: tuple[str, ...] = ()  # what the first failure's error looks like
    failures: tuple[Failure, ...] = ()  # each distinct one, the largest first
    diagnosed: bool = True  # whether known mistakes were tried
    doubt: str | None = None  # why there can be no pass, other than for lack of taps
    probe: str | None = None  # the kit's probe whose inputs the dump was held to
    exercised: tuple[str, ...] = ()  # mechanisms that these inputs reached
    idle: tuple[str, ...] = ()  # and those that they did not, each with what it lacked
    frozen: tuple[str, ...] = ()  # parameters that a training step does not train
    unrecognised: dict[str, list[str]] = field(default_factory=dict)  # name -> nearest taps
    set_aside: dict[str, str] = field(default_factory=dict)  # name -> why it was left out
    weights: tuple[dict[str, Any], ...] = ()  # name, distance, suspect and note of each tensor
    # The first failure's error by token and channel, pooled to a picture's size, and the
    # [rows, channels] that it covers.
    error_map: tuple[list[list[float]], tuple[int, int]] | None = field(default=None, repr=False)
    tokens: tuple[TokenErrors, ...] = field(default=(), repr=False)

    @property
    def verdict(self) -> Verdict:
        if self.first_failure is not None:
            return "fail"
        unsure = self.doubt or any(tap.status == "inconclusive" for tap in self.taps)
        return "inconclusive" if unsure else "pass"

    @property
    def first_failure(self) -> str | None:
        """The first tap that fails, as the dump spells it; failing that, a suspect weight."""
        taps = [tap.name for tap in self.taps if tap.status == "fail"]
        return next(iter(taps + [w["name"] for w in self.weights if w["suspect"]]), None)

    @property
    def diagnosis(self) -> list[str]:
        return [explanation.name for explanation in self.explanations]

    @property
    def taps_to_add(self) -> list[str]:
        return list(dict.fromkeys(name for tap in self.taps for name in tap.taps_to_add))

    @property
    def flips(self) -> int:
        return sum(tap.flips for tap in self.taps)

    @property
    def budget_used(self) -> float:
        return max(tap.budget_used for tap in self.taps)

    @property
    def largest_budget(self) -> float:
        rows = [m.widest_budget for tap in self.taps for m in tap.tests if m.test == "row"]
        return max(rows + [tap.budget for tap in self.taps])

    @property
    def sensitivity(self) -> dict[str, float]:
        """For each test, how large a fault it would have seen, in the passing tap where it is
        weakest: in any row, and in a typical one of everything else. Round-off may hide one
        budget's worth of a fault, so this is two."""
        found: dict[str, float] = {}
        for tap, measure in ((x, m) for x in self.taps if x.status == "pass" for m in x.tests):
            budgets = {measure.test: measure.usual_budget}
            if tap.tap.endswith(".grad"):
                budgets = {f"gradient's {measure.test}": measure.usual_budget}
            elif measure.test == "row":
                budgets = {"row": measure.widest_budget, "typical row": measure.usual_budget}
            for test, budget in budgets.items():
                found[test] = max(found.get(test, 0), 2 * budget)
        return found

    def failing_first(self, failure: Failure, result: TapResult | None = None) -> Self:
        """With a failure in the inputs, which come before every tap."""
        result = result or TapResult(name=failure.name, tap=failure.name, status="fail")
        return replace(
            self,
            taps=(result, *self.taps),
            explanations=failure.explanations,
            pattern=failure.pattern,
            failures=(failure, *self.failures),
            error_map=None,
        )

    def with_weights(self, entries: Sequence[dict[str, Any]]) -> Self:
        """With what comparing the port's own weights found."""
        unsure = [entry["name"] for entry in entries if entry["inconclusive"]]
        doubt = unsure and f"nothing explains how {unsure[0]} differs from the source's"
        failures = [
            replace(x, other_weights=x.other_weights and not entries) for x in self.failures
        ]
        return replace(
            self,
            weights=tuple(entries),
            failures=tuple(failures),
            doubt=self.doubt or doubt or None,
        )

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: an error that is not finite becomes null."""
        summary = ("verdict", "first_failure", "diagnosis", "taps_to_add", "flips")
        figures = ("budget_used", "largest_budget", "sensitivity")
        document = {name: getattr(self, name) for name in summary + figures}
        versions = {"format_version": FORMAT_VERSION, "kimi_ref_version": __version__}
        details = {name: value for name, value in asdict(self).items() if name not in _PLOTTED}
        return _strict(versions | document | details)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
