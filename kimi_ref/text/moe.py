"""Mixture of experts: biased scores choose the experts, unbiased scores weigh them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.norm import RMSNorm
from kimi_ref.common.op import Op
from kimi_ref.common.precision import KeepsFloat32, upcast
from kimi_ref.common.shapes import check_shapes
from kimi_ref.config import GatingConfig, InputError, MoEConfig
from kimi_ref.text.mlp import GatedMLP, gating, swiglu


def router_scores(x: Tensor, weight: Tensor, scoring: str = "sigmoid") -> Tensor:
    """x [N, D]; weight [E, D] -> [N, E], at least float32"""
    check_shapes("*D ED", x=x, weight=weight)
    if scoring not in ("sigmoid", "softmax"):
        raise InputError(f"scoring: expected 'sigmoid' or 'softmax', got {scoring!r}")
    logits = F.linear(upcast(x), upcast(weight))
    return logits.sigmoid() if scoring == "sigmoid" else logits.softmax(-1)


def group_scores(biased: Tensor, groups: int) -> Tensor:
    """The sum of each group's two best: biased [N, E] -> [N, groups]"""
    grouped = biased.unflatten(-1, (groups, -1))
    return grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)


def choose_experts(
    biased: Tensor, top_k: int, groups: int = 1, top_groups: int = 1, excluded: float = -torch.inf
) -> Tensor:
    """The best experts within the best groups: biased [N, E] -> [N, k]"""
    experts = biased.shape[-1]
    if experts % groups or not 0 < top_k <= experts // groups * min(top_groups, groups):
        raise InputError(
            f"top_k: cannot take {top_k} of {experts} experts from {top_groups} of {groups} groups"
        )
    if top_groups < groups:
        ranking = group_scores(biased, groups)
        kept = torch.zeros_like(ranking).scatter(-1, ranking.topk(top_groups).indices, 1.0)
        grouped = biased.unflatten(-1, (groups, -1))
        biased = grouped.masked_fill(kept[..., None] == 0, excluded).flatten(-2)
    return biased.topk(top_k).indices


def expert_weights(
    scores: Tensor, chosen: Tensor, renormalize: bool = True, scale: float = 1.0
) -> Tensor:
    """scores [N, E], unbiased; chosen [N, k] -> [N, k]"""
    weights = scores.gather(-1, chosen)
    if renormalize and chosen.shape[-1] > 1:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scale


def route(x: Tensor, weight: Tensor, bias: Tensor, config: MoEConfig) -> tuple[Tensor, Tensor]:
    """The whole router: x [N, D]; weight [E, D]; bias [E] -> experts and weights [N, k]"""
    check_shapes("ED E", weight=weight, bias=bias)
    c, scores = config, router_scores(x, weight, config.scoring)
    chosen = choose_experts(scores + bias, c.top_k, c.groups, c.top_groups, c.excluded_score)
    return chosen, expert_weights(scores, chosen, c.renormalize, c.routed_scale)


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
    """The weighted sum of each token's experts. Those that no token chose are never touched.

    x [N, D]; chosen, weights [N, k]; gate, up [E, inner, D]; down [E, D, inner] -> [N, D]
    """
    check_shapes("ND Nk Nk", x=x, chosen=chosen, weights=weights)
    check_shapes("ND EID EID EDI", x=x, gate=gate, up=up, down=down)
    out = upcast(torch.zeros_like(x))
    for e in chosen.unique().tolist():
        if e < 0 or (isinstance(gate, Tensor) and e >= len(gate)):
            raise InputError(f"chosen: there is no expert {e}")
        token, slot = (chosen == e).nonzero(as_tuple=True)
        y = linear(activation(linear(x[token], gate[e]), linear(x[token], up[e])), down[e])
        out.index_add_(0, token, weights[token, slot, None].to(out.dtype) * y)
    return out.to(x.dtype)


class Router(KeepsFloat32):
    float32 = ("e_score_correction_bias",)

    def __init__(self, width: int, config: MoEConfig) -> None:
        super().__init__()
        c = config
        self.weight = nn.Parameter(torch.zeros(c.experts, width))
        self.e_score_correction_bias = nn.Parameter(torch.zeros(c.experts))
        self.score = Op(router_scores, scoring=c.scoring)
        grouping = {"groups": c.groups, "top_groups": c.top_groups, "excluded": c.excluded_score}
        self.choose = Op(choose_experts, top_k=c.top_k, **grouping)
        self.weigh = Op(expert_weights, renormalize=c.renormalize, scale=c.routed_scale)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.score(x, self.weight)
        chosen = self.choose(scores + self.e_score_correction_bias)
        return chosen, self.weigh(scores, chosen)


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
    """With a latent width, the routed experts work in a narrower space than the residual."""

    def __init__(self, width: int, config: MoEConfig, activation: GatingConfig) -> None:
        super().__init__()
        latent, shared = config.latent_width, config.shared_experts * config.expert_width
        self.gate = Router(width, config)
        self.routed_expert_down_proj = nn.Linear(width, latent, False) if latent else nn.Identity()
        self.experts = Experts(latent or width, config, activation)
        self.routed_expert_norm = (
            RMSNorm(latent, config.norm_eps) if latent and config.latent_norm else nn.Identity()
        )
        self.routed_expert_up_proj = nn.Linear(latent, width, False) if latent else nn.Identity()
        self.shared_experts = GatedMLP(width, shared, activation) if shared else None

    def forward(self, x: Tensor) -> Tensor:
        """x [..., D] -> [..., D]"""
        tokens = x.flatten(0, -2)
        chosen, weights = self.gate(tokens)
        out = self.experts(self.routed_expert_down_proj(tokens), chosen, weights)
        out = self.routed_expert_up_proj(self.routed_expert_norm(out)).view_as(x)
        return out + self.shared_experts(x) if self.shared_experts else out
