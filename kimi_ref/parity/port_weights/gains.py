"""Measures a factor between a port's values and the source's, without being misled by rounding.

Two instruments. A regression works for any quantiser, to within the square of its noise. A test of
nearest rounding works only for quantisers that round to nearest, and is exact.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

RUN = 16  # neighbours in a row that share a scale in every format
SLACK = 2**-7  # of a value: quantisers work in 16 bits, and round their scales afterwards
_TINY = 1e-300


def tiles(x: Tensor, height: int, width: int) -> Tensor:
    """[R, C] -> [R / height, height, C / width, width], padded with zeros."""
    if len(x) % height or x.shape[1] % width:
        x = F.pad(x, (0, -x.shape[1] % width, 0, -len(x) % height))
    return x.reshape(-1, height, x.shape[1] // width, width)


def _unclipped(runs: Tensor) -> Tensor:
    """0 on the two extremes of each run, which an honest quantiser may have clipped; else 1."""
    return (runs - runs.amin(-1, True)).sign_().mul_((runs.amax(-1, True) - runs).sign_())


class Fit(NamedTuple):
    """port = gain * source + rounding, in each of some regions."""

    gain: Tensor
    noise: Tensor  # what the fit leaves, as a share of the source
    error: Tensor  # the gain's standard error, as a share of it


class Moments(NamedTuple):
    """Sums over unclipped values, with p for the port's and s for the source's."""

    n: Tensor
    nonzero: Tensor  # how many p are
    p: Tensor
    s: Tensor
    pp: Tensor
    ps: Tensor
    ss: Tensor
    pppp: Tensor

    @classmethod
    def by_run_and_column(cls, port: Tensor, source: Tensor) -> tuple["Moments", "Moments"]:
        """[R, C] -> sums of shape [R, C / RUN], and of shape [1, C]"""
        # Float32 is twice as fast, and has the range once each side is in its own unit.
        a, b = (float(torch.stack(x.aminmax()).abs().max()) or 1.0 for x in (port, source))
        p, s = (tiles(x.float() / unit, 1, RUN)[:, 0] for x, unit in ((port, a), (source, b)))
        kept = _unclipped(p)
        kept.flatten(1)[:, port.shape[1] :] = 0  # padding
        p, s = p.mul_(kept), s.mul_(kept)
        pp, ones = p * p, torch.ones(RUN)

        def terms() -> Iterator[tuple[Tensor, float]]:
            yield from ((kept, 1), (pp.sign(), 1), (p, a), (s, b), (pp, a * a))
            yield p * s, a * b
            yield s * s, b * b
            yield pp * pp, a**4

        runs, columns = [], []
        for term, unit in terms():
            runs.append((term @ ones).double() * unit)
            columns.append(term.sum(0).view(1, -1)[:, : port.shape[1]].double() * unit)
        return cls(*runs), cls(*columns)

    def pooled(self, height: int | None, width: int | None) -> "Moments":
        """Summed over tiles. None stands for the whole axis."""
        rows, columns = self.n.shape
        return Moments(*(tiles(x, height or rows, width or columns).sum((1, 3)) for x in self))

    def plus(self, other: "Moments") -> "Moments":
        return Moments(*map(torch.add, self, other))

    def centred(self) -> tuple[Tensor, Tensor, Tensor]:
        """pp, ps and ss about their means, so that an offset is not taken for a gain."""
        n = self.n.clamp(min=1)
        return self.pp - self.p**2 / n, self.ps - self.p * self.s / n, self.ss - self.s**2 / n

    def fit(self) -> Fit:
        """Regresses the source on the port, since choosing values by the port's keeps that fair.

        Rounding to an even grid makes the slope too small by noise^2, and to a fitted one not at
        all. The gain is corrected by half of that, so it is right to about noise^2.
        """
        (pp, ps, ss), n = self.centred(), self.n
        known = (self.nonzero > 4) & (pp > 1e-4 * self.pp) & (ss > 1e-4 * self.ss) & (ps != 0)
        left = (1 - (ps / pp) * (ps / ss)).clamp(min=0) * n / (n - 2)
        left = torch.where(known, left, 1).clamp(max=1)
        effective = (self.pp**2 / (self.pppp + _TINY)).clamp(min=1)  # one value may be nearly all
        gain = torch.where(known, pp / ps * (1 - left / 2), 1)
        return Fit(gain, left.sqrt(), (left / effective).sqrt() + 0.007 / effective)


def rounded_gain(port: Tensor, source: Tensor, guess: float) -> float | None:
    """g, if each of the port's values is the level nearest to g * source. It is 1 if 1 will do.

    The grid need not be known: the port's other values in the same run are levels of it. Sort a
    run by the source. Wherever the port steps up, the midpoint of the step must lie between the
    two source values, times g.
    """
    width = port.shape[1] // RUN * RUN
    source, order = source[:, :width].reshape(-1, RUN).sort()
    port = port[:, :width].reshape(-1, RUN).gather(1, order)
    steps = port.diff() != 0
    below, above = source[:, :-1][steps], source[:, 1:][steps]
    middle = (port[:, 1:] + port[:, :-1])[steps] / 2
    slack = SLACK * middle.abs() + SLACK / 4 * port.abs().amax(1, True).expand_as(steps)[steps]

    def misrounded(gain: Tensor) -> Tensor:
        wrong = (gain * below > middle + slack) | (gain * above < middle - slack)
        return wrong.sum(-1) / len(middle)

    if len(middle) < 128:
        return None
    if (as_it_is := misrounded(torch.ones(1))) < 0.002:
        return 1.0
    gains = guess * torch.linspace(0.94, 1.06, 49, dtype=source.dtype)
    shares = misrounded(gains[:, None])
    if shares.min() >= 0.002 or as_it_is < 0.01:
        return None
    return float(gains[shares == shares.min()].median())


def repeated_share(x: Tensor) -> float:
    """How many magnitudes repeat within runs of 32: 0.7 in 4 bits, 0.3 in FP8, 0.03 in 16."""
    runs = tiles(x.abs(), 1, 2 * RUN).sort().values
    nonzero = runs[..., 1:] != 0
    return float((nonzero & (runs.diff() == 0)).sum() / nonzero.sum().clamp(min=1))
