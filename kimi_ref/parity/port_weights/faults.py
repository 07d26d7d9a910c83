"""Faults, the grids of formats, and the plain measures that the tests of a tensor share."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from kimi_ref.parity.port_weights.gains import (
    RUN,
    tiles,
)

SIXTEEN_BITS = 0.005  # bfloat16 moves a value by at most 0.0039 of itself
EIGHT_BITS = 0.07  # FP8 by at most 0.0625
SAMPLE = 2**14  # values on which the costlier tests are made


class Fault(NamedTuple):
    kind: str  # findings are grouped by it
    note: str
    gain: float | None = None  # if the port is the source times this


UNEXPLAINED = "unexplained"  # the one kind that is inconclusive, and not suspect
UNRELATED = Fault("unrelated", "unrelated to the source: re-initialised, or another tensor")


@dataclass(frozen=True)
class CodeGrid:
    """The spacing of a format's levels: max(floor * the block's largest, relative * the value)."""

    name: str
    block: tuple[int, int]  # the rows and columns that share a scale
    floor: float
    relative: float = 0.0
    codebook: bool = False  # with no level at zero, so a block of small values grows
    widest: float = 0.0  # the widest gap between levels, over the block's largest; 0 if unknown

    @classmethod
    def of(cls, name: str, block: tuple[int, int], levels: Tensor) -> "CodeGrid":
        gaps = levels.diff()
        octave = levels[1:][gaps == gaps.max()].abs().min()  # where a float's last one starts
        relative = float(0.7 * gaps.max() / octave) if gaps.max() > gaps.min() else 0.0
        floor, widest = (float(2 * gap / (levels[-1] - levels[0])) for gap in gaps.aminmax())
        return cls(name, block, floor, relative, widest=widest)

    @classmethod
    def of_ggml(cls, name: str, bits_per_weight: float) -> "CodeGrid | None":
        """Roughly: half a bit goes on scales, whose blocks may lie along either axis."""
        floor, codebook = 2 ** (1.5 - bits_per_weight), name.startswith(("IQ1", "IQ2", "IQ3", "Q1"))
        relative = {"F8_E4M3": 0.09, "NVFP4": 0.3, "MXFP4": 0.3}.get(name, 0.0)
        return cls(name, (32, 32), floor, relative, codebook) if bits_per_weight < 16 else None

    def squared_error(self, source: Tensor) -> float:
        """What rounding to nearest should cost: spacing^2 / 12 for each value."""
        size = tiles(source.abs(), *map(min, self.block, source.shape))
        least = self.floor * size.amax((1, 3), True)
        spacing = size.mul_(self.relative).clamp_(min=least)
        return (
            float(spacing.flatten(0, 1).flatten(1)[: len(source), : source.shape[1]].norm()) ** 2
            / 12
        )


def distance(port: Tensor, source: Tensor) -> float:
    return ratio(float((port - source).norm()), float(source.norm()))


def ratio(error: float, size: float) -> float:
    return min(error / size, 1e30) if size else float(error > 0)


def sample_of(x: Tensor, values: int = SAMPLE) -> Tensor:
    """Evenly spaced rows."""
    return x[:: math.ceil(x.numel() / values)]


def times(gain: float) -> Fault:
    return Fault("gain", f"the source times {gain:.4g}", gain)


def affine_fault(port: Tensor, source: Tensor, doubt: float) -> Fault | None:
    """One factor or one offset that is nearly all of the error."""
    error = port - source
    if not (energy := source.square().sum()) or distance(port, source) < SIXTEEN_BITS + doubt:
        return None
    share = 0.2 if port.numel() >= RUN else SIXTEEN_BITS
    gain, offset = float((port * source).sum() / energy), float(error.mean())
    if (port - gain * source).norm() < share * min(error.norm(), port.norm()):
        return times(gain)
    spread = (source - source.mean()).norm()
    if (error - offset).norm() < share * error.norm() and (error - offset).norm() < 0.3 * spread:
        return Fault("offset", f"the source plus about {offset:.4g}")
    return None
