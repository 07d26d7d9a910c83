"""A router's choice is judged by margin, and its weights given that choice."""

from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor

from kimi_ref.config import MoEConfig
from kimi_ref.testing.budget import Budget
from kimi_ref.testing.calls import Call, KernelMismatch
from kimi_ref.testing.mechanisms.base import Mechanism
from kimi_ref.text.moe import expert_weights, group_scores, router_scores


def _biased(x: Tensor, weight: Tensor, bias: Tensor, config: MoEConfig) -> Tensor:
    return router_scores(x, weight, config.scoring) + bias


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


def given_choice(router: Mechanism, call: Call, chosen: Tensor, tf32: bool) -> Mechanism:
    """The router that makes this choice, if round-off could have led the golden one to it."""
    c: MoEConfig = (*call.args, call.kwargs.get("config"))[3]
    ordered = chosen.sort().values
    invalid = (ordered[:, 0] < 0) | (ordered[:, -1] >= c.experts) | (ordered.diff() == 0).any(1)
    if invalid.any():
        token = int(invalid.nonzero()[0])
        message = f"is {chosen[token].tolist()}, not {c.top_k} different experts of {c.experts}"
        raise KernelMismatch(f"chosen[{token}] {message}", "chosen", (token,))

    budget = Budget(Mechanism(golden=_biased, each_element=True), call, tf32=tf32)
    scores = budget.expected["out"]
    for margins in budget.growing():
        legitimate = _could_choose(scores - margins["out"], scores + margins["out"], chosen, c)
        if legitimate.all():
            break
    else:
        token = int((~legitimate).nonzero()[0])
        right = router.golden(*call.args, **call.kwargs)[0][token].tolist()
        shown = [
            ", ".join(f"{expert} ({scores[token, expert]:.7g})" for expert in experts)
            for experts in (chosen[token].tolist(), right)
        ]
        raise KernelMismatch(
            f"chosen[{token}] is no near-tie: round-off moves its biased scores by at most "
            f"{margins['out'][token].max():.2g}.\n  got      {shown[0]}\n  expected {shown[1]}",
            "chosen",
            (token,),
        )

    def route(x: Tensor, weight: Tensor, bias: Tensor, config: MoEConfig) -> tuple[Tensor, Tensor]:
        unbiased = router_scores(x, weight, c.scoring)
        return chosen, expert_weights(unbiased, chosen, c.renormalize, c.routed_scale)

    return replace(router, golden=route)
