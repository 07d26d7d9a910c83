"""What `check` returns."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kimi_ref import __version__
from kimi_ref.backends.checking.shapes import Shape
from kimi_ref.backends.checking.traffic import Traffic
from kimi_ref.parity.probes.idle import idle_in_all
from kimi_ref.parity.report import Report
from kimi_ref.parity.report.results import Verdict
from kimi_ref.parity.report.terminal import MARKS, printable, render

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Run:
    """One input, run and judged."""

    shape: Shape | Traffic | str | None  # None if the inputs were given; for a server, in words
    report: Report | None = None  # of the taps that could be judged
    error: str | None = None  # what the backend raised
    malformed: dict[str, str] = field(default_factory=dict)  # tap -> how its shape or type is off
    dump: Path | None = None  # where a failure was saved
    replay: str | None = None  # the command that runs it again

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.report is None or self.malformed else self.report.verdict

    @property
    def label(self) -> str:
        return str(self.shape or "the given inputs")

    @property
    def problems(self) -> list[str]:
        wrong = self.report and self.report.first_failure
        return [
            *([f"wrong values at {wrong}"] if wrong else []),
            *(f"wrong output {name}: {how}" for name, how in self.malformed.items()),
            *([f"runtime error: {self.error}"] if self.error else []),
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "shape": asdict(self.shape) if isinstance(self.shape, Shape | Traffic) else self.shape,
            "verdict": self.verdict,
            "problems": self.problems,
            "dump": self.dump and str(self.dump),
            "replay": self.replay,
            "report": self.report and self.report.to_dict(),
        }


def _saved(run: Run) -> Iterator[str]:
    lines = {"Saved:": run.dump, "Replay:": run.replay}
    return (f"  {label:12}{text}" for label, text in lines.items() if text)


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    backend: str
    version: str | None  # of its first package
    artifact: Path | None
    runs: tuple[Run, ...]
    failures: tuple[Run, ...] = ()  # the smallest input for each different way of failing
    part: str | None = None  # what was judged, if no run reached the whole model
    notes: tuple[str, ...] = ()
    stand_ins: tuple[str, ...] = ()  # the backend's ops that were replaced, and so not judged

    @property
    def verdict(self) -> Verdict:
        verdicts = {run.verdict for run in self.runs}
        return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "inconclusive"

    @property
    def reports(self) -> list[Report]:
        return [run.report for run in self.runs if run.report]

    @property
    def report(self) -> Report | None:
        """The first failure's; without one, that of the run furthest from a pass."""
        if self.failures:
            return self.failures[0].report
        return max(self.reports, key=lambda r: (r.verdict != "pass", r.budget_used), default=None)

    @property
    def first_failure(self) -> str | None:
        if not self.failures:
            return None
        malformed = next(iter(self.failures[0].malformed), None)
        return (self.report.first_failure if self.report else None) or malformed

    @property
    def diagnosis(self) -> list[str]:
        """The known mistakes that explain any of the failures."""
        reports = [run.report for run in self.failures if run.report]
        return list(dict.fromkeys(name for report in reports for name in report.diagnosis))

    @property
    def budget_used(self) -> float:
        return max((report.budget_used for report in self.reports), default=0.0)

    @property
    def idle(self) -> list[str]:
        """The mechanisms that every run left idle."""
        exercised = {name for report in self.reports for name in report.exercised}
        return idle_in_all(exercised, [line for report in self.reports for line in report.idle])

    def to_dict(self) -> dict[str, Any]:
        used = self.budget_used
        return {
            "format_version": FORMAT_VERSION,
            "kimi_ref_version": __version__,
            "verdict": self.verdict,
            "first_failure": self.first_failure,
            "diagnosis": self.diagnosis,
            "budget_used": used if used < float("inf") else None,
            "backend": self.backend,
            "version": self.version,
            "artifact": self.artifact and str(self.artifact),
            "part": self.part,
            "idle": self.idle,
            "notes": list(self.notes),
            "stand_ins": list(self.stand_ins),
            "failures": [run.to_dict() for run in self.failures],
            "runs": [run.to_dict() for run in self.runs],
        }

    def _headline(self) -> str:
        subject = " ".join(filter(None, [self.backend, self.version]))
        subject += f" on {self.artifact}" if self.artifact else ""
        count = sum(run.verdict == self.verdict for run in self.runs)
        runs = f"{count} of {len(self.runs)} run{'s' * (len(self.runs) != 1)}"
        if self.verdict != "pass":
            return f"{self.verdict.upper()}: {subject}, in {runs}"
        scope = f" (only part of the model was judged: {self.part})" if self.part else ""
        largest = max(report.largest_budget for report in self.reports)
        return f"PASS{scope}: {subject}, in {runs}, the largest budget being {largest:.1e}"

    def _lines(self) -> Iterator[str]:
        yield self._headline()
        yield from (f"  Note: {note}" for note in self.notes)
        if self.stand_ins:
            yield "  Stood in for, and so not judged:"
            yield from (f"    {op}" for op in self.stand_ins)
        if self.verdict == "pass" and self.idle:
            yield f"  Left idle: {'; '.join(self.idle)}"
        yield from ("", f"{'':8}{'used':>8}  input")
        for run in self.runs:
            used = f"{run.report.budget_used:8.2g}" if run.report else " " * 8
            yield f"{MARKS[run.verdict]:8}{used}  {run.label}"
        if self.verdict != "fail" and (report := self.report):
            if self.verdict == "inconclusive" or (report.tokens and not self.runs[1:]):
                yield from ("", *render(replace(report, idle=()), table=False).splitlines())
            yield from (line for run in self.runs for line in _saved(run))
        for run in self.failures:
            yield from ("", f"Fails with {run.label}")
            yield from (f"  {problem}" for problem in run.problems)
            if run.report and run.report.verdict == "fail":
                yield from render(replace(run.report, idle=()), table=False).splitlines()[1:]
            yield from _saved(run)

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def __repr__(self) -> str:
        return f"<CheckResult {printable(self._headline())}>"
