"""Near-ties that the dump doesn't record.

A token that went to another expert is far off, and honestly so. A row over budget therefore proves
nothing until the other choices within the margin have been tried.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.parity.anchoring.replay import Replay
from kimi_ref.parity.anchoring.runs import Flips, Runs, imposing
from kimi_ref.parity.arithmetic.twins import GOLDEN
from kimi_ref.parity.judge.choices import Choice
from kimi_ref.parity.judge.stage import row_errors
from kimi_ref.parity.run.taps import Tap

ROUNDS = 64  # each tries one other choice for every row that is over budget
# Under a budget this small a flip cannot hide: a token within it passed nothing on.
FLIPS_STAND_OUT = 1e-3


class Flip(NamedTuple):
    site: str  # the choice's tap
    token: int
    chosen: tuple[int, ...]


class _Counts(NamedTuple):
    """For each row of a tap, the near-ties that bear on it."""

    own: Tensor  # in its own token
    entangled: Tensor  # those of them that can move the scores of another choice
    earlier: Tensor  # in earlier tokens, if attention can have carried their effect


class NearTies:
    """`shares` gives, for any golden run, how much of its budget each row of the tap then uses."""

    def __init__(
        self, runs: Runs, tap: Tap, rough: int, shares: Callable[[Replay], Tensor], budget: float
    ) -> None:
        self.runs, self.tap, self.shares_in = runs, tap, shares
        self.frame, self.flips_stand_out = runs.dump.frame(tap), budget < FLIPS_STAND_OUT
        self.sites = runs.open_choices(tap)
        self.margins = {site.name: runs.choice_stage(site, rough).margins for site in self.sites}
        self.spreads = {s.name: not runs.dump.graph.stays_in_its_token(s, tap) for s in self.sites}
        self.choices, self.shares = dict(runs.golden.choices), shares(runs.golden)

    def _near(self, site: str) -> Tensor:
        """[B * T] the tokens with a near-tie at one choice."""
        real = self.runs.dump.frame(self.runs.dump.graph.table[site]).real
        return (self.choices[site].lead <= self.margins[site]) & real

    def _counts(self) -> _Counts:
        counts = _Counts(*torch.zeros(3, *self.shares.shape).to(self.shares.device, torch.long))
        if (token := self.frame.token) is None:
            return counts
        for site, spreads in self.spreads.items():
            near = self._near(site).long()
            counts.own.add_(near[token])
            if spreads or site != self.sites[-1].name:
                counts.entangled.add_(near[token])
            if spreads:
                if self.flips_stand_out and self.tap.rows != "sequences":
                    near[token[self.frame.held & (self.shares <= 1)]] = 0
                so_far = near.view(self.choices[site].batch, -1).cumsum(1).flatten()
                counts.earlier.add_((so_far - near)[token])
        return counts

    def untouched(self) -> Tensor:
        """[R] the rows that no near-tie can have changed."""
        counts = self._counts()
        return self.frame.held & (counts.own + counts.earlier == 0)

    def _alternatives(self, row: int, unseen: Tensor) -> Iterator[Flip]:
        """In the row's own token first, then in earlier tokens that have no row to show a flip."""
        assert self.frame.token is not None
        token = int(self.frame.token[row])
        places = [(token, site) for site in self.spreads]
        for site in (site for site, spreads in self.spreads.items() if spreads):
            first = token - token % self.choices[site].tokens
            hidden = (self._near(site) & unseen)[first:token].nonzero().flatten() + first
            places += [(earlier, site) for earlier in hidden.tolist()]
        for place, site in sorted(places, key=lambda p: (-p[0], self.choices[p[1]].lead[p[0]])):
            choice, margin = self.choices[site], float(self.margins[site][place])
            if choice.lead[place] <= margin:
                yield from (Flip(site, place, x) for x in choice.alternatives(place, margin))

    def _certain(self, exhausted: list[int]) -> Tensor:
        """[R] the rows whose error no legitimate choice explains.

        Trying one swap at a time is as good as trying all while the swaps act independently,
        which they do within one token's last choice, or when there are only two.
        """
        counts, certain = self._counts(), self.untouched()
        independent = counts.entangled + counts.earlier == 0
        if self.flips_stand_out:
            first_bad = (self.shares > 1).view(self.frame.leading[0], -1).cumsum(1).flatten() == 1
            independent |= (counts.own + counts.earlier <= 2) & first_bad
        certain[exhausted] |= independent[exhausted]
        return certain

    def settle(self, tried: set[Flip]) -> Tensor:
        """Adopt the flips that bring the dump closer, and return the rows that are beyond doubt."""
        runs, tap, frame = self.runs, self.tap, self.frame
        if not self.sites or frame.token is None:
            return frame.held
        unseen = torch.ones_like(self._near(self.sites[0].name))
        if tap.rows != "sequences":
            unseen[frame.token[frame.held]] = False
        flips, exhausted = runs.flips, list[int]()
        for _ in range(ROUNDS):
            bad = self.shares > 1
            if not bad.any() or (bad & self.untouched()).any():
                break
            trials: dict[int, Flip] = {}
            exhausted, tokens = [], set()
            for row in bad.nonzero().flatten().tolist():
                flip = next((x for x in self._alternatives(row, unseen) if x not in tried), None)
                if flip is None:
                    exhausted.append(row)
                elif flip.token not in tokens:
                    trials[row] = flip
                    tokens.add(flip.token)
            if not trials or (bad & self._certain(exhausted)).any():
                break
            tried.update(trials.values())
            shares = self.shares_in(runs.replay(GOLDEN, imposing(_with(flips, trials)), tap))
            if better := {r: x for r, x in trials.items() if shares[r] < 0.98 * self.shares[r]}:
                flips, exhausted = _with(flips, better), []
                run = runs.replay(GOLDEN, imposing(flips), tap)
                self.shares, self.choices = self.shares_in(run), self.choices | run.choices
        if flips is not runs.flips:
            runs.adopt(flips)
        return self._certain(exhausted)

    def reach(self) -> float:
        """The median row's error when every near-tie goes the other way: more than chance does."""
        flipped = {n: partial(Choice.with_ties_flipped, margin=m) for n, m in self.margins.items()}
        ours = self.runs.golden.values[self.tap.name]
        other = self.runs.replay(GOLDEN, flipped, self.tap).values[self.tap.name]
        return float(row_errors(other, ours)[self.frame.real].median())


def _with(flips: Flips, more: dict[int, Flip]) -> Flips:
    joined = {site: dict(rows) for site, rows in flips.items()}
    for flip in more.values():
        joined.setdefault(flip.site, {})[flip.token] = flip.chosen
    return joined
