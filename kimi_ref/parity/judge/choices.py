"""Top-k choices, of experts or of keys, judged by how close they come to the cut-off.

Distances between scores are in units of the largest score in their row.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import combinations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.op import Op
from kimi_ref.fast.attention import query_blocks
from kimi_ref.text.indexer import index_scores, selection_mask
from kimi_ref.text.moe import group_scores


def _unit(scores: Tensor) -> Tensor:
    return scores.abs().nan_to_num(posinf=0).amax(-1, keepdim=True).clamp(min=1e-30)


def _shortfall(scores: Tensor, chosen: Tensor) -> Tensor:
    """By how much the best one left out beats the worst one chosen; chosen is a mask."""
    left_out = scores.masked_fill(chosen, -torch.inf).amax(-1)
    worst = scores.masked_fill(~chosen, torch.inf).amin(-1)
    return (left_out - worst).clamp(min=0)


def same_sets(a: Tensor, b: Tensor) -> Tensor:
    return (a.sort(-1).values == b.sort(-1).values).all(-1)


class Contest:
    """One call of a `choose` seam, over R = B * T rows."""

    def __init__(self, op: Op, args: tuple[Any, ...], own: Tensor, batch: int) -> None:
        self.op, self.args, self.batch = op, args, batch
        self.own = own.reshape(-1, own.shape[-1])  # [R, k] what this run would choose
        self.used = self.own  # what it carried on with
        self.tokens = len(self.own) // batch
        self.of_keys = len(args) > 1

    def _scores(self, rows: slice) -> Tensor:
        """[B, t, candidates], with -inf for those that cannot be chosen."""
        if not self.of_keys:
            return self.args[0].view(self.batch, self.tokens, -1)[:, rows].double()
        q, keys, head_weights, visible = self.args
        score = getattr(self.op, "score", index_scores)  # a planted mistake may bring its own
        scores = score(q[:, rows], keys, head_weights[:, rows]).double()
        return scores.masked_fill(~visible(rows), -torch.inf)

    @cached_property
    def _blocks(self) -> list[slice]:
        q = self.args[0]
        per_query = self.batch * self.tokens * q.shape[2] if self.of_keys else 1
        return query_blocks(self.tokens, per_query)

    def _each_row(self, measure: Any) -> Tensor:
        return torch.cat([measure(rows) for rows in self._blocks], dim=1).flatten(0, 1)

    def _fields(self, scores: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For the best groups, then for each near runner-up: its shortfall, and the scores."""
        groups, kept = (self.op.constants.get(name, 1) for name in ("groups", "top_groups"))
        if kept >= groups:
            yield torch.zeros_like(scores[..., 0]), scores
            return
        ranking = getattr(self.op, "score", group_scores)(scores, groups)
        order = ranking.argsort(-1, descending=True)
        for ranks in combinations(range(max(0, kept - 2), min(groups, kept + 2)), min(kept, 2)):
            eligible = selection_mask(order[..., [*range(kept - len(ranks)), *ranks]], groups)
            spread = eligible.repeat_interleave(scores.shape[-1] // groups, -1)
            # A group's score is the sum of two, and so is its round-off.
            masked = scores.masked_fill(~spread, self.op.constants["excluded"])
            yield _shortfall(ranking, eligible) / 2, masked

    def tidy(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """A dump's choices in this run's form, and which rows are valid sets of the right size."""
        candidates = self.tokens if self.of_keys else self.args[0].shape[-1]
        inside = (chosen >= 0) & (chosen < candidates)
        valid = (inside | ((chosen == -1) & self.of_keys)).all(-1)
        if self.of_keys:  # with few keys to see, engines fill up with hidden ones and mask later
            places = chosen.clamp(0, candidates - 1).view(self.batch, self.tokens, -1)
            inside &= self._each_row(lambda rows: self.args[3](rows).gather(-1, places[:, rows]))
        ranked = chosen.masked_fill(~inside, -1).sort(-1, descending=True).values
        valid &= ((ranked[:, 1:] != ranked[:, :-1]) | (ranked[:, 1:] < 0)).all(-1)
        valid &= inside.sum(-1) == (self.own >= 0).sum(-1)
        if self.of_keys:
            chosen = F.pad(ranked, (0, self.own.shape[1] - ranked.shape[1]), value=-1)
        return torch.where(valid[:, None], chosen, self.own), valid

    def shortfall(self) -> Tensor:
        """[R] how far the choices that were used lie outside the top k."""
        used = self.used.view(self.batch, self.tokens, -1)

        def measure(rows: slice) -> Tensor:
            scores = self._scores(rows)
            chosen = selection_mask(used[:, rows], scores.shape[-1])
            gaps = [gap.maximum(_shortfall(field, chosen)) for gap, field in self._fields(scores)]
            return torch.stack(gaps).amin(0) / _unit(scores)[..., 0]

        same = same_sets(self.used, self.own)
        return (
            same.logical_not().double()
            if same.all()
            else self._each_row(measure).masked_fill(same, 0)
        )

    @cached_property
    def lead(self) -> Tensor:
        """[R] by how much the best choice beats the next best; infinite if there is no other."""
        k = self.own.shape[1]

        def measure(rows: slice) -> Tensor:
            scores = self._scores(rows)
            (_, best), *others = self._fields(scores)
            top = F.pad(best, (0, 1), value=-torch.inf).topk(k + 1).values
            leads = [(top[..., -2] - top[..., -1]).nan_to_num(torch.inf, torch.inf)]
            return torch.stack(leads + [gap for gap, _ in others]).amin(0) / _unit(scores)[..., 0]

        return self._each_row(measure)

    def with_rows(self, rows: Mapping[int, tuple[int, ...]]) -> Tensor:
        """This run's own choices, with those of some rows replaced."""
        chosen = self.own.clone()
        chosen[list(rows)] = chosen.new_tensor(list(rows.values())).view(-1, chosen.shape[1])
        return chosen

    def with_ties_flipped(self, margin: float) -> Tensor:
        """This run's own choices, with the runner-up in place of the last at every near-tie."""
        k = self.own.shape[1]

        def runner_up(rows: slice) -> Tensor:
            _, best = next(self._fields(self._scores(rows)))
            top = F.pad(best, (0, 1), value=-torch.inf).topk(k + 1)
            last = torch.where(top.values[..., -1:].isfinite(), k, k - 1)
            return torch.cat([top.indices[..., : k - 1], top.indices.gather(-1, last)], dim=-1)

        return torch.where((self.lead <= margin)[:, None], self._each_row(runner_up), self.own)

    def noise(self, other: "Contest") -> Tensor:
        """[R] the largest error in another run's scores, where there is a choice to make."""

        def measure(rows: slice) -> Tensor:
            scores = self._scores(rows)
            errors = (other._scores(rows) - scores).abs().nan_to_num(posinf=0) / _unit(scores)
            return errors.amax(-1) * (scores.isfinite().sum(-1) > self.own.shape[1])

        return self._each_row(measure)

    def alternatives(self, row: int, margin: float) -> list[tuple[int, ...]]:
        """Legitimate choices that are one step from the one in use, the likeliest first."""
        batch, token = divmod(row, self.tokens)
        scores = self._scores(slice(token, token + 1))[batch, 0]
        used, slack = self.used[row].tolist(), margin * float(_unit(scores))
        found: dict[tuple[int, ...], float] = {}
        for group_gap, field in self._fields(scores):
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
