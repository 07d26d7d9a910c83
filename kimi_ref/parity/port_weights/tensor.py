"""Tells a converter's bug from rounding, in one tensor.

Rounding leaves an error whose size the format predicts, and which resembles nothing. A bug leaves
one that is too large, or that a factor or an offset explains: in the whole tensor, in one region of
it, or in block after block.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from kimi_ref.parity.port_weights.explanations import (
    is_cast,
    low_rank,
    on_even_grid,
    shows_levels,
    unexplained,
    zeroed,
)
from kimi_ref.parity.port_weights.faults import (
    EIGHT_BITS,
    SIXTEEN_BITS,
    UNRELATED,
    CodeGrid,
    Fault,
    affine_fault,
    distance,
    ratio,
)
from kimi_ref.parity.port_weights.residual import Residual

COMPENSATION = 3.0  # GPTQ lowers the outputs' error by raising the weights', up to this factor
BEYOND_HIDDEN_LEVELS = 0.3  # decoding may hide a quantiser's levels, as undoing AWQ's scales does


class WeightVerdict(NamedTuple):
    distance: float  # the L2 error over the source's norm
    fault: Fault | None  # None if rounding explains it
    expected: float | None = None  # the distance that its format should cost, if that is known


def _vector_fault(port: Tensor, source: Tensor, doubt: float) -> Fault | None:
    """A vector is too short to show a quantiser's levels by repeats."""
    error, far = (port - source).abs(), distance(port, source)
    if is_cast(port, source) or (doubt and far < doubt) or on_even_grid(port[None], source[None]):
        return None
    if fault := affine_fault(port, source, doubt):
        return fault
    if error.max() <= source.abs().max() / 127 or (error <= EIGHT_BITS * source.abs()).all():
        return unexplained(far)
    if error.norm() > (source - source.mean()).norm() / 2:  # all norms sit near 1
        return UNRELATED
    return Fault("strays", f"element {int(error.argmax())} is too far off for rounding")


def _in_a_format(residual: Residual, grid: CodeGrid, far: float, expected: float) -> Fault | None:
    usual = ratio(math.sqrt(residual.usual_squared_error()), math.sqrt(residual.energy))
    if usual > COMPENSATION * expected + SIXTEEN_BITS + residual.doubt:
        return Fault("too-far", f"off by {far:.2g}, where {grid.name} should cost {expected:.2g}")
    if far < expected / 2:  # the source is nearly on this grid, and what is left is no rounding
        return low_rank(*residual.sample)
    return zeroed(*residual.sample)


def _in_plain_floats(residual: Residual, far: float) -> Fault | None:
    port, source = residual.sample
    if residual.doubt and far < residual.doubt:
        return None
    if fault := residual.lone_rows() or zeroed(port, source) or low_rank(port, source):
        return fault
    if shows_levels(port) and (residual.rounded == 1 or residual.compensates):
        return None
    if on_even_grid(port, source):
        return None
    if far > BEYOND_HIDDEN_LEVELS + residual.doubt:
        return Fault("too-far", f"off by {far:.2g}, though its values are not quantised")
    return unexplained(far)


def compare_tensor(
    blocks: Iterable[tuple[Tensor, Tensor]],
    grid: CodeGrid | None = None,
    doubt: float = 0.0,
    peaks: Sequence[float] = (),
) -> WeightVerdict:
    """Judge one tensor.

    Args:
        blocks: the port's and the source's rows, in float64, a few at a time.
        grid: of the format that the port stores it in, if that is a quantised one.
        doubt: the relative error of the source's values, where folded scales had to be estimated.
        peaks: if these are only some rows, the port's largest magnitude in all, and the source's.
    """
    residual = Residual(doubt, grid)
    residual.peaks = list(peaks) or residual.peaks
    cost = peak = 0.0
    for port, source in blocks:
        # A sum is finite only if all its terms are, and needs no memory.
        if not (port.sum().isfinite() or port.isfinite().all()):
            return WeightVerdict(1.0, Fault("not-finite", "holds NaN or infinity"))
        source = source if source.sum().isfinite() else source.nan_to_num(0, 0, 0)
        if port.ndim == 1:
            return WeightVerdict(distance(port, source), _vector_fault(port, source, doubt))
        residual.add(port.flatten(1), source := source.flatten(1))
        if grid:
            cost += grid.squared_error(source)
            if grid.block[0] > len(source):  # these rows share their scale with others
                peak = max(peak, float(source.abs().max()))
                cost = max(cost, residual.rows * residual.width * (grid.floor * peak) ** 2 / 12)
    size = math.sqrt(residual.energy)
    far, expected = (ratio(math.sqrt(x), size) for x in (residual.squared_error, cost))
    fault = residual.fault(far) if residual.differs else None
    if residual.differs and not fault:
        fault = (
            _in_a_format(residual, grid, far, expected) if grid else _in_plain_floats(residual, far)
        )
    return WeightVerdict(far, fault, expected if grid else None)
