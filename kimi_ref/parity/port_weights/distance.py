"""Tells a converter's bug from rounding, in one tensor, and says what the bug looks like.

Rounding to 4 bits or more moves each value by a small part of the largest value near it, and
unsystematically. A bug moves values by their own size, or moves them all the same way.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

FAR = 0.3  # 4-bit rounding gives 0.08 to 0.2, and values in the wrong places 1.4
RUINED = 0.5
SIXTEEN_BITS = 0.005  # bfloat16 moves a value by at most 0.0039 of itself
EIGHT_BITS = 0.07  # FP8 by at most 0.0625
_GROUP = 32  # the fewest values that usually share a scale
_UNRELATED = "unrelated to the source: re-initialised, or another tensor"


class Comparison(NamedTuple):
    distance: float  # the L2 error over the source's norm
    fault: str | None  # None if rounding explains it


def distance(port: Tensor, source: Tensor) -> float:
    return _ratio(float((port - source).norm()), float(source.norm()))


def _ratio(error: float, size: float) -> float:
    return min(error / size, 1e30) if size else float(error > 0)


def _strays(port: Tensor, source: Tensor) -> Tensor:
    """Values that no scale per group, row, column or tensor could have moved so far."""
    error, size = (port - source).abs(), source.abs()
    largest = torch.maximum(size.amax(1, keepdim=True), size.amax(0, keepdim=True))
    clipped = (port / source - 0.75).abs() < 0.24  # some quantisers clip outliers on purpose
    return (error > 0.35 * largest) & (error > 5 * error.square().mean().sqrt()) & ~clipped


def _least_factor(source: Tensor) -> float:
    """Requantising 4-bit levels on a slightly different grid can stretch them all alike."""
    group = source.flatten()[:_GROUP]
    return 0.15 if len(group) == _GROUP and len(group.unique()) <= 16 else SIXTEEN_BITS


def _rescaled_runs(port: Tensor, source: Tensor) -> Tensor:
    found, width = torch.zeros_like(source, dtype=torch.bool), source.shape[1] // _GROUP * _GROUP
    port, source = (x[:, :width].unflatten(1, (width // _GROUP, _GROUP)) for x in (port, source))
    ratio = port / source
    low, high = ratio.nan_to_num(math.inf).amin(2), ratio.nan_to_num(-math.inf).amax(2)
    # On a slightly different grid, FP8 values can all move by 3%, and 4-bit ones by far more.
    runs = (high - low < 0.01 * high.abs()) & ((high - 1).abs() > 0.05)
    levels = (source[runs].abs().sort().values.diff() != 0).sum(1) + 1
    found[:, :width:_GROUP] = runs.masked_scatter(runs, levels > 9)
    return found


def _rescaled(port: Tensor, source: Tensor) -> Tensor:
    """Where a run of values shares one wrong factor, as a block with another's scale does."""
    return _rescaled_runs(port, source) | _rescaled_runs(port.T, source.T).T


def _vector_fault(port: Tensor, source: Tensor) -> str | None:
    """Norms sit near 1, so another norm is near too: their spread is the measure."""
    error = (port - source).abs()
    close = error <= 2 * SIXTEEN_BITS * source.abs()
    if close.all() or distance(port, source) < SIXTEEN_BITS:
        return None
    if error.norm() > RUINED * (source - source.mean()).norm():
        return _UNRELATED
    if error.max() > (EIGHT_BITS if close.double().mean() > 0.9 else FAR) * source.abs().max():
        return f"element {int(error.argmax())} is too far off for rounding"
    return None


def _local_fault(port: Tensor, source: Tensor, first_row: int) -> str | None:
    if port.ndim == 1:
        return _vector_fault(port, source)
    for find, what in (_rescaled, "wrongly scaled"), (_strays, "too far off for rounding"):
        if (found := find(port.flatten(1), source.flatten(1))).any():
            row, column = divmod(int(found.byte().argmax()), found.shape[1])
            return f"{what} in places, from about row {first_row + row}, column {column}"
    return None


def _systematic_fault(sums: Tensor, count: int, least: float) -> str | None:
    """A factor or an offset that explains most of the error."""
    energy, squared, along, offset, mean = (sums / count).tolist()
    if not energy:
        return None
    size, drift = math.sqrt(energy), along / energy
    # What either explains, and what it leaves, as shares of the source's size.
    part = max(abs(offset) / size, abs(drift))
    rest = math.sqrt(max(squared / energy - part**2, 0))
    if part <= least + 1.5 * rest or (count < 16 and rest > SIXTEEN_BITS * part):
        return None
    if part == abs(drift):
        return f"the source times {1 + drift:.4g}" if rest < FAR * abs(1 + drift) else None
    spread = math.sqrt(max(1 - mean**2 / energy, 0))
    return f"the source plus about {offset:.4g}" if rest <= FAR * spread else None


def compare(blocks: Iterable[tuple[Tensor, Tensor]]) -> Comparison:
    """`blocks` gives the port's and the source's rows, in float64, a run at a time."""
    sums, peak_error, peak, least = torch.zeros(5, dtype=torch.float64), 0.0, 0.0, 0.0
    count, row, local = 0, 0, None
    for port, source in blocks:
        if not port.isfinite().all():
            return Comparison(1.0, "holds NaN or infinity")
        source = source.nan_to_num(0, 0, 0)
        error = port - source
        terms = source.square(), error.square(), error * source, error, source
        sums += torch.stack([term.sum() for term in terms])
        if largest := float(error.abs().max()):
            local, least = local or _local_fault(port, source, row), _least_factor(source)
        peak_error, peak = max(peak_error, largest), max(peak, float(source.abs().max()))
        count, row = count + port.numel(), row + len(port)
    far = _ratio(math.sqrt(sums[1]), math.sqrt(sums[0]))
    if far > RUINED or (far > FAR and peak_error > FAR * peak):
        local = local or _UNRELATED
    return Comparison(far, _systematic_fault(sums, count, least) or local)


def _reorderings(source: Tensor) -> Iterator[tuple[str, Tensor]]:
    rows, columns = source.shape
    yield "transposed", source.T.reshape(rows, columns)
    if columns % 2 == 0:
        yield "the two nibbles of each byte are swapped", source.view(rows, -1, 2).flip(-1)
    if columns % 8 == 0:
        yield "the nibbles of each int32 are in reverse order", source.view(rows, -1, 8).flip(-1)
    if columns % 32 == 0:
        note = "nibble order: neighbouring columns are confused with columns j and j + 16"
        yield note, rearrange(source, "r (g a b) -> r g b a", a=2, b=16)
        yield note, rearrange(source, "r (g a b) -> r g b a", a=16, b=2)


def _rows_are_permuted(port: Tensor, source: Tensor) -> bool:
    sample = port[:: math.ceil(len(port) / 128)]
    return port.shape[1] >= 8 and (
        distance(sample, source[torch.cdist(sample, source).argmin(1)])
        < min(FAR, distance(port, source) / 3)
    )


def explain(port: Tensor, source: Tensor) -> str | None:
    """A slip that turns `source` into `port`, if a known one does."""
    if port.numel() > 1 and (port == port.flatten()[0]).all():
        return f"every value is {float(port.flatten()[0]):z.4g}: re-initialised, or never loaded"
    near = min(FAR, distance(port, source) / 3)
    if port.ndim == 1:
        return (
            "permuted" if distance(port.sort().values, source.sort().values) < near / 30 else None
        )
    port, source = port.flatten(1), source.flatten(1).contiguous()
    for note, reordered in _reorderings(source):
        if distance(port, reordered.reshape_as(port)) < near:
            return note
    if _rows_are_permuted(port, source):
        return "its rows are permuted"
    return "its columns are permuted" if _rows_are_permuted(port.T, source.T) else None
