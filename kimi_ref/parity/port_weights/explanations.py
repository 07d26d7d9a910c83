"""What may explain a difference in which no gain, offset or misplaced value was found.

A cast to a narrower float does, and so does a quantiser whose levels show. An adapter's or a
pruner's work is named. Anything else may be an unknown quantiser or a fault, and is left open.
"""

import torch
from torch import Tensor

from kimi_ref.parity.port_weights.faults import SIXTEEN_BITS, UNEXPLAINED, Fault
from kimi_ref.parity.port_weights.gains import RUN, repeated_share, tiles

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)


def _holds(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x.to(dtype).to(x.dtype) == x


def is_cast(port: Tensor, source: Tensor) -> bool:
    """Whether each value is a neighbour of the source's in some narrower float.

    A decoder that works in that type may round twice, but what the type holds exactly must stay.
    """
    error = (port - source).abs_()
    if (error <= 2**-21 * source.abs()).all():
        return True
    for dtype in (dtype for dtype in _FLOATS if _holds(dtype, port[:1]).all()):
        info = torch.finfo(dtype)
        reach = info.eps * (source.abs() + info.tiny) / (2 if dtype.itemsize == 1 else 1)
        if (error <= reach).all() and _holds(dtype, port).all():
            moved, exact = error > 0, _holds(dtype, source)
            if (moved & exact).sum() <= 0.2 * moved.sum():
                return True
    return False


def on_even_grid(port: Tensor, source: Tensor) -> bool:
    """Whether each row was rounded to integers of 2 to 8 bits under a scale of its own.

    This needs no repeated value, so it recognises the levels of a short row too.
    """
    largest = port.abs().amax(1, keepdim=True).clamp(min=1e-300)
    if (
        (source.abs().amax(1, keepdim=True) - largest).abs() > SIXTEEN_BITS * largest + 1e-300
    ).any():
        return False
    for top in (2**bits - 1 for bits in range(1, 8)):
        codes, exact = port * top / largest, source * top / largest
        if (codes - codes.round()).abs().max() < 0.05 and (codes - exact).abs().max() < 0.55:
            return True
    return False


def shows_levels(port: Tensor) -> bool:
    """Whether values repeat, along the rows or the columns, more than their own type makes them."""
    by_chance = 0.12 if _holds(torch.bfloat16, port).all() else 0.03
    return max(repeated_share(port), repeated_share(port.T)) > by_chance


def zeroed(port: Tensor, source: Tensor) -> Fault | None:
    changed = (port - source).abs() > 2 * SIXTEEN_BITS * source.abs()
    lost = changed & (port == 0)
    if source[lost].norm() > SIXTEEN_BITS * source.norm() and lost.sum() > 0.98 * changed.sum():
        share = float(lost.sum() / source.count_nonzero())
        return Fault("zeroed", f"{share:.0%} of its values were set to zero, and the others kept")
    return None


def low_rank(port: Tensor, source: Tensor) -> Fault | None:
    """A LoRA adapter moves a matrix in a few directions. Rounding moves it in all."""
    if min((error := (port - source)[:, :512]).shape) < RUN:
        return None
    for axis in 0, 1:  # so that a few large columns or rows do not pass for directions
        error = error / error.norm(dim=axis, keepdim=True).clamp(min=1e-300)
    if error.any(0).sum() < error.shape[1] / 2 or error.any(1).sum() < len(error) / 2:
        return None
    energies = torch.linalg.svdvals(error.float()).square()
    if energies[: len(energies) // 4].sum() < 0.85 * energies.sum():
        return None
    drops = (energies[:-1] / energies[1:]).nan_to_num(0)[: len(energies) // 2]
    rank = int(drops.argmax()) + 1
    note = f"differs by a matrix of rank about {rank}, as when a LoRA is merged, or its merge lost"
    return Fault("low-rank", note)


def nvfp4_gain(port: Tensor, source: Tensor, port_peak: float, source_peak: float) -> float | None:
    """g, if the port is NVFP4 under the source's own global scale, times g.

    The largest value has the largest E4M3 scale, 448, and each block has the one nearest its share
    of that. This holds of a source of few levels too, whose values rounding may stretch alike.
    """
    theirs, ours = (tiles(x.abs(), 1, RUN).amax(3).flatten() for x in (port, source))
    theirs, ours = 448 * theirs / port_peak, 448 * ours / source_peak
    codes = theirs.float().to(torch.float8_e4m3fn).to(theirs.dtype)
    half_step = 2 ** (ours.clamp(min=2**-6).log2().floor() - 4)
    fits = ((codes - theirs).abs() < 0.006 * codes) & ((codes - ours).abs() < 1.02 * half_step)
    was_rounded = ((codes - ours).abs() > 0.01 * codes).double().mean() > 0.05
    is_nvfp4 = was_rounded and fits[ours > 0].double().mean() > 0.99
    return port_peak / source_peak if is_nvfp4 and len(ours) >= 32 else None


def unexplained(far: float) -> Fault:
    return Fault(UNEXPLAINED, f"off by {far:.2g}, which no cast, fold or visible levels explain")
