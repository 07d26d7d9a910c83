"""Mixture of experts (MoE): each token goes through k of E gated MLPs, and through a shared one.

    s      = sigmoid(W_router x)                            a score for each expert
    chosen = the k experts with the largest s + bias
    w_e    = scale * s_e / (sum of the chosen s)            for each chosen expert e
    y      = sum of w_e Expert_e(x) + Shared(x)

The bias balances the load between experts. It affects which are chosen, not their weights.

In K3 the routed experts work in a narrower, latent space. The router and Shared still read x:

    y = W_up RMSNorm(sum of w_e Expert_e(W_down x)) + Shared(x)
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common import checks
from kimi_ref.common.norm import RMSNorm
from kimi_ref.common.op import Op
from kimi_ref.common.precision import KeepsFloat32, upcast
from kimi_ref.config import GatingConfig, MoEConfig
from kimi_ref.text.mlp import GatedMLP, gating, swiglu


@checks.router_scores
def router_scores(x: Tensor, weight: Tensor, scoring: str = "sigmoid") -> Tensor:
    """x [N, D]; weight [E, D] -> s [N, E], in at least float32. `scoring` may be "softmax"."""
    logits = F.linear(upcast(x), upcast(weight))
    return logits.sigmoid() if scoring == "sigmoid" else logits.softmax(-1)


def group_scores(biased: Tensor, groups: int) -> Tensor:
    """A group of neighbouring experts scores the sum of its two best: [N, E] -> [N, groups]"""
    grouped = biased.unflatten(-1, (groups, -1))
    return grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)


@checks.choose_experts
def choose_experts(
    biased: Tensor, top_k: int, groups: int = 1, top_groups: int = 1, excluded: float = -torch.inf
) -> Tensor:
    """The indices of the best experts: s + bias [N, E] -> chosen [N, k]

    If the experts are in `groups`, those outside the best `top_groups` score `excluded`.
    """
    if top_groups < groups:
        scores = group_scores(biased, groups)
        kept = torch.zeros_like(scores).scatter(-1, scores.topk(top_groups).indices, 1.0)
        grouped = biased.unflatten(-1, (groups, -1))
        biased = grouped.masked_fill(kept[..., None] == 0, excluded).flatten(-2)
    return biased.topk(top_k).indices


def expert_weights(
    scores: Tensor, chosen: Tensor, renormalize: bool = True, scale: float = 1.0
) -> Tensor:
    """s [N, E]; chosen [N, k] -> w [N, k]. A lone expert is not renormalised."""
    weights = scores.gather(-1, chosen)
    if renormalize and chosen.shape[-1] > 1:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scale


@checks.route
def route(x: Tensor, weight: Tensor, bias: Tensor, config: MoEConfig) -> tuple[Tensor, Tensor]:
    """The whole router: x [N, D]; weight [E, D]; bias [E] -> chosen [N, k] and w [N, k]"""
    c = config
    s = router_scores(x, weight, c.scoring)
    chosen = choose_experts(s + bias, c.top_k, c.groups, c.top_groups, c.excluded_score)
    s = s + bias if c.bias_in_weights else s
    return chosen, expert_weights(s, chosen, c.renormalize, c.routed_scale)


@checks.routed_experts
def routed_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Callable[[Tensor, Tensor], Tensor] = swiglu,
    linear: Callable[[Tensor, Tensor], Tensor] = F.linear,
) -> Tensor:
    """The sum of w_e Expert_e(x) over each token's experts, added up in at least float32.

    x [N, D]; chosen, weights [N, k]; gate, up [E, inner, D]; down [E, D, inner] -> [N, D]
    An expert that no token chose is never read.
    """
    total = upcast(torch.zeros_like(x))
    for e in chosen.unique().tolist():
        tokens, rank = (chosen == e).nonzero(as_tuple=True)  # chosen[tokens, rank] is e
        hidden = activation(linear(x[tokens], gate[e]), linear(x[tokens], up[e]))
        w = weights[tokens, rank, None].to(total.dtype)
        total.index_add_(0, tokens, w * linear(hidden, down[e]))
    return total.to(x.dtype)


class Router(KeepsFloat32):
    """`route`, with each of its three steps as a seam."""

    float32 = ("e_score_correction_bias",)

    def __init__(self, width: int, config: MoEConfig) -> None:
        super().__init__()
        self.config = c = config
        self.weight = nn.Parameter(torch.zeros(c.experts, width))
        self.e_score_correction_bias = nn.Parameter(torch.zeros(c.experts))
        self.score = Op(router_scores, scoring=c.scoring)
        self.choose = Op(
            choose_experts,
            top_k=c.top_k,
            groups=c.groups,
            top_groups=c.top_groups,
            excluded=c.excluded_score,
        )
        self.weigh = Op(expert_weights, renormalize=c.renormalize, scale=c.routed_scale)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        s, bias = self.score(x, self.weight), self.e_score_correction_bias
        chosen = self.choose(s + bias)
        return chosen, self.weigh(s + bias if self.config.bias_in_weights else s, chosen)


class Experts(nn.Module):
    def __init__(self, width: int, config: MoEConfig, activation: GatingConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Parameter(torch.zeros(config.experts, config.expert_width, width))
        self.up_proj = nn.Parameter(torch.zeros(config.experts, config.expert_width, width))
        self.down_proj = nn.Parameter(torch.zeros(config.experts, width, config.expert_width))
        self.activation, self.linear = gating(activation), Op(F.linear)
        self.dispatch = Op(routed_experts)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        matrices = self.gate_proj, self.up_proj, self.down_proj
        return self.dispatch(x, chosen, weights, *matrices, self.activation, self.linear)


class MoE(nn.Module):
    """Without a latent width, W_down, W_up and the norm between them are identities."""

    def __init__(self, width: int, config: MoEConfig, activation: GatingConfig) -> None:
        super().__init__()
        latent, shared = config.latent_width, config.shared_experts * config.expert_width
        self.gate = Router(width, config)
        self.routed_expert_down_proj = (
            nn.Linear(width, latent, bias=False) if latent else nn.Identity()
        )
        self.experts = Experts(latent or width, config, activation)
        self.routed_expert_norm = (
            RMSNorm(latent, config.norm_eps) if latent and config.latent_norm else nn.Identity()
        )
        self.routed_expert_up_proj = (
            nn.Linear(latent, width, bias=False) if latent else nn.Identity()
        )
        self.shared_experts = GatedMLP(width, shared, activation) if shared else None

    def forward(self, x: Tensor) -> Tensor:
        """x [..., D] -> y [..., D]"""
        tokens = x.flatten(0, -2)
        chosen, weights = self.gate(tokens)
        y = self.experts(self.routed_expert_down_proj(tokens), chosen, weights)
        y = self.routed_expert_up_proj(self.routed_expert_norm(y)).view_as(x)
        return y + self.shared_experts(x) if self.shared_experts else y
