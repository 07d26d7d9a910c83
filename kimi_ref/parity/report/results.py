"""The results of judging a dump, as plain data."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1
Verdict = Literal["pass", "fail", "inconclusive"]
Status = Literal["pass", "fail", "inconclusive", "given"]


@dataclass(frozen=True, kw_only=True)
class TapResult:
    """Errors are a row's L2 error over the golden row's norm; for a choice, its shortfall."""

    name: str  # as the dump spells it
    tap: str  # as the golden model does
    status: Status  # "given": taken on trust, as the start of what was judged
    error: float = 0.0  # of the worst row
    budget: float = 0.0
    typical_error: float | None = None  # of the median row
    typical_budget: float | None = None
    rows: int = 0
    rows_over: int = 0
    flips: int = 0  # choices that differ from the golden model's within round-off
    taps_to_add: tuple[str, ...] = ()

    @property
    def budget_used(self) -> float:
        worst = self.error / self.budget if self.budget else math.inf if self.error else 0.0
        if self.typical_error is None or not self.typical_budget:
            return worst
        return max(worst, self.typical_error / self.typical_budget)


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """A known mistake that reproduces the backend's output."""

    name: str
    fix: str
    constant: float | None = None  # the value that the backend seems to use


@dataclass(frozen=True, kw_only=True)
class Findings:
    """All that a report holds. `Report` adds the ways to show it."""

    taps: tuple[TapResult, ...]  # in the order of execution
    precision: dict[str, str]  # by half of the model
    declared: tuple[str, ...] = ()
    part: str | None = None  # what was judged, if not the whole model
    explanations: tuple[Explanation, ...] = ()
    pattern: tuple[str, ...] = ()  # what the first failure's error looks like
    idle: tuple[str, ...] = ()  # mechanisms that these inputs did not exercise
    unrecognised: dict[str, list[str]] = field(default_factory=dict)  # name -> nearest taps
    weights: tuple[dict[str, Any], ...] = ()  # name, distance, suspect and note of each tensor
    # The first failure's error by token and channel, pooled to a picture's size, and the
    # [rows, channels] that it covers.
    error_map: tuple[list[list[float]], tuple[int, int]] | None = field(default=None, repr=False)

    @property
    def verdict(self) -> Verdict:
        if self.first_failure is not None:
            return "fail"
        return "inconclusive" if any(tap.status == "inconclusive" for tap in self.taps) else "pass"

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
        return max(tap.budget for tap in self.taps)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: an error that is not finite becomes null."""
        summary = ("verdict", "first_failure", "diagnosis", "taps_to_add", "flips")
        document = {
            name: getattr(self, name) for name in (*summary, "budget_used", "largest_budget")
        }
        details = {name: value for name, value in asdict(self).items() if name != "error_map"}
        return _strict({"format_version": FORMAT_VERSION} | document | details)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
