"""A report as one self-contained HTML page. Whatever came from a dump is escaped."""

import base64
import io
from collections.abc import Iterable, Iterator
from html import escape
from typing import TYPE_CHECKING

from kimi_ref import __version__
from kimi_ref.errors import printable
from kimi_ref.parity.report.figures import (
    depth_figure,
    failure_figure,
    has_matplotlib,
    token_figure,
)
from kimi_ref.parity.report.results import Findings
from kimi_ref.parity.report.terminal import MARKS, by_suspicion, figures_of, headline, summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STYLE = """
.kimi-ref {font: 15px/1.45 system-ui, sans-serif; max-width: 54rem; margin: auto; padding: 1rem;
  color: #1c2128; background: #fff; overflow-wrap: anywhere}
.kimi-ref .verdict {font-size: 1.2rem; margin: 0 0 1rem; padding: .6rem .8rem; color: #fff;
  border-radius: 4px}
.kimi-ref p.pass {background: #1b7f5c} .kimi-ref p.fail {background: #c62828}
.kimi-ref p.inconclusive {background: #8a6508}
.kimi-ref .title, .kimi-ref summary {font-size: 1rem; font-weight: 600; margin: 1.2rem 0 .3rem}
.kimi-ref img {max-width: 100%}
.kimi-ref table {border-collapse: collapse}
.kimi-ref th, .kimi-ref td {text-align: left; vertical-align: top; padding: .1rem 1rem .1rem 0}
.kimi-ref th, .kimi-ref td:not(:last-child) {white-space: nowrap}
.kimi-ref details td {font: 13px/1.5 ui-monospace, monospace}
.kimi-ref tr.fail td {color: #c62828; font-weight: 700}
.kimi-ref tr.inconclusive td {color: #8a6508}
"""
WEIGHTS_LISTED = 500


def escaped(value: object) -> str:
    return escape(printable(str(value)))


def picture(title: str, figure: "Figure") -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", metadata={"Software": None})
    data = base64.b64encode(buffer.getvalue()).decode()
    image = f'<img alt="{escaped(title)}" src="data:image/png;base64,{data}">'
    return f'<p class="title"><b>{escaped(title)}</b></p>{image}'


def table(title: str, columns: str, rows: Iterable[tuple[str, ...]], unfolded: bool) -> str:
    """Each row starts with its status."""
    head = "".join(f"<th>{name}</th>" for name in columns.split(","))
    body = "\n".join(
        f'<tr class="{status}">' + "".join(f"<td>{escaped(cell)}</td>" for cell in cells) + "</tr>"
        for status, *cells in rows
    )
    grid = f"<table><tr>{head}</tr>{body}</table>"
    return f"<details{' open' * unfolded}><summary>{title}</summary>{grid}</details>"


def _sections(report: Findings, unfolded: bool) -> Iterator[str]:
    yield f'<p class="verdict {report.verdict}"><b>{escaped(headline(report))}</b></p><table>'
    yield from (
        f"<tr><th>{label}</th><td>{escaped(text)}</td></tr>" for label, text in summary(report)
    )
    yield "</table>"
    if len(report.taps) > len(report.tokens):
        yield picture("Error against budget, by depth", depth_figure(report))
    yield from (picture(f"Each token's {x.tap}", token_figure(x)) for x in report.tokens)
    if figure := failure_figure(report):
        yield picture(f"The error at {report.first_failure}", figure)
    taps = (
        (t.status, MARKS[t.status], *figures_of(t), str(t.flips or ""), t.name) for t in report.taps
    )
    yield table("Every tap", ",error,budget,used,flips,tap", taps, unfolded)
    if report.weights:
        weights = (
            ("fail" if w["suspect"] else "pass", f"{w['distance']:.1e}", w["name"], w["note"] or "")
            for w in by_suspicion(report)[:WEIGHTS_LISTED]
        )
        yield table("Weights, furthest first", "distance,weight,note", weights, unfolded)


def fragment(body: str) -> str:
    """Styled so that it can stand inside another page, such as a notebook."""
    footer = f"<p><small>kimi-ref {__version__}</small></p>"
    return f'<style>{STYLE}</style><div class="kimi-ref">{body}{footer}</div>'


def document(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escaped(title)}</title></head><body>{fragment(body)}</body></html>\n"
    )


def render(report: Findings) -> str:
    return document(headline(report), "\n".join(_sections(report, unfolded=True)))


def render_in_notebook(report: Findings) -> str | None:
    return fragment("\n".join(_sections(report, unfolded=False))) if has_matplotlib() else None
