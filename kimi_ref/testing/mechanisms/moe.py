"""Inputs for the router and the routed experts."""

from typing import Any

import torch
from torch import Tensor

from kimi_ref.config import GatingConfig, MoEConfig
from kimi_ref.parity.judge.choices import Choice
from kimi_ref.testing.mechanisms.base import (
    AMPLITUDES,
    FEW_TOKENS,
    FLAG,
    LONG,
    WIDTHS,
    Draw,
    Mechanism,
    released,
)
from kimi_ref.text import mlp
from kimi_ref.text.moe import Router, route, routed_experts

_GATINGS = {"silu": GatingConfig(), "situ": GatingConfig(kind="situ", gate_cap=4.0, up_cap=25.0)}


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    gating: GatingConfig,
) -> Tensor:
    """`routed_experts` with its activation as a config."""
    return routed_experts(x, chosen, weights, gate, up, down, mlp.gating(gating))


def _choice(own: Tensor, x: Tensor, weight: Tensor, bias: Tensor, config: MoEConfig) -> Choice:
    """A kernel may leave the logits in the precision of `x`, as a plain matrix product does."""
    router = Router(0, config)
    scores = router.score(x @ weight.T, torch.eye(len(weight), dtype=x.dtype))
    return Choice(router.choose, {"biased": scores + bias}, own, 1, bias)


def _weigh(chosen: Tensor, x: Tensor, weight: Tensor, bias: Tensor, config: MoEConfig) -> Any:
    router = Router(0, config)
    scores = router.score(x, weight)
    return chosen, router.weigh(scores + bias if config.bias_in_weights else scores, chosen)


def _router(d: Draw) -> tuple[Any, ...]:
    # A group is ranked by its two best experts, so it needs two.
    groups = max(
        n for n in range(1, d.groups + 1) if d.experts % n == 0 and 2 * n <= max(d.experts, 2)
    )
    top_groups = min(d.top_groups, groups)
    config = MoEConfig(
        experts=d.experts,
        top_k=min(d.top_k, d.experts // groups * top_groups),
        expert_width=0,
        shared_experts=0,
        scoring=d.scoring,
        renormalize=d.renormalize,
        routed_scale=d.routed_scale,
        groups=groups,
        top_groups=top_groups,
    )
    weight, bias = d.matrix(d.experts, d.width), d.uniform(d.experts, low=-0.15, high=0.15)
    if d.tie_gap is not None:  # experts come in pairs that only this much bias tells apart
        twin = d.uniform(d.experts).argsort() // 2
        weight, bias = weight[twin], bias[twin] + d.tie_gap * d.uniform(d.experts)
    x = d.normal(d.tokens, d.width, times=d.amplitude)
    return x, weight, (bias + d.bias_offset).to(d.wide), config


def _experts(d: Draw) -> tuple[Any, ...]:
    top_k = min(d.top_k, d.experts)
    chosen = d.uniform(1 if d.same_experts else d.tokens, d.experts).argsort()[:, :top_k]
    gate_gain, up_gain = (3.0, 12.0) if d.gating == "situ" else (1.0, 1.0)  # to reach the caps
    return (
        d.normal(d.tokens, d.width, times=d.amplitude),
        chosen.expand(d.tokens, -1),
        d.uniform(d.tokens, top_k, low=0.1).to(d.wide),
        d.matrix(d.experts, d.expert_width, d.width, gain=gate_gain),
        d.matrix(d.experts, d.expert_width, d.width, gain=up_gain),
        d.matrix(d.experts, d.width, d.expert_width, gain=1 / (gate_gain * up_gain)),
        _GATINGS[d.gating],
    )


def _counts(text: Any) -> dict[str, Any]:
    return {"experts": text.moe.experts, "top_k": text.moe.top_k}


MECHANISMS = {
    "router": Mechanism(
        golden=route,
        outputs=("chosen", "weights"),
        choice=_choice,
        given_choice=_weigh,
        build=_router,
        # So many experts lie so close together that only a float32 bias tells them apart.
        large=(
            LONG,
            {"tokens": (33,), "experts": (384,), "amplitude": (1e-3,), "bias_offset": (1.0,)},
        ),
        real=released(
            lambda c: _counts(c) | {"width": c.width, "groups": c.moe.groups, "tokens": 17}
        ),
        choices={
            "tokens": FEW_TOKENS,
            "width": WIDTHS,
            "experts": (2, 3, 4, 6, 8, 12, 16, 24, 56),
            "top_k": (1, 2, 3, 6, 8),
            "groups": (1, 1, 2, 3, 4),
            "top_groups": (1, 2),
            "scoring": ("sigmoid", "sigmoid", "softmax"),
            "renormalize": (True, True, False),
            "routed_scale": (1.0, 2.827),
            "bias_offset": (0.0, 1.0, -2.0),
            "tie_gap": (None, None, 0.0, 1e-7, 3e-3),
            "amplitude": AMPLITUDES,
        },
    ),
    "experts": Mechanism(
        golden=experts,
        build=_experts,
        real=released(
            lambda c: _counts(c) | {"width": 16, "expert_width": 8, "same_experts": False},
            lambda c: {"width": c.moe.latent_width or c.width, "expert_width": 8},
            lambda c: {"width": 16, "expert_width": c.moe.expert_width},
        ),
        choices={
            "tokens": FEW_TOKENS,
            "width": WIDTHS,
            "expert_width": WIDTHS,
            "experts": (1, 2, 3, 5, 8),
            "top_k": (1, 2, 3),
            "gating": tuple(_GATINGS),
            "same_experts": FLAG,
            "amplitude": AMPLITUDES,
        },
    ),
}
