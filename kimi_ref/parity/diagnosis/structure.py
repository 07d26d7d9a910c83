"""Which heads, experts, steps or requests a failing stage is wrong in, and by what gain."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.parity.judge.gains import Regression, regressions
from kimi_ref.parity.judge.stage import Components, Stage
from kimi_ref.weights.part import format_ranges

AS_GOOD = 0.8  # a coarser account that explains this share of what the best one does is preferred
NAMED = 4  # components that are listed one by one


class _Account(NamedTuple):
    """Some components of one kind, with the gains that best explain the error."""

    components: Components
    gains: dict[int, float]
    explained: float  # of the squared, whitened error


def listed(numbers: Tensor | list[int]) -> str:
    runs = format_ranges(numbers.tolist() if isinstance(numbers, Tensor) else numbers).split(",")
    return ", ".join(runs[:6]) + (", ..." if len(runs) > 6 else "")


def only_in(components: Components, numbers: list[int]) -> str:
    kind = components.kind + "s" * (len(numbers) > 1)
    return f"only in {kind} {listed(numbers)} of {components.count}"


def _account(regression: Regression, whitened: Tensor) -> _Account | None:
    components = regression.components
    gains = regression.joint_gains()
    over = regression.gains.abs().minimum(gains.abs()) > regression.budgets
    # Beside a large error of another kind, many components are over budget by chance.
    size = gains.abs() * regression.energies.sqrt()
    wrong = over & (size > size.max() / 4)
    if not wrong.any():
        return None
    explained = (gains * regression.with_error)[wrong].sum()
    if components.vectors is not None:  # fitted on a sample of the rows and channels
        sample = whitened[components.rows, : components.vectors.shape[-1]]
        explained *= whitened.square().sum() / sample.square().sum()
    numbers = wrong.nonzero().flatten().tolist()
    return _Account(components, {n: float(gains[n]) for n in numbers}, float(explained))


def wrong_gains(stage: Stage) -> Iterator[str]:
    """The fewest components whose gains account for much of what round-off does not."""
    accounts = [account for x in regressions(stage) if (account := _account(x, stage.whitened))]
    best = max((account.explained for account in accounts), default=0.0)
    whitened = stage.whitened[stage.pooled]
    # Round-off leaves a whitened error of up to 1 in each element.
    if not accounts or best < 0.3 * float(whitened.square().sum() - whitened.numel()):
        return
    good = (account for account in accounts if account.explained >= AS_GOOD * best)
    components, gains, _ = min(good, key=lambda account: len(account.gains))
    if components.kind in ("head", "expert") and len(gains) < components.count:
        yield only_in(components, list(gains))
    if len(gains) <= NAMED:
        yield from (f"the gain of {components.name(n)} is {1 + g:.3f}" for n, g in gains.items())
    elif max(gains.values()) - min(gains.values()) < 0.3 * abs(next(iter(gains.values()))):
        mean = 1 + sum(gains.values()) / len(gains)
        yield f"the gain of {len(gains)} {components.kind}s is about {mean:.3f}"


def shared_by_wrong_rows(stage: Stage, bad: Tensor) -> Iterator[str]:
    """What the wrong rows have in common, however they are wrong: an expert, say, or a request."""
    for components in stage.components:
        if components.kind not in ("expert", "phase", "request", "step"):
            continue
        rows, wrong = stage.pooled[components.rows], bad[components.rows]
        owner, wrong = components.owner[rows], wrong[rows]
        members = owner.flatten().bincount(minlength=components.count)
        failing = owner[wrong].flatten().bincount(minlength=components.count)
        suspects = (failing > 0) & (failing >= 0.8 * members)
        left, culprits = wrong.clone(), list[int]()
        while left.any() and len(culprits) < NAMED:  # the one that covers most, again and again
            covers = owner[left].flatten().bincount(minlength=components.count) * suspects
            if not covers.any():
                break
            culprits.append(int(covers.argmax()))
            left &= (owner != culprits[-1]).all(1)
        # One token has many experts, and any of them could be blamed for it.
        telling = components.kind != "expert" or wrong.sum() >= 2 * len(culprits)
        if culprits and telling and not left.any() and not wrong.all():
            names = " or ".join(map(components.name, sorted(culprits)))
            yield f"only in {'the tokens that use ' * (components.kind == 'expert')}{names}"
            return


def wrong_heads(stage: Stage, rows: Tensor, mixing: Tensor | None) -> Iterator[str]:
    """A head that is wrong in any way. `mixing` [c, H, V] has joined the heads, if they are."""
    for components in (
        components
        for components in stage.components
        if components.kind == "head" and components.count > 1
    ):
        if components.vectors is None:
            energy = stage.whitened[rows].unflatten(1, (components.count, -1)).square().mean((0, 2))
            wrong = (energy > 1) & (energy > 0.01 * energy.max())
            if 0 < wrong.sum() < components.count:
                yield only_in(components, wrong.nonzero().flatten().tolist())
        elif mixing is not None and 4 * mixing.shape[2] <= 3 * len(mixing):
            # One head's error stays within the span of that head's columns of the projection.
            error = stage.error[rows, : len(mixing)].to(mixing)
            spans = torch.linalg.qr(mixing.transpose(0, 1)).Q
            energy = (error @ spans).square().sum((1, 2))
            if energy.max() > 0.9 * error.square().sum():
                yield only_in(components, [int(energy.argmax())])
