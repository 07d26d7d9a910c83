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


def _vector_fault(port: Tensor, source: Tensor) -> str | None:
    """Norms sit near 1, so another norm is near too. Vectors seldom get fewer than 8 bits."""
    error = (port - source).abs()
    if (error <= 2 * SIXTEEN_BITS * source.abs()).all() or distance(port, source) < SIXTEEN_BITS:
        return None
    if error.norm() > RUINED * (source - source.mean()).norm():
        return "unrelated to the source: re-initialised, or another tensor"
    keeps_order = (port[source.argsort()].diff() >= 0).all() and len(port.unique()) < len(
        source.unique()
    )
    if error.max() > EIGHT_BITS * source.abs().max() and not keeps_order:
        return f"element {int(error.argmax())} is too far off for rounding"
    return None


def compare(blocks: Iterable[tuple[Tensor, Tensor]]) -> Comparison:
    """`blocks` gives the port's and the source's rows, in float64, a run at a time."""
    sums, peak_error, peak = torch.zeros(4, dtype=torch.float64), 0.0, 0.0
    count, row, local = 0, 0, None
    for port, source in blocks:
        if not (port.isfinite() | (port == source)).all():
            return Comparison(1.0, "holds NaN or infinity")
        error = (port - source).nan_to_num(0)
        if error.any():
            products = error.square(), error * source, error
            sums[1:] += torch.stack([product.nansum() for product in products])
            peak_error = max(peak_error, float(error.abs().max()))
            if port.ndim == 1:
                local = local or _vector_fault(port, source)
            elif not local and (strays := _strays(port.flatten(1), source.flatten(1))).any():
                at, column = strays.nonzero()[0].tolist()
                local = (
                    f"too far off for rounding in places, first at row {row + at}, column {column}"
                )
        sums[0] += source.square().nansum()
        count, row, peak = (
            count + port.numel(),
            row + len(port),
            max(peak, float(source.abs().max())),
        )
    energy, squared, along, total = sums.tolist()
    far, drift, mean = (
        _ratio(math.sqrt(squared), math.sqrt(energy)),
        along / (energy or 1),
        total / count,
    )
    left_by_factor = math.sqrt(max(far * far - drift * drift, 0))
    left_by_offset = math.sqrt(max(squared / count - mean * mean, 0))
    if count >= 16 or min(left_by_factor, left_by_offset) < SIXTEEN_BITS * far:
        if abs(drift) > SIXTEEN_BITS + 1.5 * left_by_factor and left_by_factor < FAR * abs(
            1 + drift
        ):
            return Comparison(far, f"the source times {1 + drift:.4g}")
        if abs(mean) > SIXTEEN_BITS * math.sqrt(energy / count) + 1.5 * left_by_offset:
            return Comparison(far, f"the source plus about {mean:.4g}")
    if far > RUINED or (far > FAR and peak_error > FAR * peak):
        return Comparison(far, "unrelated to the source: re-initialised, or another tensor")
    return Comparison(far, local)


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
        return f"every value is {float(port.flatten()[0]):.4g}: re-initialised, or never loaded"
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
