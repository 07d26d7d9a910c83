"""The structure in a matrix's error: gains, offsets and lost values that rounding cannot make."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.parity.port_weights.explanations import is_cast, nvfp4_gain
from kimi_ref.parity.port_weights.faults import (
    EIGHT_BITS,
    SAMPLE,
    SIXTEEN_BITS,
    UNEXPLAINED,
    UNRELATED,
    CodeGrid,
    Fault,
    affine_fault,
    ratio,
    sample_of,
    times,
)
from kimi_ref.parity.port_weights.gains import (
    RUN,
    Fit,
    Moments,
    repeated_share,
    rounded_gain,
    tiles,
)

FOUR_BITS = 0.2  # how far another grid can stretch a few dozen 4-bit values
RUINED = 0.75  # llama.cpp's 1.5 bits give up to 0.65, and values in the wrong places 1.4


def regridding(source: Tensor) -> float:
    """How far honest rounding can stretch a whole block, if the source is quantised already.

    Its values then lie on a few levels, and a slightly different grid moves them all alike.
    """
    repeats = repeated_share(sample_of(source))
    return FOUR_BITS if repeats > 0.5 else EIGHT_BITS if repeats > 0.12 else 0.01


def _wrong_gains(fit: Fit, floor: float, sigmas: float) -> Tensor:
    gain, noise, error = fit
    allowed = floor + 1.5 * noise**2 + sigmas * error
    return (noise < 0.5) & ((gain - 1).abs() > allowed * gain.abs().sqrt())


def _moved_far(port: Tensor, source: Tensor, error: Tensor, scaled_by_row: bool) -> Tensor:
    """Values that rounding to nearest could not have moved so far. `error` is |port - source|.

    Unless each row is known to have scales of its own, the scales might follow the columns.
    """
    overall = ratio(float(error.norm()), float(source.norm()))
    least = max(0.35, min(5 * overall, 0.55))  # two bits move values by a half
    far = error > least * source.amax(1, keepdim=True).maximum(-source.amin(1, keepdim=True))
    if far.any():
        size = source.abs()
        clipped = (port / source - 0.7).abs() < 0.3  # some quantisers clip outliers on purpose
        far &= (error > size.max() / 100) & ~clipped
        if not scaled_by_row:
            far &= error > least * size.amax(0, keepdim=True)
    return far


def _lost(port: Tensor, source: Tensor) -> Tensor:
    """Rows, columns and tiles in which little of the source is left. GPTQ only adds to it."""
    by_row = (port - source).norm(dim=1, keepdim=True) / source.norm(dim=1, keepdim=True)
    lost = (port - source).abs() > 10 * source.abs().max()
    lost |= by_row > max(2, 5 * float(by_row.nanmedian()))
    large = source.abs() > (port - source).abs() / 2  # small values may honestly round to zero
    for height, width in (1, port.shape[1]), (len(port), 1), (2 * RUN, 2 * RUN):
        p, s = tiles(port, height, width), tiles(source, height, width)
        energy = s.square().sum((1, 3), True)
        slope = (p * s).sum((1, 3), True) / energy
        error = ((p - slope * s) * s).square().sum((1, 3), True).sqrt() / energy
        found = ((slope < 0.4) & (1 - slope > 4 * error)).expand_as(p)
        lost |= large & found.flatten(0, 1).flatten(1)[: len(port), : port.shape[1]]
    return lost


def _stray(found: Tensor, first_row: int) -> Fault | None:
    if not found.any():
        return None
    row, column = divmod(int(found.byte().argmax()), found.shape[1])
    where = f"from about row {first_row + row}, column {column}"
    return Fault("strays", f"too far off for rounding in places, {where}")


class _Runs(NamedTuple):
    """Sums over every run of neighbours in a row, each about its own mean."""

    pp: float = 0.0
    ps: float = 0.0
    ss: float = 0.0
    after_gains: float = 0.0  # the squared error that is left once each run has its own gain
    by_chance: float = 0.0  # what those gains would take from mere noise
    total: float = 0.0  # runs
    off: float = 0.0  # runs whose gain is not within 2% of 1

    @property
    def error(self) -> float:
        return self.pp - 2 * self.ps + self.ss

    def plus(self, runs: Moments) -> "_Runs":
        pp, ps, ss = runs.centred()
        varies = pp > 1e-5 * runs.pp
        after_gains = ss - torch.where(varies, ps**2 / pp, 0)
        by_chance = (pp - 2 * ps + ss) * (runs.pppp / runs.pp**2).nan_to_num(0) / 2
        # A gain below 1 also takes a little from any noise, by shrinking it.
        by_chance += (
            torch.minimum(after_gains**2 / (ss - after_gains), pp - 2 * ps + ss - after_gains)
            .nan_to_num(0)
            .clamp(min=0)
        )
        terms = pp, ps, ss, after_gains, by_chance, varies, varies & ((ps - pp).abs() > 0.02 * pp)
        return _Runs(*(total + float(x.sum()) for total, x in zip(self, terms, strict=True)))


class Residual:
    """What the tests need to know of port - source, gathered a few rows at a time."""

    whole: Moments
    columns: Moments
    some_columns: Tensor  # [2, columns, rows]: the port's and the source's

    def __init__(self, doubt: float, grid: CodeGrid | None) -> None:
        self.scaled_by_row = bool(grid and grid.block[0] == 1)
        self.codebook = bool(grid and grid.codebook)
        self.doubt, self.differs, self.regridding = doubt, False, 0.0
        self.rows, self.width = 0, 0
        self.energy = 0.0
        self.in_run_means = 0.0  # the part of the squared error that each run shares
        self.runs = _Runs()
        self.samples: list[Tensor] = []  # each [rows, 2, width]: the port's and the source's
        self.rounded: float | None = None  # see `rounded_gain`
        self.wrong_region: Fault | None = None
        self.stray: Fault | None = None
        self.lost: Fault | None = None
        self.by_column = torch.zeros(1, dtype=torch.float64)  # the squared error
        self.by_row: list[Tensor] = []  # the distance
        self.peaks = [0.0, 0.0]  # the port's largest magnitude, and the source's

    def add(self, port: Tensor, source: Tensor) -> None:
        first, self.rows, self.width = self.rows, self.rows + len(port), port.shape[1]
        error = port - source
        self.energy += float(source.norm()) ** 2
        self.by_column = self.by_column + error.square().sum(0)
        self.by_row.append(error.norm(dim=1) / source.norm(dim=1))
        peaks = (float(torch.stack(x.aminmax()).abs().max()) for x in (port, source))
        self.peaks = list(map(max, self.peaks, peaks))
        if not self.differs and is_cast(port, source):
            return
        runs, columns = Moments.by_run_and_column(port, source)
        whole = runs.pooled(None, None)
        if self.differs:
            whole, columns = whole.plus(self.whole), columns.plus(self.columns)
        else:
            self.regridding = regridding(source)
            self.some_columns = torch.stack([sample_of(x[: 4 * RUN].T) for x in (port, source)])
        self.samples.append(torch.stack([sample_of(port), sample_of(source)], dim=1))
        self.differs, self.whole, self.columns = True, whole, columns
        self.runs = self.runs.plus(runs)
        self.in_run_means += float(tiles(error, 1, RUN).sum(3).square().sum()) / RUN
        self._check_regions(runs.pooled(128, 128 // RUN), first, 128, 128)
        self._check_regions(runs.pooled(1, None), first, 1, self.width)
        if self.regridding < FOUR_BITS:  # a run of 4-bit values may hold one level, and zeros
            self._check_regions(runs.pooled(1, 2), first, 1, 2 * RUN, EIGHT_BITS)
        if (
            not self.lost
            and (far := _moved_far(port, source, error.abs_(), self.scaled_by_row)).any()
        ):
            self.stray = self.stray or _stray(far, first)
            self.lost = _stray(far & _lost(port, source), first)

    def _check_regions(
        self, moments: Moments, first: int, height: int, width: int, floor: float = 0.0
    ) -> None:
        """Looks for a tile, `height` by `width`, that has a gain of its own."""
        if self.wrong_region or self.codebook:
            return
        fit, floor = moments.fit(), max(floor, self.regridding) + self.doubt
        # One region must stand far out. Many together need not.
        many = _wrong_gains(fit, floor, sigmas=3)
        widespread = many.sum() > max(4, 0.2 * many.numel())
        if len(found := (many if widespread else _wrong_gains(fit, floor, sigmas=10)).nonzero()):
            row, column = found[0].tolist()
            where = f"from about row {first + row * height}, column {column * width}"
            note = f"wrongly scaled in places: by {float(fit.gain[row, column]):.3g} {where}"
            self.wrong_region = Fault("region", note)

    def fault(self, far: float) -> Fault | None:
        """The first that applies, of those that the error's shape can show."""
        gain, noise, _ = map(float, self.whole.fit())
        self._check_regions(self.columns, 0, self.rows, 1)
        port, source = self.sample
        rounded = rounded_gain(port, source, gain) if gain > 0 else None
        if rounded is None and gain > 0 and not self.scaled_by_row:  # scales may follow the columns
            by_column = rounded_gain(self.some_columns[0], self.some_columns[1], gain)
            rounded = 1.0 if by_column == 1 else None
        self.rounded = rounded
        stretch = nvfp4_gain(port, source, *self.peaks) if self.regridding == FOUR_BITS else None
        for factor in rounded, stretch:
            if factor and abs(factor - 1) > 0.015 + self.doubt:
                return times(factor)
        if rounded == 1:
            # Rounding to nearest excuses what blocks share, unless it leaves no noise to match.
            allowed = 0.01 + min(1.5 * noise, 0.065) + 1.5 * noise**2 + self.doubt
            shared = times(gain) if abs(gain - 1) > allowed else None
        else:
            shared = self._wrong_scales(gain) or affine_fault(*self.sample, self.doubt)
        ruined = UNRELATED if far > (0.85 if rounded == 1 else RUINED) else None
        stray = self.lost or (None if self.compensates else self.stray)  # GPTQ moves a few far
        return self._zero_point() or shared or self.wrong_region or ruined or stray

    @property
    def squared_error(self) -> float:
        return float(self.by_column.sum())

    def usual_squared_error(self) -> float:
        """Without the worst twentieth of the columns, on which GPTQ may heap its corrections."""
        return float(self.by_column.sort().values[: math.ceil(0.95 * self.width)].sum())

    @cached_property
    def sample(self) -> tuple[Tensor, Tensor]:
        rows = sample_of(torch.cat(self.samples), 2 * SAMPLE)
        return rows[:, 0], rows[:, 1]

    @property
    def _has_runs(self) -> bool:
        return self.width >= RUN and self.runs.total >= 16

    def _zero_point(self) -> Fault | None:
        """One step's shift is 12 times the rounding's squared error, and no gain explains it."""
        shifted = self.in_run_means > 0.6 * self.squared_error
        in_gains = self.runs.error - self.runs.after_gains
        if self._has_runs and shifted and in_gains < 0.05 * self.squared_error:
            note = "each group is shifted as a whole: a zero point is off by one, or misplaced"
            return Fault("zero-point", note)
        return None

    def _wrong_scales(self, gain: float) -> Fault | None:
        """One gain for the whole tensor, or one for each block."""
        runs = self.runs
        uneven = self._has_runs and runs.after_gains < 0.5 * (runs.ss - runs.ps**2 / runs.pp)
        if not uneven and _wrong_gains(self.whole.fit(), SIXTEEN_BITS + self.doubt, sigmas=5):
            return times(gain)
        explained = runs.error - runs.after_gains - runs.by_chance
        least = max(0.2 * runs.error, (self.regridding / 2.5 + self.doubt) ** 2 * runs.ss)
        right_codes = self._has_runs and runs.after_gains < 0.2 * runs.ss
        if right_codes and not self.codebook and explained > least and runs.off > runs.total / 4:
            note = "many blocks have the wrong scale, as when the grid is swizzled or shifted"
            return Fault("scale-grid", note)
        return None

    @property
    def compensates(self) -> bool:
        """A quantiser that makes up for its errors moves most values, not all to the nearest."""
        port, source = self.sample
        return self.rounded != 1 and bool(((port - source) / source).abs().nanmedian() > 0.003)

    def lone_rows(self) -> Fault | None:
        """Rounding treats all rows alike, so those that stand out among exact ones are wrong."""
        far = torch.cat(self.by_row)
        wrong = far > 2 * SIXTEEN_BITS + self.doubt
        if self.width < RUN or not wrong.any() or far.nanmedian() > 2**-9 + self.doubt:
            return None
        which = f"{int(wrong.sum())} rows, from row {int(wrong.byte().argmax())} on,"
        kind = "strays" if far[wrong].max() > 0.3 else UNEXPLAINED
        return Fault(
            kind, f"{which} are off by up to {far[wrong].max():.2g}, and the rest are right"
        )
