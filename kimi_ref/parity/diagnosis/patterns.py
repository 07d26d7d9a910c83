"""What a failing tap's error looks like, in words and as a picture."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.parity.judge.replay import row_errors
from kimi_ref.parity.judge.window import Window
from kimi_ref.parity.report import TapResult
from kimi_ref.parity.taps.table import Tap
from kimi_ref.weights.part import format_ranges

SAMPLE = 256  # rows; patterns across channels show in far fewer
PICTURE = 192


def _listed(numbers: Tensor | list[int]) -> str:
    runs = format_ranges(numbers.tolist() if isinstance(numbers, Tensor) else numbers).split(",")
    return ", ".join(runs[:6]) + (", ..." if len(runs) > 6 else "")


def _where(window: Window, tap: Tap, bad: Tensor) -> Iterator[str]:
    case, frame = window.evidence.case, window.evidence.frame(tap)
    if not bad.any() or bad.sum() == frame.held.sum() > 1:
        yield "every row is wrong" if bad.any() else "a small error is spread over most rows"
    elif tap.rows in ("patches", "merged"):
        sizes = case.counts if tap.rows == "merged" else [t * h * w for t, h, w in case.grids]
        edges = pairwise([0, *accumulate(sizes)])
        items = [n for n, (a, b) in enumerate(edges) if bad[a:b].any()]
        grids = "; ".join("x".join(map(str, case.grids[n])) for n in items[:6])
        yield f"wrong in items {_listed(items)} of {len(sizes)} (grids {grids})"
    elif tap.rows == "sequences":
        yield f"wrong in sequences {_listed(bad.nonzero().flatten())}"
    else:
        length = frame.leading[1] if tap.rows == "ids" else case.steps[-1].stop
        rows = bad.nonzero().flatten()
        tokens = rows if frame.token is None else frame.token[rows]
        first, count = int((tokens % length).min()), frame.leading[0]
        starts = {step.start: n for n, step in enumerate(case.steps) if n}
        step = f", where step {starts[first]} starts" if first in starts else ""
        yield f"first wrong at token {first}{step}; wrong tokens: {_listed(tokens % length)}"
        if len(batch := (tokens // length).unique()) < count:
            yield f"only in rows {_listed(batch)} of the batch of {count}"


def _permutation(theirs: Tensor, ours: Tensor) -> Tensor | None:
    """For each of their rows, the nearest of ours, if that puts ours in another order."""
    nearest = torch.cdist(theirs, ours).argmin(1)
    moved = nearest != torch.arange(len(nearest), device=nearest.device)
    # With few tokens to go by, any value finds some channel near it.
    return nearest if moved.any() and len(nearest.unique()) > 0.9 * len(nearest) else None


def _head_matrix(window: Window, tap: Tap) -> tuple[Tensor | None, int]:
    """The heads behind a tap, and the matrix that has mixed them since, if one has."""
    model, (parent, _, leaf) = window.evidence.model, tap.module.rpartition(".")
    if tap.kind == "choice" or leaf not in ("self_attn", "o_proj", "wo", "o_norm"):
        return None, 0
    owner = model.get_submodule(tap.module if leaf == "self_attn" else parent)
    heads = owner.heads if leaf == "wo" else owner.config.heads  # type: ignore[union-attr]
    if leaf == "o_norm" or (tap.kind == "input" and leaf != "self_attn"):
        return None, heads  # type: ignore[return-value]
    out = owner.get_submodule("wo" if leaf == "wo" else "o_proj")
    assert isinstance(out, nn.Linear)
    return (out.weight.double(), heads) if tap.kind == "output" else (None, 0)  # type: ignore[return-value]


def _heads(window: Window, tap: Tap, error: Tensor) -> Iterator[str]:
    matrix, heads = _head_matrix(window, tap)
    if heads < 2:
        return
    if matrix is None:
        energy = error.unflatten(1, (heads, -1)).square().sum((0, 2))
        wrong = energy > 0.01 * energy.max()
        if wrong.sum() <= heads // 2 or energy[~wrong].sum() > 0:
            yield f"only in heads {_listed(wrong.nonzero().flatten())} of {heads}"
    elif matrix.shape[1] // heads * 4 <= matrix.shape[0] * 3:
        # One head's error stays within the span of that head's columns of the projection.
        spans = [torch.linalg.qr(columns).Q for columns in matrix.chunk(heads, dim=1)]
        energy = torch.stack([(error @ span).square().sum() for span in spans])
        if energy.max() > 0.95 * error.square().sum():
            yield f"only in head {int(energy.argmax())} of {heads}"


def _how(window: Window, tap: Tap, result: TapResult, bad: Tensor) -> Iterator[str]:
    all_ours, held = window.golden.values[tap.name], window.evidence.frame(tap).held
    rows = (bad if bad.any() else held).nonzero().flatten()[:SAMPLE]
    ours, theirs = all_ours[rows], window.replayer.theirs(tap, all_ours)[rows].double()
    error, size = theirs - ours, row_errors(theirs, ours).median()

    def explains(guess: Tensor) -> bool:
        left = row_errors(theirs, guess)
        return bool(left.max() <= result.budget and left.median() < size / 2)

    factor = (theirs * ours).sum() / ours.square().sum()
    if not theirs.any():
        yield "the wrong rows are all zero"
    elif explains(factor * ours):
        digits = 3 if result.budget > 1e-3 else 6
        yield f"the wrong rows are the golden ones times {float(factor):.{digits}g}"
    elif len(rows) > 3 and explains(ours + error.mean(0)):
        yield "each channel is off by a constant, as with a missing or doubled bias"
    elif len(rows) > 3 and explains(ours * (theirs * ours).sum(0) / ours.square().sum(0)):
        yield "each channel is off by its own factor, as with a wrong norm weight"
    elif explains(ours * (theirs * ours).sum(1, keepdim=True) / ours.square().sum(1, keepdim=True)):
        yield "each row is off by its own factor, as with a wrong normalisation"
    elif (
        ours.shape[1] <= 2**14
        and (p := _permutation(theirs.T, ours.T)) is not None
        and explains(ours[:, p])
    ):
        order = ", ".join(map(str, p[:8].tolist()))
        yield f"the channels are permuted: theirs are ours {order}, ..."
    elif explains(all_ours[p := torch.cdist(theirs, all_ours).argmin(1)]):
        shifts = (rows - p).unique().tolist()
        yield (
            f"the rows are shifted by {shifts[0]}" if len(shifts) == 1 else "the rows are permuted"
        )
    else:
        energy = error.square().sum(0)
        wrong = energy > 0.02 * energy.max()
        if wrong.sum() <= len(wrong) // 2 and energy[~wrong].sum() < 0.05 * energy.sum():
            yield f"only in channels {_listed(wrong.nonzero().flatten())} of {len(wrong)}"
        yield from _heads(window, tap, error)
        if (
            window.dtype(tap).itemsize > 2
            and 1e-4 < result.error < 2e-2
            and bad.sum() > held.sum() / 2
        ):
            yield "about the size of 16-bit or TF32 round-off; if that is on purpose, declare it"


def describe(window: Window, tap: Tap, result: TapResult) -> tuple[str, ...]:
    errors, held = window.errors(tap), window.evidence.frame(tap).held
    if tap.kind == "choice":
        invalid = errors.isinf()
        what = "repeated, out of range or too few" if invalid.any() else "not near the cut-off"
        return (f"the choices are {what}", *_where(window, tap, errors > result.budget))
    broken = held & ~window.evidence.value(tap).isfinite().all(-1)
    if broken.any():
        return (f"NaN or infinity in {int(broken.sum())} rows", *_where(window, tap, broken))
    bad = errors > result.budget
    return (*_where(window, tap, bad), *_how(window, tap, result, bad))


def error_map(window: Window, tap: Tap) -> tuple[list[list[float]], tuple[int, int]] | None:
    """Each value's error over its golden row's root mean square, the largest of each cell."""
    if tap.kind == "choice":
        return None
    ours, frame = window.golden.values[tap.name], window.evidence.frame(tap)
    scale = ours.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-300)
    error = ((window.replayer.theirs(tap, ours) - ours).abs() / scale).nan_to_num(1e30, 1e30)
    error = error.masked_fill(~frame.held[:, None], 0)
    if tap.rows == "logits":
        error = error.unflatten(0, (frame.leading[0], -1))[:, : frame.leading[1]].flatten(0, 1)
    rows, channels = error.shape
    pooled = F.adaptive_max_pool2d(error[None], (min(rows, PICTURE), min(channels, PICTURE)))
    return pooled[0].tolist(), (rows, channels)
