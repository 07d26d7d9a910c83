"""Which heads, experts, steps or requests a failing stage is wrong in, and by what gain."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.parity.judge.gains import Regression, regressions
from kimi_ref.parity.judge.stage import Parts, Stage
from kimi_ref.weights.part import format_ranges

AS_GOOD = 0.8  # a coarser account that explains this share of what the best one does is preferred
NAMED = 4  # parts that are listed one by one


class _Account(NamedTuple):
    """Some parts of one kind, with the gains that best explain the error."""

    parts: Parts
    gains: dict[int, float]
    explained: float  # of the squared, whitened error


def listed(numbers: Tensor | list[int]) -> str:
    runs = format_ranges(numbers.tolist() if isinstance(numbers, Tensor) else numbers).split(",")
    return ", ".join(runs[:6]) + (", ..." if len(runs) > 6 else "")


def only_in(parts: Parts, numbers: list[int]) -> str:
    return f"only in {parts.kind}{'s' * (len(numbers) > 1)} {listed(numbers)} of {parts.count}"


def _account(regression: Regression, whitened: Tensor) -> _Account | None:
    parts = regression.parts
    gains = regression.joint_gains()
    over = regression.gains.abs().minimum(gains.abs()) > regression.budgets
    # Beside a large error of another kind, many parts are over budget by chance.
    size = gains.abs() * regression.energies.sqrt()
    wrong = over & (size > size.max() / 4)
    if not wrong.any():
        return None
    explained = (gains * regression.with_error)[wrong].sum()
    if parts.vectors is not None:  # fitted on a sample of the rows and channels
        sample = whitened[parts.rows, : parts.vectors.shape[-1]]
        explained *= whitened.square().sum() / sample.square().sum()
    numbers = wrong.nonzero().flatten().tolist()
    return _Account(parts, {n: float(gains[n]) for n in numbers}, float(explained))


def wrong_gains(stage: Stage) -> Iterator[str]:
    """The fewest parts whose gains account for much of what round-off does not."""
    accounts = [account for x in regressions(stage) if (account := _account(x, stage.whitened))]
    best = max((account.explained for account in accounts), default=0.0)
    whitened = stage.whitened[stage.pooled]
    # Round-off leaves a whitened error of up to 1 in each element.
    if not accounts or best < 0.3 * float(whitened.square().sum() - whitened.numel()):
        return
    good = (account for account in accounts if account.explained >= AS_GOOD * best)
    parts, gains, _ = min(good, key=lambda account: len(account.gains))
    if parts.kind in ("head", "expert") and len(gains) < parts.count:
        yield only_in(parts, list(gains))
    if len(gains) <= NAMED:
        yield from (f"the gain of {parts.name(n)} is {1 + g:.3f}" for n, g in gains.items())
    elif max(gains.values()) - min(gains.values()) < 0.3 * abs(next(iter(gains.values()))):
        mean = 1 + sum(gains.values()) / len(gains)
        yield f"the gain of {len(gains)} {parts.kind}s is about {mean:.3f}"


def shared_by_wrong_rows(stage: Stage, bad: Tensor) -> Iterator[str]:
    """What the wrong rows have in common, however they are wrong: an expert, say, or a request."""
    for parts in stage.parts:
        if parts.kind not in ("expert", "phase", "request", "step"):
            continue
        rows, wrong = stage.pooled[parts.rows], bad[parts.rows]
        owner, wrong = parts.owner[rows], wrong[rows]
        members = owner.flatten().bincount(minlength=parts.count)
        failing = owner[wrong].flatten().bincount(minlength=parts.count)
        suspects = (failing > 0) & (failing >= 0.8 * members)
        left, culprits = wrong.clone(), list[int]()
        while left.any() and len(culprits) < NAMED:  # the one that covers most, again and again
            covers = owner[left].flatten().bincount(minlength=parts.count) * suspects
            if not covers.any():
                break
            culprits.append(int(covers.argmax()))
            left &= (owner != culprits[-1]).all(1)
        # One token has many experts, and any of them could be blamed for it.
        telling = parts.kind != "expert" or wrong.sum() >= 2 * len(culprits)
        if culprits and telling and not left.any() and not wrong.all():
            names = " or ".join(map(parts.name, sorted(culprits)))
            yield f"only in {'the tokens that use ' * (parts.kind == 'expert')}{names}"
            return


def wrong_heads(stage: Stage, rows: Tensor, mixing: Tensor | None) -> Iterator[str]:
    """A head that is wrong in any way. `mixing` [c, H, V] has joined the heads, if they are."""
    for parts in (parts for parts in stage.parts if parts.kind == "head" and parts.count > 1):
        if parts.vectors is None:
            energy = stage.whitened[rows].unflatten(1, (parts.count, -1)).square().mean((0, 2))
            wrong = (energy > 1) & (energy > 0.01 * energy.max())
            if 0 < wrong.sum() < parts.count:
                yield only_in(parts, wrong.nonzero().flatten().tolist())
        elif mixing is not None and 4 * mixing.shape[2] <= 3 * len(mixing):
            # One head's error stays within the span of that head's columns of the projection.
            error = stage.error[rows, : len(mixing)].to(mixing)
            spans = torch.linalg.qr(mixing.transpose(0, 1)).Q
            energy = (error @ spans).square().sum((1, 2))
            if energy.max() > 0.9 * error.square().sum():
                yield only_in(parts, [int(energy.argmax())])
