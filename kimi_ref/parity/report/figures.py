"""A report's two pictures."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from kimi_ref.errors import InputError
from kimi_ref.parity.report.results import Findings, TokenErrors
from kimi_ref.weights.part import is_vision, layer_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STYLES = {
    "pass": ("#1b7f5c", "o", "error, within budget"),
    "inconclusive": ("#b8860b", "s", "error, inconclusive"),
    "fail": ("#c62828", "X", "error, over budget"),
}
LABELS = 16  # at most, along the depth


def has_matplotlib() -> bool:
    return find_spec("matplotlib") is not None


def require_matplotlib() -> None:
    if not has_matplotlib():
        raise InputError("the HTML report needs matplotlib: pip install 'kimi-ref[plot]'")


def new_figure() -> "Figure":
    require_matplotlib()
    from matplotlib.figure import Figure

    return Figure(figsize=(8.5, 3), dpi=100, layout="constrained")


def _section(tap: str) -> str:
    if (layer := layer_of(tap)) is not None:
        return f"layer {layer}"
    if is_vision(tap) or tap in ("pixel_values", "grid_thws"):
        return "vision"
    return "embedding" if "embed" in tap else "head"


def depth_figure(report: Findings) -> "Figure":
    """Each tap's error against its budget, in the order of execution."""
    figure = new_figure()
    axes = figure.subplots()
    taps = [tap for tap in report.taps if tap.budget]
    budgets = np.array([tap.budget for tap in taps] or [1.0])
    finite = [tap.error for tap in taps if np.isfinite(tap.error)]
    low, high = budgets.min() / 100, max(budgets.max(), *finite, 0) * 3
    axes.stairs(
        budgets,
        np.arange(len(budgets) + 1) - 0.5,
        baseline=low / 2,
        fill=True,
        color="#dde3ea",
        label="budget",
    )
    for status, (colour, marker, label) in STYLES.items():
        if places := [n for n, tap in enumerate(taps) if tap.status == status]:
            errors = np.clip([taps[n].error for n in places], low, high)
            size = 45 if status == "fail" else 12
            axes.scatter(places, errors, size, colour, marker=marker, label=label)
    starts: dict[str, int] = {}
    for n, tap in enumerate(taps):
        if _section(tap.tap) != "embedding":
            starts.setdefault(_section(tap.tap), n)
    shown = list(starts)[:: len(starts) // LABELS + 1]
    axes.set_xticks([starts[name] - 0.5 for name in shown], shown, ha="left", fontsize=8)
    axes.set(yscale="log", ylim=(low / 2, high * 2), xlim=(-1, len(budgets)))
    axes.set(xlabel="taps, in the order of execution", ylabel="relative error of the worst row")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def token_figure(tokens: TokenErrors) -> "Figure":
    """Each token's error beside the twins'."""
    figure = new_figure()
    axes, places = figure.subplots(), np.arange(len(tokens.errors))
    low, high = tokens.floor / 2, max(10 * tokens.scale, tokens.floor)
    for n, twin in enumerate(tokens.twins):
        label = None if n else "honest twins"
        axes.scatter(places, np.clip(twin, low, high), 10, "#b4bfcc", lw=0, label=label)
    axes.scatter(places, np.clip(tokens.errors, low, high), 6, "#1c2128", lw=0, label="this port")
    axes.set(yscale="log", xlabel="token, in the dump's order")
    axes.set(ylabel=f"error{tokens.unit and ' in'}{tokens.unit}")
    figure.legend(loc="outside upper center", ncols=2, frameon=False, markerscale=2)
    return figure


def failure_figure(report: Findings) -> "Figure | None":
    """The first failure's error, by token and channel."""
    if report.error_map is None:
        return None
    figure = new_figure()
    from matplotlib.colors import LogNorm

    cells, (rows, channels) = report.error_map
    errors = np.array(cells).T
    top = max(errors[errors < 1e30].max(initial=0), 1e-30)
    axes = figure.subplots()
    image = axes.imshow(
        errors.clip(top / 1000, top * 2),
        norm=LogNorm(top / 1000, top),
        cmap="magma",
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, rows - 0.5, channels - 0.5, -0.5),
    )
    axes.set(xlabel="token or patch (a batch's rows follow one another)", ylabel="channel")
    figure.colorbar(image, label="error over the row's RMS")
    return figure
