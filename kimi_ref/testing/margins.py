"""Checking a kernel that chooses experts or keys.

Its choice may differ from the golden one where the scores are within round-off of a tie. Its other
results, such as the experts' weights, are then checked for the choice that it made.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor

from kimi_ref.config import MoEConfig
from kimi_ref.testing.calls import Call, KernelMismatch
from kimi_ref.testing.mechanisms.base import Mechanism
from kimi_ref.testing.tolerance import HOPELESS, Tolerance
from kimi_ref.text.indexer import index_scores, selection_mask
from kimi_ref.text.moe import expert_weights, group_scores, route, router_scores


def with_kernels_choice(mechanism: Mechanism, call: Call, chosen: Tensor, tf32: bool) -> Mechanism:
    """The mechanism that makes this choice, if round-off could have led the golden one to it."""
    given = _with_chosen_experts if mechanism.golden is route else _with_chosen_keys
    return replace(mechanism, golden=given(mechanism, call, chosen, tf32))


def _refuse(wrong: Tensor, chosen: Tensor, reason: str) -> None:
    if wrong.any():
        row = tuple(wrong.nonzero()[0].tolist())
        raise KernelMismatch(
            f"chosen{list(row)} is {chosen[row].tolist()}, {reason}", "chosen", row
        )


def _check_margins(
    tolerance: Tolerance,
    could_choose: Callable[[Tensor, Tensor], Tensor],
    chosen: Tensor,
    right: Tensor,
) -> None:
    """`tolerance` is that of the scores, and `could_choose` takes their lower and upper bounds."""
    scores = tolerance.expected["out"]
    for runs, margins in enumerate(tolerance.budgets({})):
        if (legitimate := could_choose(scores - margins["out"], scores + margins["out"])).all():
            return
        far = HOPELESS * margins["out"]
        if runs == HOPELESS and not (possible := could_choose(scores - far, scores + far)).all():
            legitimate = possible
            break
    row = tuple((~legitimate).nonzero()[0].tolist())
    got, expected = set(chosen[row].tolist()), set(right[row].tolist())
    taken, missed = (
        ", ".join(f"{n} ({scores[row][n]:.7g})" for n in sorted(ids)[:8])
        for ids in (got - expected, expected - got)
    )
    raise KernelMismatch(
        f"chosen{list(row)} is no near-tie: round-off moves these scores by at most "
        f"{margins['out'][row][list(got ^ expected)].max():.2g}."
        f"\n  got      {taken}\n  expected {missed}",
        "chosen",
        row,
    )


def _could_choose(low: Tensor, high: Tensor, chosen: Tensor, c: MoEConfig) -> Tensor:
    """Whether some scores between low and high [N, E] lead to chosen [N, k] -> [N]"""
    possible = torch.zeros(len(chosen), dtype=torch.bool)
    group_low, group_high = group_scores(low, c.groups), group_scores(high, c.groups)
    for groups in combinations(range(c.groups), c.top_groups):
        kept = torch.isin(torch.arange(c.groups), torch.tensor(groups))
        groups_fit = group_high[:, kept].amin(1) >= group_low.masked_fill(kept, -torch.inf).amax(1)
        excluded = ~kept.repeat_interleave(c.experts // c.groups)
        least = high.masked_fill(excluded, c.excluded_score).gather(1, chosen).amin(1)
        rival = low.masked_fill(excluded, c.excluded_score).scatter(1, chosen, -torch.inf).amax(1)
        possible |= groups_fit & (least >= rival) & least.isfinite()
    return possible


def _with_chosen_experts(router: Mechanism, call: Call, chosen: Tensor, tf32: bool) -> Callable:
    c: MoEConfig = call.arguments()["config"]
    ordered = chosen.sort().values
    invalid = (ordered[:, 0] < 0) | (ordered[:, -1] >= c.experts) | (ordered.diff() == 0).any(1)
    _refuse(invalid, chosen, f"not {c.top_k} different experts of {c.experts}")

    def biased(x: Tensor, weight: Tensor, bias: Tensor, config: MoEConfig) -> Tensor:
        return router_scores(x, weight, c.scoring) + bias

    def weigh(x: Tensor, weight: Tensor, bias: Tensor, config: MoEConfig) -> tuple[Tensor, Tensor]:
        unbiased = router_scores(x, weight, c.scoring)
        return chosen, expert_weights(unbiased, chosen, c.renormalize, c.routed_scale)

    _check_margins(
        Tolerance(Mechanism(golden=biased, each_element=True), call, tf32=tf32),
        lambda low, high: _could_choose(low, high, chosen, c),
        chosen,
        call.run_in_float64(router.golden, router)["chosen"],
    )
    return weigh


def _with_chosen_keys(indexer: Mechanism, call: Call, chosen: Tensor, tf32: bool) -> Callable:
    mask: Tensor = call.arguments()["mask"]
    keys, right = mask.shape[-1], call.run_in_float64(indexer.golden, indexer)["chosen"]
    _refuse(((chosen < -1) | (chosen >= keys)).any(-1), chosen, f"but there are {keys} keys")
    kept, count = selection_mask(chosen, keys), (right >= 0).sum(-1)
    _refuse((kept & ~mask).any(-1), chosen, "which holds a key that this query cannot see")
    miscounted = (kept.sum(-1) != count) | ((chosen >= 0).sum(-1) != count)
    _refuse(miscounted, chosen, "not top_k different keys, or all the visible ones if fewer")

    def scores(q: Tensor, keys: Tensor, head_weights: Tensor, mask: Tensor, top_k: int) -> Tensor:
        return index_scores(q, keys, head_weights).masked_fill(~mask, 0)

    def could_choose(low: Tensor, high: Tensor) -> Tensor:
        rival = low.masked_fill(kept | ~mask, -torch.inf).amax(-1)
        return high.masked_fill(~kept, torch.inf).amin(-1) >= rival

    tolerance = Tolerance(Mechanism(golden=scores, each_element=True), call, tf32=tf32)
    _check_margins(tolerance, could_choose, chosen, right)
    return lambda *args, **kwargs: chosen
