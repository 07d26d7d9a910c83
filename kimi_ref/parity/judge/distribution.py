"""The questions that are asked of a model's outputs, where no tap anchors the run.

A token that honestly took another expert lands far off, so no single token decides. How the errors
are distributed over many tokens does, and honest runs differ little in that.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.parity.report.results import FAR, Measure

# An honest port's median error may be this many times the plain twin's, or the rough twins'. Those
# round in every way at once, which no port does: in 16 bits, none was seen to reach 0.8 of theirs.
PLAIN_MULTIPLE, ROUGH_MULTIPLE = 1.3, 0.9
CONTRAST = 1.3  # between two groups of one run, in their share of the rough twins' error
WIDER = 1.6  # for float32 and quantised arithmetic, in which ports differ more
LONE = 4.0  # times the worst token of any twin
CHANCE = 1.5  # there are enough tokens once chance moves their median by no more than this factor
FEWEST = 16  # tokens that have a meaningful median


class Grouping(NamedTuple):
    kind: str  # as in "request"
    name: Callable[[int], str]
    member: Tensor  # [N] each token's group; -1 for none


@dataclass(frozen=True)
class TokenStage:
    """N tokens. An error is the root mean square over the values that the dump has of one."""

    errors: Tensor  # [N]
    twins: Tensor  # [K, N] the plain twin's, and then any rough twins'
    groupings: Sequence[Grouping]
    floor: float  # what storing the values costs, whoever computed them
    tail: float  # from `tail_for`
    plain_16_bits: bool
    reach: float = 0.0  # the most that choices which round-off may change can move a token

    @cached_property
    def _logs(self) -> Tensor:
        """Of the twins that set the budgets."""
        return (self.twins[1:] if len(self.twins) > 1 else self.twins).clamp(min=self.floor).log()

    def level(self, tokens: Tensor | slice = slice(None), most: float = 1.0) -> float:
        """The most that an honest port's median error would be, were the tokens endless.

        `most` is the share of the rough twins' error that this port is known not to exceed.
        """
        medians = self.twins[:, tokens].median(1).values.clamp(min=self.floor)
        rough = float(medians[1:].log().mean().exp()) if len(medians) > 1 else 0.0
        level = max(PLAIN_MULTIPLE * float(medians[0]), min(ROUGH_MULTIPLE, most) * rough)
        return level if self.plain_16_bits else WIDER * level

    @cached_property
    def usual(self) -> float:
        return self.level()

    def roughness_beside(self, tokens: Tensor) -> float:
        """A port that rounds little in all the other tokens does not round much more in these."""
        others = torch.ones_like(self.errors, dtype=torch.bool).index_fill(0, tokens, False)
        if others.sum() < 2 * self.tokens_needed:
            return 1.0
        return CONTRAST * float(self.errors[others].median() / self._logs[:, others].median().exp())

    @cached_property
    def spread(self) -> float:
        """The standard deviation of a log-error, from the quartiles, which far tokens leave be."""
        low, high = self._logs.flatten().quantile(self._logs.new_tensor([0.25, 0.75]))
        return max(float(high - low) / 1.35, 0.1)

    def chance(self, count: int) -> float:
        """The standard deviation of the logarithm of so many tokens' median, less the twins'."""
        return 1.25 * self.spread * math.sqrt((1 + 1 / len(self._logs)) / count)

    @cached_property
    def fresh(self) -> Tensor:
        """[N] false on a token with the history of an earlier one, which errs just as that does."""
        errors, places = self.twins[-1].float(), torch.arange(len(self.errors))
        kinds = errors.unique(return_inverse=True)[1]
        first = places.scatter_reduce(0, kinds, places, "amin", include_self=False)
        return (first[kinds] == places) | (errors == 0)

    def distinct(self, tokens: Tensor | slice = slice(None)) -> int:
        return max(1, int(self.fresh[tokens].sum()))

    @property
    def has_enough(self) -> bool:
        return self.distinct() >= self.tokens_needed

    @property
    def tokens_needed(self) -> int:
        return max(2 * FEWEST, math.ceil((self.tail * self.chance(1) / math.log(CHANCE)) ** 2))

    def groups(self) -> Iterator[tuple[str, list[tuple[str, Tensor]]]]:
        """Each kind of group, with the name and the tokens of those that are large enough."""
        yield "token", [("all tokens", torch.arange(len(self.errors)))]
        for kind, name, member in self.groupings:
            sizes = member[member >= 0].bincount()
            numbers = ((sizes >= FEWEST) & (sizes < len(member))).nonzero()[:, 0].tolist()
            if numbers:
                yield kind, [(name(n), (member == n).nonzero()[:, 0]) for n in numbers]


def _medians(stage: TokenStage) -> Iterator[tuple[Measure, Tensor]]:
    for kind, all_groups in stage.groups():
        fresh = ((name, tokens[stage.fresh[tokens]]) for name, tokens in all_groups)
        if not (groups := [(name, tokens) for name, tokens in fresh if len(tokens) >= FEWEST]):
            continue
        theirs = torch.stack([stage._logs[:, tokens].median(1).values for _, tokens in groups])
        # Tokens of one sequence share the errors of those before them, and so do not average out.
        shared = theirs.var(1).sqrt() if theirs.shape[1] > 3 else theirs.new_zeros(len(groups))
        for (name, tokens), own in zip(groups, shared.clamp(min=shared.median()), strict=True):
            # Unlike a request, a phase is not at the mercy of one early token's experts.
            level = stage.level(tokens, stage.roughness_beside(tokens) if kind == "phase" else 1)
            budget = level * math.exp(stage.tail * max(stage.chance(len(tokens)), float(own)))
            error = float(stage.errors[tokens].median())
            yield Measure(f"median {kind}", name, error, budget, budget, budget), tokens


def _far_tokens(stage: TokenStage) -> Iterator[tuple[Measure, Tensor]]:
    """A fault in few tokens leaves every median be. Here the error is a count."""
    for (kind, groups), (how, times) in product(stage.groups(), FAR.items()):
        for name, tokens in groups:
            # A twin's near misses count too, since a port may be a little noisier.
            share = float(
                (stage._logs[:, tokens].exp() > times * stage.usual / 2).double().mean(1).max()
            )
            # The arcsine of the root of a binomial share has a standard deviation of 1 / sqrt(4n).
            angle = math.asin(share**0.5) + stage.tail / math.sqrt(2 * stage.distinct(tokens))
            budget = len(tokens) * math.sin(min(angle, math.pi / 2)) ** 2
            far = tokens[stage.errors[tokens] > times * stage.usual]
            yield Measure(f"{how} {kind}s", name, len(far), budget, budget, budget), far


def _lone_token(stage: TokenStage) -> Iterator[tuple[Measure, Tensor]]:
    budget = LONE * max(float(stage.twins.max()), stage.floor) + 2 * stage.reach
    error, over = float(stage.errors.max()), (stage.errors > budget).nonzero()[:, 0]
    yield Measure("lone token", "the worst token", error, budget, budget, budget), over


def token_tests(stage: TokenStage) -> list[tuple[Measure, Tensor]]:
    """Every answer, with the tokens that it is about."""
    return [found for test in (_medians, _far_tokens, _lone_token) for found in test(stage)]
