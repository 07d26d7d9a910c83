"""Tells a converter's bug from rounding, in one tensor.

Rounding leaves an error whose size the format predicts, and which resembles nothing. A bug leaves
one that is too large, or that a factor or an offset explains: in the whole tensor, in one region of
it, or in block after block.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from kimi_ref.parity.port_weights.faults import (
    EIGHT_BITS,
    SIXTEEN_BITS,
    UNRELATED,
    Fault,
    Grid,
    affine_fault,
    distance,
    ratio,
)
from kimi_ref.parity.port_weights.residual import Residual

COMPENSATION = 3.0  # GPTQ lowers the outputs' error by raising the weights', up to this factor


class Judgement(NamedTuple):
    distance: float  # the L2 error over the source's norm
    fault: Fault | None  # None if rounding explains it
    expected: float | None = None  # the distance that its format should cost, if that is known


def _vector_fault(port: Tensor, source: Tensor, doubt: float) -> Fault | None:
    """Norms sit near 1, so another norm is near too: their spread is the measure."""
    error = (port - source).abs()
    close = error <= 2 * SIXTEEN_BITS * source.abs()
    if close.all() or distance(port, source) < SIXTEEN_BITS:
        return None
    if fault := affine_fault(port, source, doubt):
        return fault
    if error.norm() > (source - source.mean()).norm() / 2:
        return UNRELATED
    if error.max() > (EIGHT_BITS if close.double().mean() > 0.9 else 0.3) * source.abs().max():
        return Fault("strays", f"element {int(error.argmax())} is too far off for rounding")
    return None


def compare_tensor(
    blocks: Iterable[tuple[Tensor, Tensor]],
    grid: Grid | None = None,
    claims_plain: bool = False,
    doubt: float = 0.0,
) -> Judgement:
    """Judge one tensor.

    Args:
        blocks: the port's and the source's rows, in float64, a few at a time.
        grid: of the format that the port stores it in, if that is a quantised one.
        claims_plain: a checkpoint stores it as plain floats, so only visible levels excuse error.
        doubt: the relative error of the source's values, where folded scales had to be estimated.
    """
    residual = Residual(doubt, grid)
    cost = peak = 0.0
    for port, source in blocks:
        # A sum is finite only if all its terms are, and needs no memory.
        if not (port.sum().isfinite() or port.isfinite().all()):
            return Judgement(1.0, Fault("not-finite", "holds NaN or infinity"))
        source = source if source.sum().isfinite() else source.nan_to_num(0, 0, 0)
        if port.ndim == 1:
            return Judgement(distance(port, source), _vector_fault(port, source, doubt))
        residual.add(port.flatten(1), source := source.flatten(1))
        if grid:
            cost += grid.squared_error(source)
            if grid.block[0] > len(source):  # these rows share their scale with others
                peak = max(peak, float(source.abs().max()))
                cost = max(cost, residual.rows * residual.width * (grid.floor * peak) ** 2 / 12)
    size = math.sqrt(residual.energy)
    far, expected = (ratio(math.sqrt(x), size) for x in (residual.squared_error, cost))
    fault = residual.fault(far) if residual.differs else None
    # Decoding may hide the levels, as undoing AWQ's scales does, and a few values show none.
    unexplained = 0.04 if claims_plain and residual.runs.total >= 64 else 0.3
    if residual.differs and not fault:
        usual = ratio(math.sqrt(residual.usual_squared_error()), size)
        if grid and usual > COMPENSATION * expected + SIXTEEN_BITS + doubt:
            note = f"off by {far:.2g}, where {grid.name} should cost {expected:.2g}"
            fault = Fault("too-far", note)
        elif not grid and far > unexplained + doubt and not residual.looks_quantised():
            fault = Fault("too-far", f"off by {far:.2g}, though its values are not quantised")
    return Judgement(far, fault, expected if grid else None)
