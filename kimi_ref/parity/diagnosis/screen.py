"""A cheap first trial for known mistakes: the failing stage on a few tokens and channels.

What it computes is what a whole run would give for those. The true mistake leaves only round-off
there, as it does everywhere, so one that leaves far more need not be run in full. A screen that
misses the fault, or cannot follow a mistake, rules less out: it costs time, never a name.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.replay import replay
from kimi_ref.parity.anchoring.runs import Runs
from kimi_ref.parity.arithmetic.twins import GOLDEN, Alteration, Arithmetic
from kimi_ref.parity.judge.stage import Stage
from kimi_ref.parity.run.rows import Rows
from kimi_ref.parity.run.taps import Tap
from kimi_ref.weights.loading.on_demand import OnDemand
from kimi_ref.weights.loading.reuse import Narrowing, Reuse

CHANNELS = 384  # a tap that is not twice as wide is quick to run whole
# Energies are mean squares of the whitened error, in which round-off gives up to about 1.
LOUD = 16.0  # a row with this much shows the fault on its own
LOUD_ROWS = 4  # that a screen takes in, where attention mixes the tokens
SHORTEST = 8  # tokens there: on the very first, most mistakes are alike
MARGIN = 2  # tokens that are run and not looked at, since a mistake may see the next one


def _excerpt(
    runs: Runs, tap: Tap, units: range, energy: Tensor
) -> tuple[Tensor, Rows | None, int] | None:
    """The fewest columns that show the largest part of the error, the rows that they make where
    attention mixes them, and how many of them to look at."""
    dump, rows = runs.dump, runs.dump.case.rows
    if not rows or tap.rows != "tokens" or {dump.graph.units[n].kind for n in units} != {"layer"}:
        return None
    length = len(rows.previous)
    if len(units) == 1 and dump.graph.known_before(
        f"{dump.graph.units[tap.unit].paths[0]}.self_attn", tap
    ):
        return energy.argmax()[None] % length, None, 1
    usual = energy.square().sum() / energy.sum()  # in the rows that hold most of the error
    places = ((energy > usual / 4).nonzero().flatten() % length).sort().values
    seen = max(int(places[:LOUD_ROWS][-1]) + 1, SHORTEST)
    # A sample's first tokens are not those that its attention sees.
    if usual <= LOUD or seen + MARGIN >= length or dump.whole is not dump:
        return None
    count = seen + MARGIN
    if rows.served:  # a token may follow any other of its pass
        count = rows.passes[rows.pass_of[count - 1]].stop
    return torch.arange(count, device=energy.device), rows.only(list(range(count))), seen


class Screen:
    """`margins` are those of the unrecorded choices, and `steady` [R] the rows with no near-tie."""

    def __init__(
        self, runs: Runs, tap: Tap, stage: Stage, margins: Mapping[str, Tensor], steady: Tensor
    ) -> None:
        self.tap, self.margins, self.units = tap, margins, runs.last_layers()
        energy = stage.whitened.double().square().mean(1) * steady
        self.dump: AlignedDump = runs.dump
        self.state, self.rows = runs.golden_state(self.units.start), steady
        self.tokens: Tensor | slice = slice(None)
        if excerpt := _excerpt(runs, tap, self.units, energy):
            (columns, rows, seen), dump = excerpt, runs.dump
            graph = dump.graph.anchoring(lambda tap: tap.rows == "tokens")
            self.dump = dump.subset(columns, rows, dump.value, graph=graph)
            self.state = self.state.map(lambda x: x[:, columns])
            places = torch.arange(len(steady)).to(columns).view(dump.frame(tap).leading)[:, columns]
            self.tokens = places.flatten()
            self.rows = (steady[places] & (torch.arange(len(columns)).to(columns) < seen)).flatten()
        self.theirs, self.start = self._part(stage.theirs), self._part(stage.whitened).double()
        self.unit = self._part(stage.norms) * self._part(stage.noise.element_levels)
        self.round_off = _energy(self._part(stage.noise.whitened_row_budgets[:, None]))
        self.loud = _energy(self.start) > max(LOUD, 2 * self.round_off)
        module = runs.dump.model.get_submodule(runs.dump.graph.units[tap.unit].paths[-1])
        streams = any(isinstance(inner, OnDemand) for inner in module.modules())
        # Float32 decodes twice as fast, and its round-off is lost in that of 16 bits.
        narrow = streams and stage.noise.dtype.itemsize == 2
        self.exact = Arithmetic(dict.fromkeys(GOLDEN.dtypes, torch.float32)) if narrow else GOLDEN
        # Only the matrices that end a stage can be narrowed. Any other spreads its NaN.
        self.reuse = Reuse(Narrowing(stage.theirs.shape[1], CHANNELS))
        self.faithful = self._reproduces_the_golden_run()
        if not self.faithful and excerpt:
            self.reuse = Reuse()
            self.faithful = self._reproduces_the_golden_run()

    def _part(self, x: Tensor) -> Tensor:
        return x[self.tokens][self.rows, :CHANNELS]

    def _reproduces_the_golden_run(self) -> bool:
        return _energy(self.residual(None) - self.start) < 0.01 * self.round_off

    def residual(self, mistake: Alteration | None) -> Tensor:
        """[r, c] what the dump has beyond a mistaken run, whitened; NaN if that cannot be told."""
        arithmetic = replace(self.exact, mistake=mistake)
        with self.reuse.active(keep_products=mistake is None, keep_matrices=True):
            run = replay(self.dump, arithmetic, self.units, self.state, until=self.tap)
        left = (self.theirs - run.values[self.tap.name][self.rows, :CHANNELS]) / self.unit
        token = self.dump.frame(self.tap).token
        for name, margins in self.margins.items():
            if token is not None and name in run.choices:
                left[(run.choices[name].lead <= margins[self.tokens])[token][self.rows]] = torch.nan
        return left.double()

    def rules_out(self, residual: Tensor, share: float) -> bool:
        """Whether more is left than round-off and this share of the rest of the error."""
        beyond = max(_energy(self.start) - self.round_off, 0)
        return _energy(residual) > self.round_off + share * beyond


def _energy(x: Tensor) -> float:
    return float(x.square().mean())


def screen_for(
    runs: Runs, tap: Tap, stage: Stage, margins: Mapping[str, Tensor], steady: Tensor
) -> Screen | None:
    """None where a whole run costs about as little, or where no excerpt stands for the stage."""
    if stage.theirs.shape[1] < 2 * CHANNELS or not stage.whitened[steady].any():
        return None
    screen = Screen(runs, tap, stage, margins, steady)
    return screen if screen.faithful else None
