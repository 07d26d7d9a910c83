"""Top-k choices, of experts or of keys, and how close each came to going another way.

Distances between scores are in units of the range of the scores in their row, which an offset
does not change.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import combinations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.op import Op
from kimi_ref.common.precision import wide
from kimi_ref.fast.attention import query_blocks
from kimi_ref.parity.judge.rounding import rounding
from kimi_ref.text.indexer import index_scores, selection_mask
from kimi_ref.text.moe import group_scores

CONTENDERS = 4  # on each side of the cut-off: the scores whose noise can change a choice


def score_range(scores: Tensor) -> Tensor:
    """[..., candidates] -> [...], leaving out those that cannot be chosen."""
    lowest = scores.nan_to_num(torch.inf, neginf=torch.inf).amin(-1)
    return (scores.amax(-1) - lowest).nan_to_num(0, 0, 0).clamp(min=1e-30)


def _shortfall(scores: Tensor, chosen: Tensor) -> Tensor:
    """By how much the best one left out beats the worst one chosen; chosen is a mask."""
    left_out = scores.masked_fill(chosen, -torch.inf).amax(-1)
    worst = scores.masked_fill(~chosen, torch.inf).amin(-1)
    return (left_out - worst).clamp(min=0)


def same_sets(a: Tensor, b: Tensor) -> Tensor:
    return (a.sort(-1).values == b.sort(-1).values).all(-1)


class Choice:
    """One call of a `choose` seam, over R = B * T rows."""

    def __init__(
        self, op: Op, arguments: dict[str, Any], own: Tensor, batch: int, bias: Tensor | None
    ) -> None:
        self.op, self.arguments, self.batch = op, arguments, batch
        self.bias = bias  # a router's, which its scores include; None for an indexer
        self.of_keys = bias is None
        self.own = own.reshape(-1, own.shape[-1])  # [R, k] what this run would choose
        self.used = self.own  # what it carried on with
        self.valid = torch.ones_like(self.own[:, 0], dtype=torch.bool)  # [R] see `follow`
        self.tokens = len(self.own) // batch
        self.candidates = arguments["keys"].shape[1] if bias is None else len(bias)

    @property
    def known(self) -> bool:
        """False if the scores come from an input that the dump lacks."""
        tensors = (x for x in self.arguments.values() if isinstance(x, Tensor))
        return all(x.isfinite().all() for x in tensors)

    @property
    def grouped(self) -> bool:
        return self.op.constants.get("top_groups", 1) < self.op.constants.get("groups", 1)

    def scores(self, rows: slice = slice(None)) -> Tensor:
        """[B, t, candidates], with -inf for those that cannot be chosen."""
        given = self.arguments
        if not self.of_keys:
            return given["biased"].view(self.batch, self.tokens, -1)[:, rows].double()
        score = getattr(self.op, "score", index_scores)  # a planted mistake may bring its own
        scores = score(given["q"][:, rows], given["keys"], given["head_weights"][:, rows]).double()
        return scores.masked_fill(~given["visible"](rows), -torch.inf)

    def _each_row(self, measure: Callable[[slice], Tensor]) -> Tensor:
        """A block of queries at a time, since all of an indexer's scores may not fit in memory."""
        heads = self.arguments["q"].shape[2] if self.of_keys else 0
        per_query = self.batch * self.candidates * heads or 1
        blocks = query_blocks(self.tokens, per_query)
        return torch.cat([measure(rows) for rows in blocks], dim=1).flatten(0, 1)

    def eligible(self, scores: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For the best groups, then for each near runner-up: its shortfall, and the scores with
        the other groups' left out."""
        if not self.grouped:
            yield torch.zeros_like(scores[..., 0]), scores
            return
        groups, kept = self.op.constants["groups"], self.op.constants["top_groups"]
        ranking = getattr(self.op, "score", group_scores)(scores, groups)
        order = ranking.argsort(-1, descending=True)
        for ranks in combinations(range(max(0, kept - 2), min(groups, kept + 2)), min(kept, 2)):
            eligible = selection_mask(order[..., [*range(kept - len(ranks)), *ranks]], groups)
            spread = eligible.repeat_interleave(scores.shape[-1] // groups, -1)
            # A group's score is the sum of two, and so is its round-off.
            masked = scores.masked_fill(~spread, self.op.constants["excluded"])
            yield _shortfall(ranking, eligible) / 2, masked

    def follow(self, chosen: Tensor, held: Tensor) -> None:
        """Carry on with a dump's choices, in the rows where they are a set of the right size."""
        candidates, visible = self.candidates, self.arguments.get("visible")
        inside = (chosen >= 0) & (chosen < candidates)
        valid = (inside | ((chosen == -1) & self.of_keys)).all(-1)
        if visible:  # with few keys to see, engines fill up with hidden ones and mask later
            places = chosen.clamp(0, candidates - 1).view(self.batch, self.tokens, -1)
            inside &= self._each_row(lambda rows: visible(rows).gather(-1, places[:, rows]))
        ranked = chosen.masked_fill(~inside, -1).sort(-1, descending=True).values
        valid &= ((ranked[:, 1:] != ranked[:, :-1]) | (ranked[:, 1:] < 0)).all(-1)
        valid &= inside.sum(-1) == (self.own >= 0).sum(-1)
        if self.of_keys:
            chosen = F.pad(ranked, (0, self.own.shape[1] - ranked.shape[1]), value=-1)
        self.used, self.valid = torch.where((valid & held)[:, None], chosen, self.own), valid

    def shortfall(self) -> Tensor:
        """[R] how far the choices that were used lie outside the top k; infinite if invalid."""
        used = self.used.view(self.batch, self.tokens, -1)

        def measure(rows: slice) -> Tensor:
            scores = self.scores(rows)
            chosen = selection_mask(used[:, rows], scores.shape[-1])
            gaps = [gap.maximum(_shortfall(field, chosen)) for gap, field in self.eligible(scores)]
            return torch.stack(gaps).amin(0) / score_range(scores)

        same = same_sets(self.used, self.own)
        gaps = (~same).double() if same.all() else self._each_row(measure).masked_fill(same, 0)
        return gaps.masked_fill(~self.valid, torch.inf)

    @cached_property
    def lead(self) -> Tensor:
        """[R] by how much the best choice beats the next best; infinite if there is no other."""
        k = self.own.shape[1]

        def measure(rows: slice) -> Tensor:
            scores = self.scores(rows)
            (_, best), *others = self.eligible(scores)
            top = F.pad(best, (0, 1), value=-torch.inf).topk(k + 1).values
            leads = [(top[..., -2] - top[..., -1]).nan_to_num(torch.inf, torch.inf)]
            return torch.stack(leads + [gap for gap, _ in others]).amin(0) / score_range(scores)

        return self._each_row(measure)

    def with_rows(self, rows: Mapping[int, tuple[int, ...]]) -> Tensor:
        """This run's own choices, with those of some rows replaced."""
        chosen = self.own.clone()
        chosen[list(rows)] = chosen.new_tensor(list(rows.values())).view(-1, chosen.shape[1])
        return chosen

    def with_ties_flipped(self, margin: Tensor) -> Tensor:
        """This run's own choices, with the runner-up in place of the last at every near-tie."""
        k = self.own.shape[1]

        def runner_up(rows: slice) -> Tensor:
            _, best = next(self.eligible(self.scores(rows)))
            top = F.pad(best, (0, 1), value=-torch.inf).topk(k + 1)
            last = torch.where(top.values[..., -1:].isfinite(), k, k - 1)
            return torch.cat([top.indices[..., : k - 1], top.indices.gather(-1, last)], dim=-1)

        return torch.where((self.lead <= margin)[:, None], self._each_row(runner_up), self.own)

    def _is_contested(self, scores: Tensor) -> Tensor:
        """Whether there are more candidates than places."""
        return scores.isfinite().sum(-1) > self.own.shape[1]

    def _contenders(self, scores: Tensor) -> Tensor:
        """The places of the scores near the cut-off. Groups are ranked by scores far from it."""
        k, count = self.own.shape[1], scores.shape[-1]
        first, last = (0, count) if self.grouped else (max(k - CONTENDERS, 0), k + CONTENDERS)
        return scores.topk(min(last, count)).indices[..., first:]

    def noise(self, twin: "Choice") -> Tensor:
        """[R] the largest error in a twin's contending scores, where there is a choice to make.

        Among hundreds of close or equal scores, one that ranks far from the cut-off may cross it.
        """
        both = [x.view(self.batch, self.tokens, -1) for x in (self.own, self.used)]

        def measure(rows: slice) -> Tensor:
            scores = self.scores(rows)
            errors = (twin.scores(rows) - scores).abs().nan_to_num(posinf=0)
            largest = errors.gather(-1, self._contenders(scores)).amax(-1)
            if self.used is not self.own:
                own, used = (selection_mask(x[:, rows], self.candidates) for x in both)
                crossed = (errors * (own != used)).amax(-1)
                # Among keys, that matters where the relu has left the contenders at exactly 0.
                largest = largest.maximum(crossed * (largest == 0) if self.of_keys else crossed)
            return largest / score_range(scores) * self._is_contested(scores)

        return self._each_row(measure)

    def resolution(self, dtype: torch.dtype) -> Tensor:
        """[R] one rounding of the contending scores. A router's bias is added in float32, so
        however large it is, it adds no 16-bit round-off."""

        def measure(rows: slice) -> Tensor:
            scores = self.scores(rows)
            size = scores.abs().nan_to_num(posinf=0).amax(-1) * self._is_contested(scores)
            if self.bias is None:
                return rounding(dtype) * size / score_range(scores)
            unbiased = (scores - self.bias).abs().gather(-1, self._contenders(scores)).amax(-1)
            unbiased = unbiased * self._is_contested(scores)
            return (rounding(dtype) * unbiased + rounding(wide(dtype)) * size) / score_range(scores)

        return self._each_row(measure)

    def alternatives(self, row: int, margin: float) -> list[tuple[int, ...]]:
        """Legitimate choices that are one step from the one in use, the likeliest first."""
        batch, token = divmod(row, self.tokens)
        scores = self.scores(slice(token, token + 1))[batch, 0]
        used, slack = self.used[row].tolist(), margin * float(score_range(scores))
        found: dict[tuple[int, ...], float] = {}
        for group_gap, field in self.eligible(scores):
            if group_gap > slack:
                continue
            values, ranked = (x.tolist() for x in field.sort(descending=True))
            score, k, taken = dict(zip(ranked, values, strict=True)), len(used), set(used)
            found[tuple(sorted(ranked[:k]))] = float(group_gap)
            inside = sorted(used, key=score.__getitem__)
            outside = [n for n in ranked if n not in taken]
            cut = values[k - 1]
            for leaves in (n for n in inside[:8] if score[n] <= cut + slack):
                for enters in (n for n in outside[:8] if score[n] >= cut - slack):
                    worst = min(score[n] for n in (enters, *inside[:2]) if n != leaves)
                    best = max(score[n] for n in (leaves, *outside[:2]) if n != enters)
                    if best - worst <= slack:
                        choice = tuple(sorted(taken - {leaves} | {enters}))
                        found.setdefault(choice, max(float(group_gap), best - worst))
        found.pop(tuple(sorted(used)), None)
        return sorted(found, key=found.__getitem__)
