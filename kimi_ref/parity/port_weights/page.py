"""A comparison as one self-contained HTML page, with a picture of what each stage costs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kimi_ref.parity.port_weights.cost import Cost
from kimi_ref.parity.port_weights.results import (
    FORMAT_COLUMNS,
    STAGE_COLUMNS,
    Results,
    format_row,
    headline,
    remarks,
    stage_row,
)
from kimi_ref.parity.report.figures import has_matplotlib, new_figure
from kimi_ref.parity.report.page import document, escaped, fragment, picture, table
from kimi_ref.weights.part import is_vision, layer_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ATTENTION, _FEED_FORWARD = ("attention", "#2f6db5"), ("feed-forward", "#e08a1e")
_BRANCHES = {"self_attn": _ATTENTION, "wo": _ATTENTION}
_BRANCHES |= {"mlp": _FEED_FORWARD, "block_sparse_moe": _FEED_FORWARD}
_LABELS = 16  # at most, along the depth
_PATTERNS = 200  # at most, for each finding


def _place(stage: str) -> str:
    if (layer := layer_of(stage)) is not None:
        return f"layer {layer}"
    return "vision" if is_vision(stage) else "head" if stage == "logits" else ""


def stage_figure(cost: Cost) -> "Figure":
    """A bar for the error that each stage adds, and a dot for what bfloat16 would."""
    figure = new_figure()
    axes, stages = figure.subplots(), cost.stages
    kinds = [_BRANCHES.get(s.stage.rpartition(".")[2], ("other", "#7a8591")) for s in stages]
    for label, colour in dict.fromkeys(kinds):
        places = [n for n, kind in enumerate(kinds) if kind[0] == label and stages[n].added]
        if places:
            axes.bar(places, [stages[n].added for n in places], color=colour, label=label)
    axes.plot([stage.bfloat16 for stage in stages], "k.", markersize=4, label="plain bfloat16")
    starts = {_place(stage.stage): n for n, stage in reversed(list(enumerate(stages)))}
    shown = sorted(filter(None, starts), key=starts.__getitem__)[:: len(starts) // _LABELS + 1]
    axes.set_xticks([starts[name] - 0.5 for name in shown], shown, ha="left", fontsize=8)
    lowest = min((stage.bfloat16 for stage in stages if stage.bfloat16), default=1e-4)
    highest = max(max(stage.added, stage.bfloat16, lowest) for stage in stages)
    axes.set(ylim=(lowest / 3, highest * 2), yscale="log")
    axes.set(xlabel="stages, in the order of execution", ylabel="error added, over the stream")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _sections(results: Results, unfolded: bool) -> Iterator[str]:
    status = {"sound": "pass", "suspect": "fail"}.get(results.verdict, results.verdict)
    yield f'<p class="verdict {status}"><b>{escaped(headline(results))}</b></p><table>'
    yield from (
        f"<tr><th>{name}</th><td>{escaped(text)}</td></tr>" for name, text in remarks(results)
    )
    yield "</table>"
    for finding in results.findings:
        title = f"{finding.kind}: in {finding.tensors:,}"
        rows = [("fail", "worst", f"{finding.worst}: {finding.note}")]
        rows += [("pass", "in", pattern) for pattern in finding.patterns[:_PATTERNS]]
        if (more := len(finding.patterns) - _PATTERNS) > 0:
            rows.append(("pass", "and", f"{more:,} more patterns, which --json lists"))
        yield table(title, "", rows, True)
    formats = (("pass", *format_row(summary)) for summary in results.formats)
    yield table("Distance from the source", ",".join(FORMAT_COLUMNS), formats, True)
    if results.cost:
        yield picture("What each stage costs", stage_figure(results.cost))
        ranked = sorted(results.cost.stages, key=lambda stage: -stage.added)
        stages = (("pass", *stage_row(stage)) for stage in ranked)
        yield table("Every stage, costliest first", ",".join(STAGE_COLUMNS), stages, unfolded)


def render(results: Results) -> str:
    return document(headline(results), "\n".join(_sections(results, unfolded=True)))


def render_in_notebook(results: Results) -> str | None:
    return fragment("\n".join(_sections(results, unfolded=False))) if has_matplotlib() else None
