"""What `diff` returns."""

from kimi_ref.parity.report import page, terminal
from kimi_ref.parity.report.results import Explanation, Failure, Findings, Measure, TapResult

__all__ = ["Explanation", "Failure", "Measure", "Report", "TapResult"]


class Report(Findings):
    def __str__(self) -> str:
        return terminal.render(self)

    def summary(self) -> str:
        """The printed report without its table of taps."""
        return terminal.render(self, table=False)

    def __repr__(self) -> str:
        return f"<Report {self.summary().splitlines()[0]}>"

    def to_html(self) -> str:
        """One self-contained page. Needs the `plot` extra."""
        return page.render(self)

    def _repr_html_(self) -> str | None:
        return page.render_in_notebook(self)
