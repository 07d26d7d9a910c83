"""A cheap test of every value, after which a large matrix needs the dear ones on a few rows."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kimi_ref.parity.port_weights.faults import CodeGrid, ratio

_SLACK = 1.15  # quantisers differ in where they put the top level, and round their scales
_SIGMAS, _TILE = 6.0, 128


def _largest(sizes: Tensor, group: int) -> Tensor:
    """Of each group. Floats that are not negative sort as their bits do, which is faster."""
    return sizes.view(torch.int32).view(-1, group).amax(1).view(torch.float32)


def _is_even(along: Tensor, energy: Tensor, spread: Tensor) -> bool:
    """Whether each region's gain is that of the whole, to within the gain's standard error.

    Each argument is a sum over a region: of error * source, of source^2, and of the squares of the
    first's terms.
    """
    gains, whole = along / energy, along.sum() / energy.sum()
    return not ((gains - whole).abs() > _SIGMAS * spread.sqrt() / energy + 0.003).any()


def nearest_rounding(
    blocks: Iterable[tuple[Tensor, Tensor]], grid: CodeGrid, peaks: list[float]
) -> float | None:
    """The distance, if no value is over half a step off and no row, column or tile has a gain of
    its own. None says only that the dear tests are needed.

    Args:
        blocks: the port's and the source's rows in float32, which are overwritten.
        peaks: gets the largest magnitude of the port's, then of the source's.
    """
    group, squared_error, by_group, by_column = grid.block[1], 0.0, [], torch.zeros(())
    if grid.block[0] != 1 or not grid.widest:
        return None
    for port, source in blocks:
        if source.shape[1] % group:
            return None
        peak = float(torch.stack(port.aminmax()).abs().max())
        error, ones = port.sub_(source), torch.ones(group)
        squared_error += float(error.flatten().dot(error.flatten()))
        along = error * source
        worst, largest = (_largest(x.abs_(), group) for x in (error, source))
        if not (worst <= _SLACK * grid.widest / 2 * largest).all():
            return None
        peaks[:] = map(max, peaks or (0.0, 0.0), (peak, float(largest.max())))
        by_group.append(
            torch.stack([x.view(len(x), -1, group) @ ones for x in (along, source.square_())])
        )
        by_column = by_column + torch.stack([along.sum(0), source.sum(0), along.square_().sum(0)])
    along, energy = torch.cat(by_group, 1)
    # A group's errors may all lean one way, as they do when the source has few levels itself.
    sums = torch.stack([along, energy, along.square()])
    tile = (min(_TILE, len(along)), min(max(_TILE // group, 1), along.shape[1]))
    by_tile = torch.nn.functional.avg_pool2d(sums, tile, ceil_mode=True, divisor_override=1)
    is_even = all(_is_even(*x) for x in (sums.sum(2), by_tile, by_column))
    return ratio(squared_error**0.5, float(energy.sum()) ** 0.5) if is_even else None
