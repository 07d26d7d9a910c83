"""The questions that are asked of a stage's error, each against the twins' answers to it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kimi_ref.parity.judge.gains import regressions
from kimi_ref.parity.judge.noise import TINY, rms
from kimi_ref.parity.judge.rounding import rounding
from kimi_ref.parity.judge.stage import Stage
from kimi_ref.parity.report.results import Measure

POOLED_ROWS = 8  # fewer rows than this have no meaningful median


def worst(test: str, errors: Tensor, budgets: Tensor, name: Callable[[int], str]) -> Measure:
    """The one among many answers that uses most of its budget."""
    n = int((errors / budgets).nan_to_num(0, torch.inf).argmax())
    usual = float(budgets.nan_to_num(posinf=torch.nan).nanmedian())  # of those that are finite
    widest = float(budgets.nan_to_num(posinf=0).max())
    return Measure(test, name(n), float(errors[n]), float(budgets[n]), usual, widest)


def _worst_row(test: str, stage: Stage, errors: Tensor, budgets: Tensor) -> Iterator[Measure]:
    if len(rows := stage.rows.nonzero().flatten()):
        yield worst(test, errors[rows], budgets[rows], lambda n: f"row {int(rows[n])}")


def each_row(stage: Stage) -> Iterator[Measure]:
    """One destroyed row cannot hide in an average."""
    return _worst_row("row", stage, stage.row_errors, stage.noise.row_budgets)


def each_whitened_row(stage: Stage) -> Iterator[Measure]:
    """With each channel weighed by its own noise, a massive channel cannot hide the rest."""
    budgets = stage.noise.whitened_row_budgets
    return _worst_row("whitened row", stage, rms(stage.whitened, 1), budgets)


def median_row(stage: Stage) -> Iterator[Measure]:
    """A small fault in every row cannot hide under the room that the worst row needs."""
    noise, rows = stage.noise, stage.pooled
    if rows.sum() >= POOLED_ROWS:
        levels = noise.row_levels[rows]
        together = (noise.samples[:, rows] / levels[:, None].clamp(min=TINY)).flatten(1)[:, None]
        budget = float(noise.multiple(together) * levels.median() + rounding(noise.dtype) / 2)
        error = float(stage.row_errors[rows].median())
        yield Measure("median row", "the median row", error, budget, budget)


def each_channel(stage: Stage) -> Iterator[Measure]:
    """One wrong channel among thousands hardly moves its row."""
    noise, rows = stage.noise, stage.pooled
    if rows.sum() >= POOLED_ROWS:
        # Rows that are much alike, as in a flat image, may all share one error in a channel.
        budgets = torch.full_like(stage.error[0], noise.widest_multiple)
        yield worst("whitened channel", rms(stage.whitened[rows], 0), budgets, "channel {}".format)


def each_component(stage: Stage) -> Iterator[Measure]:
    """No head, expert, branch or group of rows is too large or too small."""
    for regression in regressions(stage):
        if regression.energies.any():
            components, gains = regression.components, regression.gains.abs()
            yield worst(f"{components.kind} gain", gains, regression.budgets, components.name)


def run_tests(stage: Stage) -> list[Measure]:
    tests = (each_row, each_whitened_row, median_row, each_channel, each_component)
    return [measure for test in tests for measure in test(stage)]


def row_shares(stage: Stage) -> Tensor:
    """[R] how much of its budget each row uses, by the stricter of the two tests of a row."""
    plain = stage.row_errors / stage.noise.row_budgets
    return plain.maximum(rms(stage.whitened, 1) / stage.noise.whitened_row_budgets)
