"""The questions that are asked of a top-k choice. Another choice than the golden one is a flip."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.parity.judge.choices import Choice, same_sets, score_range
from kimi_ref.parity.judge.noise import ordinary, rms
from kimi_ref.parity.judge.rounding import MULTIPLE, rounding
from kimi_ref.parity.judge.value_tests import worst
from kimi_ref.parity.report.results import Measure
from kimi_ref.text.indexer import selection_mask


@dataclass(frozen=True)
class ChoiceStage:
    golden: Choice  # its `used` is what the backend chose
    twins: Sequence[Choice]
    real: Tensor  # [R] false on padding
    dtype: torch.dtype  # the backend's precision
    tail: float  # from `tail_for`

    @cached_property
    def margins(self) -> Tensor:
        """[R] within this of the cut-off, another choice is legitimate."""
        levels = torch.stack([self.golden.noise(twin) for twin in self.twins]).amax(0)
        levels = levels.maximum(ordinary(levels[self.real & (levels > 0)]))
        resolution = self.golden.resolution(self.dtype).clamp(min=rounding(wide(self.dtype)))
        return MULTIPLE * levels + resolution

    @property
    def shortfalls(self) -> Tensor:
        return self.golden.shortfall().masked_fill(~self.real, 0)

    @property
    def flipped(self) -> Tensor:
        return ~same_sets(self.golden.used, self.golden.own) & self.real


def each_choice(stage: ChoiceStage, rows: Tensor) -> Iterator[Measure]:
    """In each of `rows`, what was chosen comes within the margin of the cut-off."""
    if len(places := rows.nonzero().flatten()):
        errors, margins = stage.shortfalls[places], stage.margins[places]
        yield worst("choice", errors, margins, lambda n: f"row {int(places[n])}")


def _flip_chances(stage: ChoiceStage, scores: Tensor, own: Tensor) -> Tensor:
    """[R, E] at most this often does round-off carry each expert across the cut-off."""
    golden, k = stage.golden, stage.golden.own.shape[1]
    last_in, first_out = scores.topk(k + 1).values[:, -2:, None].unbind(1)
    gaps = torch.where(own, scores - first_out, last_in - scores)
    all_scores = golden.scores().flatten(0, 1)
    noise = torch.stack([twin.scores().flatten(0, 1) - all_scores for twin in stage.twins])
    noise = noise.nan_to_num(0, 0, 0)
    resolution = golden.resolution(stage.dtype) * score_range(all_scores)
    deviation = torch.hypot(rms(noise.transpose(0, 1).flatten(1), 1), resolution / 4)
    # Noise that an expert's score has in every row, as from a massive channel, flips them together.
    noise = noise[:, stage.real]
    shared = noise.mean(1).square().mean() - noise.square().mean() / noise.shape[1]
    shift = stage.tail * shared.clamp(min=0).sqrt()
    return torch.special.ndtr((shift - gaps / 2**0.5) / deviation[:, None])


def one_way_flips(stage: ChoiceStage) -> Iterator[Measure]:
    """No expert, and no place in the ranking, is let in or left out more often than by chance.

    Many flips that all go one way are a fault, however small each is.
    """
    golden = stage.golden
    if golden.of_keys or not stage.flipped.any() or golden.own.shape[1] == golden.candidates:
        return
    all_scores = golden.scores().flatten(0, 1)
    (_, scores), *other_groups = golden.eligible(all_scores)
    rows = stage.real & golden.valid
    for gap, _ in other_groups:  # a flip of a whole group is far from any expert's cut-off
        rows = rows & (gap > stage.margins * score_range(all_scores))
    own, used = (selection_mask(x, golden.candidates) for x in (golden.own, golden.used))
    # Equal tokens flip together, so each distinct flip counts once.
    kinds = torch.cat([own, used], dim=1).unique(dim=0, return_inverse=True)[1]
    weights = rows / kinds.bincount()[kinds]
    flips, chances = (own != used) * weights[:, None], _flip_chances(stage, scores, own)
    chances = chances.nan_to_num(0) * rows[:, None]
    ranking, count = scores.argsort(-1, descending=True), max(int(rows.sum()), 1)
    questions = {
        "expert {}, let in": lambda x: x * ~own,
        "expert {}, left out": lambda x: x * own,
        "the expert ranked {}, counting from 0": lambda x: x.gather(1, ranking),
    }
    measures = []
    for name, select in questions.items():
        # The arcsine of the root of a binomial share has a standard deviation of 1 / sqrt(4n).
        angle = select(chances).mean(0).mul(len(rows) / count).clamp(max=1).sqrt().asin()
        budgets = (angle + stage.tail / (4 * count) ** 0.5).clamp(max=torch.pi / 2).sin().square()
        measures.append(worst("one-way flips", select(flips).sum(0) / count, budgets, name.format))
    yield max(measures, key=lambda measure: measure.share)
