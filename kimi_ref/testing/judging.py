"""Puts a kernel's results to the judge's tests, as if each were a tap of a dump."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod

import torch
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.parity.anchoring.verdicts import HOPELESS
from kimi_ref.parity.judge.choice_tests import ChoiceStage
from kimi_ref.parity.judge.choices import Choice
from kimi_ref.parity.judge.noise import tail_for
from kimi_ref.parity.judge.rounding import rounding
from kimi_ref.parity.judge.stage import Components, Stage
from kimi_ref.parity.judge.value_tests import row_shares, run_tests
from kimi_ref.parity.report.results import Measure
from kimi_ref.testing.calls import GRADIENT, KernelCall, KernelMismatch, to_float64
from kimi_ref.testing.twins import Twins

QUESTIONS = 1000  # for each row and channel: a few tests, on each of a search's cases
BLOCK = 2**16  # rows that are judged together, which bounds the memory


def judge_values(name: str, actual: Tensor, twins: Twins) -> bool:
    """Raises on a mismatch. Returns whether zeros would have passed too, though they are wrong."""
    __tracebackhide__ = True
    result, hidden = _Result(name, actual, twins), True
    for first in range(0, len(result.golden), BLOCK):
        block = slice(first, first + BLOCK)
        for rough, hopeless in HOPELESS.items():
            stage, shift = result.stage(block, rough)
            worst = max(run_tests(stage), key=lambda measure: measure.share)
            if worst.share <= 1 and result.theirs[block].isfinite().all():
                break
            if worst.share > hopeless or not result.theirs[block].isfinite().all():
                raise result.mismatch(first, stage, worst)
        zeros = replace(stage, theirs=shift).against(result.golden[block] + shift)
        hidden = hidden and bool((row_shares(zeros) <= 1).all())
    return hidden and bool(result.golden.any())


class _Result:
    """One result of the kernel, as rows [R, W]."""

    def __init__(self, name: str, actual: Tensor, twins: Twins) -> None:
        self.name, self.twins, dtype = name, twins, twins.plain[name].dtype
        self.leading = actual.shape if twins.mechanism.each_element else actual.shape[:-1]
        self.theirs, self.golden = self.rows(actual), self.rows(twins.golden[name])
        # What the golden function leaves in float32, a kernel may round to its own precision.
        if actual.dtype == twins.precision or name.startswith(GRADIENT):
            dtype = twins.precision
        self.dtype = twins.rounds_as(dtype)
        # Below this size, round-off is absolute. Hardware may flush subnormals to zero; those of
        # float16 are kept, but are coarse.
        tiny = max(torch.finfo(t).tiny for t in (dtype, twins.precision))
        self.least = tiny / (64 if tiny == torch.finfo(torch.float16).tiny else 1) / rounding(dtype)
        if name in twins.mechanism.logarithms:
            self.least = 1.0
        if name.startswith(GRADIENT):
            # Where a gradient cancels to zero, kernels leave round-off of the others' size.
            gradients = (x for n, x in twins.golden.items() if n.startswith(GRADIENT) and x.numel())
            largest = max(float(x.norm(dim=-1).max()) for x in gradients)
            self.least = max(self.least, largest / self.golden.shape[1] ** 0.5)

    def rows(self, x: Tensor) -> Tensor:
        return x.reshape(prod(self.leading), -1)

    def stage(self, block: slice, rough: int) -> tuple[Stage, Tensor]:
        """The judge takes errors as relative. So all runs are shifted alike, away from zero, where
        the golden value is smaller than its round-off. Also returns that shift."""
        golden, runs = self.golden[block], self.twins.runs(rough)
        twins = [self.rows(run[self.name])[block] for run in runs]
        size = (twins[0] - golden).abs().nan_to_num(0, 0).clamp(min=self.least)
        shift = golden.abs().maximum(size).copysign(golden) - golden
        every = torch.ones(len(golden), dtype=torch.bool)
        return Stage.of(
            self.theirs[block] + shift,
            golden + shift,
            [twin + shift for twin in twins],
            real=every,
            held=every,
            dtype=self.dtype,
            tail=tail_for(QUESTIONS * sum(self.golden.shape)),
            # In a wider type, a row's own budget is below what the test of gains must allow.
            components=list(self._components(block)) if self.dtype.itemsize == 2 else (),
        ), shift

    def _components(self, block: slice) -> Iterator[Components]:
        """The whole, each index of each axis (a head, say, or a token), and each channel."""
        rows, width = torch.arange(len(self.golden))[block], self.golden.shape[1]
        group = partial(Components, rows=slice(None))
        yield group("overall", lambda _: "all of it", 1, owner=0 * rows[:, None])
        for axis, count in enumerate(self.leading):
            index = rows[:, None] // prod(self.leading[axis + 1 :]) % count
            yield group("slice", f"index {{}} of axis {axis}".format, count, owner=index)
        if width > 1:
            owner = torch.arange(width).expand(len(rows), -1)
            yield group("channel", "channel {}".format, width, owner=owner)

    def mismatch(self, first: int, stage: Stage, worst: Measure) -> KernelMismatch:
        shares = row_shares(stage)
        n = int((shares > 1).int().argmax() if shares.max() > 1 else shares.argmax())
        row = tuple(map(int, torch.unravel_index(torch.tensor(first + n), self.leading or (1,))))
        row, got, expected = (
            row[: len(self.leading)],
            self.theirs[first + n],
            self.golden[first + n],
        )
        error, budget = float(stage.row_errors[n]), float(stage.noise.row_budgets[n])
        if not got.isfinite().all():
            what = "is not finite"
        elif not expected.any():
            what = "should be zero"
        elif error > budget:
            unit = stage.norms[n, 0] / expected.norm()
            error, budget = float(error * unit), float(budget * unit)
            what = f"is off by {error:.3g} of its norm, where round-off explains {budget:.2g}"
        elif shares[n] > 1:
            what = f"is off by {shares[n]:.3g} times what round-off explains in its channels"
        else:
            what = (
                f"is the worst row of a result that is off by {worst.error:.3g} in the test of "
                f"{worst.test}, at {worst.where}, where round-off explains {worst.budget:.2g}"
            )
        start = max(0, int(stage.whitened[n].abs().argmax()) - 2)
        got_text, expected_text = (
            " ".join(f"{value:13.6g}" for value in x[start : start + 5].tolist())
            for x in (got, expected)
        )
        return KernelMismatch(
            f"{self.name}{list(row) or ''} {what}. Over budget: {int((shares > 1).sum())} of "
            f"{len(shares)} rows.\n  from channel {start}:\n  got      {got_text}\n"
            f"  expected {expected_text}",
            self.name,
            row,
        )


def judge_choice(chosen: Tensor, twins: Twins) -> None:
    """Raises unless round-off could have led the golden function to choose these too."""
    __tracebackhide__ = True

    def choice(call: KernelCall) -> Choice:
        assert twins.mechanism.choice
        return twins.mechanism.choice(twins.golden["chosen"], **call.arguments())

    def refuse(wrong: Tensor, reason: str) -> None:
        if wrong.any():
            row = tuple(wrong.view(chosen.shape[:-1]).nonzero()[0].tolist())
            got, right = (set(x[row].tolist()) for x in (chosen, twins.golden["chosen"]))
            scores = golden.scores().view(*chosen.shape[:-1], -1)[row].tolist()
            taken, missed = (
                ", ".join(f"{n} ({scores[n]:.7g})" if 0 <= n < len(scores) else str(n) for n in ids)
                for ids in (sorted(got - right or got)[:8], sorted(right - got or right)[:8])
            )
            message = f"chosen{list(row)} {reason}.\n  got      {taken}\n  expected {missed}"
            raise KernelMismatch(message, "chosen", row)

    golden, rows = choice(twins.call.cast(to_float64)), chosen.flatten(0, -2)
    every = torch.ones(len(rows), dtype=torch.bool)
    golden.follow(rows, every)
    # A dump may fill up with hidden keys, to mask them later. A kernel's result is used as it is.
    filled_up = (rows >= 0).sum(-1) != (golden.own >= 0).sum(-1)
    kind = "visible keys, filled up with -1," if golden.of_keys else "experts"
    refuse(
        ~golden.valid | filled_up, f"is not {rows.shape[1]} different {kind} of {golden.candidates}"
    )
    # An indexer may round its scores. A router keeps them in float32, to which the bias is added.
    dtype = twins.rounds_as(twins.precision) if golden.of_keys else wide(twins.precision)
    stage = ChoiceStage(golden, [choice(twins.call)], every, dtype, tail_for(QUESTIONS * len(rows)))
    shortfalls = stage.shortfalls
    for rough, hopeless in HOPELESS.items():
        more = [choice(twins.perturbed()) for _ in range(rough + 1 - len(stage.twins))]
        stage = replace(stage, twins=[*stage.twins, *more])
        if not 1 < (shortfalls / stage.margins).max() <= hopeless:
            break
    refuse(shortfalls > stage.margins, "is no near-tie: round-off does not move the scores so far")
