"""What a failing tap's error looks like, in words and as a picture."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.precision import held_in
from kimi_ref.parity.anchoring.runs import Runs
from kimi_ref.parity.anchoring.verdicts import Outcome
from kimi_ref.parity.diagnosis.structure import (
    listed,
    shared_by_wrong_rows,
    wrong_gains,
    wrong_heads,
)
from kimi_ref.parity.dtypes import dtype_name
from kimi_ref.parity.judge.noise import rms
from kimi_ref.parity.judge.rounding import MULTIPLE
from kimi_ref.parity.judge.stage import Stage
from kimi_ref.parity.run.rows import Rows
from kimi_ref.parity.run.taps import Tap

SAMPLE = 256  # rows; patterns across channels show in far fewer
PICTURE = 192
GAP = 30  # rows that are this many times less wrong than the next have another, smaller fault


def _worst_rows(shares: Tensor) -> Tensor:
    """[R] the rows over budget or, if they fall into two classes, the far worse one."""
    ranked = shares[shares > 1].sort().values
    steps = ranked[1:] / ranked[:-1]
    return shares > (ranked[steps.argmax()] if len(steps) and steps.max() > GAP else 1)


def _in_traffic(forest: Rows, rows: Tensor) -> Iterator[str]:
    first = min(rows.tolist(), key=lambda row: (forest.pass_of[row], forest.depths[row]))
    before, event = forest.previous[first], ""
    if forest.takes_a_prefix(first):
        event = f", just after the prefix that it takes from request {forest.requests[before]}"
    elif forest.rolls_back(first):
        event = ", just after rejected drafts"
    elif before >= 0 and forest.pass_of[before] < forest.pass_of[first]:
        event = ", its first in that pass"
    where = f"request {forest.requests[first]}, pass {forest.pass_of[first]}"
    yield f"first wrong at {where}, position {forest.depths[first]}{event}"
    positions: dict[int, list[int]] = {}
    for row in rows.tolist():
        positions.setdefault(forest.requests[row], []).append(forest.depths[row])
    each = [f"{listed(found)} of request {request}" for request, found in positions.items()]
    yield f"wrong positions: {'; '.join(each[:4])}" + "; ..." * (len(each) > 4)


def _where(dump: AlignedDump, tap: Tap, bad: Tensor) -> Iterator[str]:
    case, frame, tokens = dump.whole.case, dump.frame(tap), dump.frame(tap).origin[bad]
    if not bad.any() or bad.sum() == frame.held.sum() > 1:
        yield (
            "every row is wrong"
            if bad.any()
            else "no row is over its budget, but together they show a fault"
        )
    elif tap.rows in ("patches", "merged"):
        sizes = case.counts if tap.rows == "merged" else [t * h * w for t, h, w in case.grids]
        edges = pairwise([0, *accumulate(sizes)])
        items = [n for n, (a, b) in enumerate(edges) if bad[a:b].any()]
        grids = "; ".join("x".join(map(str, case.grids[n])) for n in items[:6])
        yield f"wrong in items {listed(items)} of {len(sizes)} (grids {grids})"
    elif case.rows and case.rows.served:
        yield from _in_traffic(case.rows, tokens)
    elif tap.rows == "sequences":
        yield f"wrong in sequences {listed(bad.nonzero().flatten())}"
    else:
        assert case.rows
        length = dump.whole.frames["ids" if tap.rows == "ids" else "tokens"].leading[1]
        first, count = int((tokens % length).min()), frame.leading[0]
        starts = {step.start: n for n, step in enumerate(case.rows.passes) if n}
        step = f", where step {starts[first]} starts" if first in starts else ""
        among = "" if dump.whole is dump else " among those sampled"
        yield f"first wrong at token {first}{step}; wrong tokens{among}: {listed(tokens % length)}"
        if len(batch := (tokens // length).unique()) < count:
            yield f"only in rows {listed(batch)} of the batch of {count}"


def _permutation(theirs: Tensor, ours: Tensor) -> Tensor | None:
    """For each of their rows, the nearest of ours, if that puts ours in another order."""
    nearest = torch.cdist(theirs, ours).argmin(1)
    moved = nearest != torch.arange(len(nearest), device=nearest.device)
    # With few tokens to go by, any value finds some channel near it.
    return nearest if moved.any() and len(nearest.unique()) > 0.9 * len(nearest) else None


def _reshaping(stage: Stage, all_ours: Tensor, rows: Tensor) -> str | None:
    """A simple change that turns our rows into theirs, to within round-off."""
    ours, theirs, noise = all_ours[rows], stage.theirs[rows].double(), stage.noise
    error, unit = theirs - ours, stage.norms[rows] * noise.element_levels[rows]
    before = rms(error / unit, 1)

    def explains(guess: Tensor) -> bool:
        left = rms((theirs - guess) / unit, 1)
        allowed = noise.whitened_row_budgets[rows].maximum(before / GAP)
        return bool((left <= allowed).all() and left.median() < before.median() / 2)

    factor = (theirs * ours).sum() / ours.square().sum()
    if not theirs.any():
        return "the wrong rows are all zero"
    if explains(factor * ours):
        digits = 3 if noise.dtype.itemsize == 2 else 6
        return f"the wrong rows are the golden ones times {float(factor):.{digits}g}"
    if len(rows) > 3 and explains(ours + error.mean(0)):
        return "each channel is off by a constant, as with a missing or doubled bias"
    if len(rows) > 3 and explains(ours * (theirs * ours).sum(0) / ours.square().sum(0)):
        return "each channel is off by its own factor, as with a wrong norm weight"
    if explains(ours * (theirs * ours).sum(1, keepdim=True) / ours.square().sum(1, keepdim=True)):
        return "each row is off by its own factor, as with a wrong normalisation"
    order = _permutation(theirs.T, ours.T) if ours.shape[1] <= 2**14 else None
    if order is not None and explains(ours[:, order]):
        first = ", ".join(map(str, order[:8].tolist()))
        return f"the channels are permuted: theirs are ours {first}, ..."
    if explains(all_ours[nearest := torch.cdist(theirs, all_ours).argmin(1)]):
        shifts = (rows - nearest).unique().tolist()
        return (
            f"the rows are shifted by {shifts[0]}" if len(shifts) == 1 else "the rows are permuted"
        )
    return None


def _wrong_channels(stage: Stage, rows: Tensor) -> Iterator[str]:
    energy = stage.whitened[rows].square().mean(0)
    wrong = (energy > MULTIPLE**2) & (energy > energy.max() / GAP**2)
    if 0 < wrong.sum() <= len(wrong) // 2 and energy[~wrong].sum() < 0.05 * energy.sum():
        yield f"only in channels {listed(wrong.nonzero().flatten())} of {len(wrong)}"


def _how(runs: Runs, tap: Tap, stage: Stage, bad: Tensor) -> Iterator[str]:
    stored, dtype = held_in(runs.dump, tap), stage.noise.dtype
    if (
        stored
        and stored.itemsize < dtype.itemsize
        and stage.row_errors.max() < torch.finfo(stored).eps
    ):
        yield f"this tap is rounded to {dtype_name(stored)}, though the run is {dtype_name(dtype)}"
        return
    stage = replace(stage, components=runs.components(tap))
    rows = (bad if bad.any() else stage.rows).nonzero().flatten()[:SAMPLE]
    inside = runs.golden.contributions
    yield from shared_by_wrong_rows(stage, bad)
    yield from wrong_gains(stage)
    yield from _wrong_channels(stage, rows)
    yield from wrong_heads(stage, rows, inside.mixing if inside else None)
    if reshaping := _reshaping(stage, runs.golden.values[tap.name], rows):
        yield reshaping


def describe(runs: Runs, tap: Tap, outcome: Outcome) -> tuple[str, ...]:
    """Where the error is, then how it is made up."""
    dump, stage = runs.dump, outcome.stage
    if not isinstance(stage, Stage):
        what = "not near the cut-off" if (outcome.shares > 1).any() else "biased one way"
        what = "repeated, out of range or too few" if outcome.shares.isinf().any() else what
        wrong = outcome.shares > 1 if (outcome.shares > 1).any() else stage.flipped
        return (f"the choices are {what}", *_where(dump, tap, wrong))
    broken = stage.rows & ~stage.theirs.isfinite().all(-1)
    if broken.any():
        return (f"NaN or infinity in {int(broken.sum())} rows", *_where(dump, tap, broken))
    bad = _worst_rows(outcome.shares)
    lines = [*_where(dump, tap, bad), *_how(runs, tap, stage, bad)]
    if smaller := int((outcome.shares > 1).sum() - bad.sum()):
        lines.append(f"{smaller} more rows have a far smaller error")
    return tuple(dict.fromkeys(lines))


def error_map(
    dump: AlignedDump, tap: Tap, stage: Stage
) -> tuple[list[list[float]], tuple[int, int]]:
    """Each value's error over its golden row's root mean square, the largest of each cell."""
    error, leading = stage.error.abs() * stage.error.shape[1] ** 0.5, dump.frame(tap).leading
    error = error.masked_fill(~stage.theirs.isfinite() & stage.rows[:, None], 1e30)
    if tap.rows == "logits":
        error = error.unflatten(0, (leading[0], -1))[:, : leading[1]].flatten(0, 1)
    rows, channels = error.shape
    pooled = F.adaptive_max_pool2d(error[None], (min(rows, PICTURE), min(channels, PICTURE)))
    return pooled[0].double().tolist(), (rows, channels)
