"""Near-ties that the dump doesn't record: a token over budget proves nothing until the other
choice has been tried."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from kimi_ref.parity.judge.budget import Budget
from kimi_ref.parity.judge.choices import Contest
from kimi_ref.parity.judge.replay import GOLDEN, row_errors
from kimi_ref.parity.judge.window import Window, imposing
from kimi_ref.parity.taps.table import Tap

ROUNDS = 64  # each tries one other choice for every token that is over budget
# Under a budget this small a flip cannot hide: a token within it passed nothing on.
FLIPS_STAND_OUT = 1e-3

Proposal = tuple[str, int, tuple[int, ...]]  # the choice's tap, its row, and what to choose


class Ties:
    """The open near-ties that bear on each row of one tap."""

    def __init__(self, window: Window, tap: Tap, budget: Budget, further: int) -> None:
        self.window, self.tap, self.budget = window, tap, budget
        self.frame, self.sites = window.evidence.frame(tap), window.open_choices(tap)
        self.margins = {site.name: window.budget(site, further).worst for site in self.sites}
        self.spreads = {site.name: not window.stays_in_its_token(site, tap) for site in self.sites}
        self.contests = dict(window.golden.contests)

    def _near(self, name: str) -> Tensor:
        """[B * T] the tokens with a near-tie at one choice."""
        evidence = self.window.evidence
        real = evidence.frame(evidence.table[name]).real
        return (self.contests[name].lead <= self.margins[name]) & real

    def _counts(self, bad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: ties in its own token, those of them that can move other scores, and
        ties in earlier tokens."""
        own, entangled, earlier = torch.zeros(3, len(bad), dtype=torch.long, device=bad.device)
        if (token := self.frame.token) is None:
            return own, entangled, earlier
        for name, spreads in self.spreads.items():
            near = self._near(name).long()
            own += near[token]
            if spreads or name != self.sites[-1].name:
                entangled += near[token]
            if spreads:
                near = near * self._in_doubt(bad, len(near))
                so_far = near.view(self.contests[name].batch, -1).cumsum(1).flatten()
                earlier += (so_far - near)[token]
        return own, entangled, earlier

    def _in_doubt(self, bad: Tensor, tokens: int) -> Tensor:
        """[B * T] the tokens in which a flip may have happened."""
        doubt = torch.ones(tokens, dtype=torch.bool, device=bad.device)
        if self.budget.worst < FLIPS_STAND_OUT and self.tap.rows != "sequences":
            assert self.frame.token is not None
            doubt[self.frame.token[self.frame.held & ~bad]] = False
        return doubt

    def untouched(self, errors: Tensor) -> Tensor:
        """[R] the rows that no open near-tie can have changed."""
        own, _, earlier = self._counts(errors > self.budget.worst)
        return self.frame.held & (own + earlier == 0)

    def _untried(self, row: int, unseen: Tensor) -> Iterator[Proposal]:
        assert self.frame.token is not None
        token = int(self.frame.token[row])
        places = [(token, name) for name in self.spreads]
        for name in (name for name, spreads in self.spreads.items() if spreads):
            first = token - token % self.contests[name].tokens
            hidden = (self._near(name) & unseen)[first:token].nonzero().flatten() + first
            places += [(earlier, name) for earlier in hidden.tolist()]
        for place, name in sorted(
            places, key=lambda p: (-p[0], float(self.contests[p[1]].lead[p[0]]))
        ):
            if self.contests[name].lead[place] <= self.margins[name]:
                for choice in self.contests[name].alternatives(place, self.margins[name]):
                    if (self.tap.name, name, place, choice) not in self.window.tried:
                        yield name, place, choice

    def _proof(self, errors: Tensor, spent: list[int]) -> Tensor:
        """[R] the rows whose error no legitimate choice explains.

        Trying one swap at a time is as good as trying all while the swaps act independently,
        which they do within one token's last choice, or when there are only two.
        """
        own, entangled, earlier = self._counts(errors > self.budget.worst)
        simple = entangled + earlier == 0
        if self.budget.worst < FLIPS_STAND_OUT:
            simple |= (own + earlier <= 2) & self._first_bad(errors)
        proven = self.untouched(errors)
        proven[spent] |= simple[spent]
        return proven

    def _first_bad(self, errors: Tensor) -> Tensor:
        bad = (errors > self.budget.worst).view(self.frame.leading[0], -1)
        return (bad.cumsum(1) == 1).flatten()

    def settle(self) -> Tensor:
        """Adopt the other choices that bring the dump closer. Returns the rows beyond doubt."""
        window, tap, errors = self.window, self.tap, self.window.errors(self.tap)
        if not self.sites or self.frame.token is None:
            return self.frame.held
        unseen = torch.ones(
            len(self._near(self.sites[0].name)), dtype=torch.bool, device=errors.device
        )
        if tap.rows != "sequences":
            unseen[self.frame.token[self.frame.held]] = False
        changed = False
        spent: list[int] = []
        for _ in range(ROUNDS):
            bad = errors > self.budget.worst
            if not bad.any() or (bad & self.untouched(errors)).any():
                break
            proposals: dict[int, Proposal] = {}
            spent, taken = [], set()
            for row in bad.nonzero().flatten().tolist():
                if (proposal := next(self._untried(row, unseen), None)) is None:
                    spent.append(row)
                elif proposal[1] not in taken:
                    proposals[row] = proposal
                    taken.add(proposal[1])
            if not proposals or (bad & self._proof(errors, spent)).any():
                break
            window.tried |= {(tap.name, *proposal) for proposal in proposals.values()}
            trial = window.errors(tap, window.replay(GOLDEN, imposing(self._with(proposals)), tap))
            if better := {
                row: p for row, p in proposals.items() if trial[row] < 0.98 * errors[row]
            }:
                window.flips, changed, spent = self._with(better), True, []
                run = window.replay(GOLDEN, imposing(window.flips), tap)
                errors, self.contests = window.errors(tap, run), self.contests | run.contests
        if changed:
            window.rerun()
        return self._proof(errors, spent)

    def _with(self, proposals: dict[int, Proposal]) -> dict[str, dict[int, tuple[int, ...]]]:
        flips = {name: dict(rows) for name, rows in self.window.flips.items()}
        for name, row, choice in proposals.values():
            flips.setdefault(name, {})[row] = choice
        return flips

    def reach(self) -> float:
        """The median row's error when every near-tie goes the other way: more than chance does."""
        flipped = {n: partial(Contest.with_ties_flipped, margin=m) for n, m in self.margins.items()}
        ours = self.window.golden.values[self.tap.name]
        other = self.window.replay(GOLDEN, flipped, self.tap).values[self.tap.name]
        return float(row_errors(other, ours)[self.frame.real].median())
