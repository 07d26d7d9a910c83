"""Finds the positive constant that brings a run closest to a dump, in a handful of runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

RUNS = 10
STRIDE = 100.0  # the largest factor by which one step may change the value
SETTLED = 0.99  # stop when a step promises to keep this share of the squared residual


class _Point(NamedTuple):
    value: float
    residual: Tensor

    @property
    def cost(self) -> float:
        return float(self.residual.square().sum())


def _line(a: _Point, b: _Point) -> Callable[[float], float]:
    """The cost at any value, if the residual is linear through two points."""
    slope = (b.residual - a.residual) / (b.value - a.value)
    return lambda value: float((a.residual + slope * (value - a.value)).square().sum())


def _secant(a: _Point, b: _Point) -> float:
    change = b.residual - a.residual
    along = float((change * a.residual).sum() / change.square().sum().clamp(min=1e-300))
    return min(max(a.value - along * (b.value - a.value), a.value / STRIDE), a.value * STRIDE)


def fit_constant(
    residual: Callable[[float], Tensor],
    tries: Sequence[float],
    right: tuple[float, Tensor] | None,
    guess: float | None = None,
) -> float:
    """The best of `tries`; given the right value and its residual, refined by the secant method.

    A `guess` from an earlier fit is run in place of all the tries.
    """
    points: list[_Point] = [_Point(*right)] if right else []
    for value in tries if guess is None else [guess]:
        points = sorted([*points, _Point(value, residual(value))], key=lambda p: p.cost)[:2]
    if right is None:
        return points[0].value
    best, other = points
    for _ in range(RUNS):
        value = _secant(best, other)
        if value in (best.value, other.value) or _line(best, other)(value) > SETTLED * best.cost:
            break
        # The newest point stays, even if it is the worst, or the next step would repeat this one.
        best, other = sorted([best, _Point(value, residual(value))], key=lambda p: p.cost)
    cost, value = _line(best, other), _secant(best, other)
    # Prefer a value that ports are known to use, or a round one, where the dump cannot tell.
    plainest = [*tries, *(float(f"{value:.{digits}g}") for digits in range(1, 8))]
    return next((x for x in plainest if cost(x) <= cost(value) / SETTLED), value)
