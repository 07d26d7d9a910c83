"""Mistakes in routing and in the experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.precision import upcast
from kimi_ref.parity.mistakes.catalogue import GAIN_BOUNDS, Constant, Site, mistake
from kimi_ref.parity.run.edits import (
    Call,
    change_arguments,
    change_output,
    intercept,
    replace_forward,
    replace_weight,
    watch_arguments,
    watch_output,
)
from kimi_ref.text.indexer import selection_mask
from kimi_ref.text.moe import Experts, MoE, Router


def _moe(site: Site) -> Any:
    return site.config.text.moe


def _is_scaled(site: Site) -> bool:
    return bool(_moe(site).routed_scale != 1)


def _is_grouped(site: Site) -> bool:
    return bool(_moe(site).top_groups < _moe(site).groups)


def _bias(site: Site) -> Tensor:
    return site.module.e_score_correction_bias


def _set_bias(site: Site, bias: Tensor) -> None:
    replace_weight(site.module, "e_score_correction_bias", bias)


@mistake(
    Router,
    "Weigh the experts by their unbiased scores; the bias only chooses them.",
    when=lambda site: not _moe(site).bias_in_weights,
)
def router_bias_in_weights(site: Site) -> None:
    change_arguments(site.module.weigh, scores=lambda scores: scores + _bias(site))


@mistake(Router, "Add e_score_correction_bias to the scores when choosing experts.")
def router_bias_dropped(site: Site) -> None:
    _set_bias(site, torch.zeros_like(_bias(site)))


@mistake(Router, "Keep e_score_correction_bias in float32 from the checkpoint on.")
def router_bias_rounded_to_bfloat16(site: Site) -> None:
    _set_bias(site, _bias(site).bfloat16().to(_bias(site).dtype))


@mistake(Router, "Add the bias to the scores, not to the logits before the activation.")
def router_bias_on_logits(site: Site) -> None:
    arguments = watch_arguments(site.module.score)

    def biased_logits(_: Tensor) -> Tensor:
        return F.linear(upcast(arguments.x), upcast(arguments.weight), _bias(site))

    change_arguments(site.module.choose, biased=biased_logits)


@mistake(Router, "Score the experts as the config says: sigmoid and softmax are mixed up.")
def router_other_scoring(site: Site) -> None:
    other = "softmax" if _moe(site).scoring == "sigmoid" else "sigmoid"
    site.module.score.constants["scoring"] = other


@mistake(Router, "Divide the chosen weights by their sum if, and only if, the config says so.")
def router_renormalisation(site: Site) -> None:
    site.module.weigh.constants["renormalize"] = not _moe(site).renormalize


@mistake(Router, "Keep each weight beside its own expert when sorting them.")
def router_weights_misaligned(site: Site) -> None:
    change_arguments(site.module.weigh, chosen=lambda chosen: chosen.sort(-1).values)


@mistake(
    Router,
    "Multiply the weights by routed_scaling_factor (in a dump too, if it is applied later).",
    when=_is_scaled,
)
def routed_scale_dropped(site: Site) -> None:
    routed_scale(site, 1.0)


@mistake(
    Router,
    "Multiply the weights by a routed scale of {right}; the backend's is {value}.",
    constant=Constant(lambda site: _moe(site).routed_scale, (2.5, 2.0), bounds=(0.1, 32)),
)
def routed_scale(site: Site, value: float) -> None:
    site.module.weigh.constants["scale"] = value


@mistake(Experts, "Apply routed_scaling_factor once; the weights already hold it.", when=_is_scaled)
def routed_scale_twice(site: Site) -> None:
    routed_sum_scale(site, _moe(site).routed_scale)


@mistake(
    Experts,
    "Add the routed experts' weighted sum as it is; the backend's is {value} times it.",
    constant=Constant(lambda site: 1.0, (0.5,), bounds=GAIN_BOUNDS),
)
def routed_sum_scale(site: Site, value: float) -> None:
    change_output(site.module, lambda out: out * value)


@mistake(Router, "Rank groups by the sum of their two best scores, not the best.", when=_is_grouped)
def router_groups_ranked_by_best(site: Site) -> None:
    op, c = site.module.choose, _moe(site)

    def best(biased: Tensor, groups: int) -> Tensor:
        return biased.unflatten(-1, (groups, -1)).amax(-1)

    def choose(biased: Tensor) -> Tensor:
        kept = selection_mask(best(biased, c.groups).topk(c.top_groups).indices, c.groups)
        kept = kept.repeat_interleave(c.experts // c.groups, -1)
        return biased.masked_fill(~kept, c.excluded_score).topk(c.top_k).indices

    op.score = best  # the judge measures margins with it
    replace_forward(op, choose)


@mistake(
    Router,
    "Give experts outside the chosen groups -inf, not 0 (--set excluded_score=0 matches it).",
    when=lambda site: _is_grouped(site) and _moe(site).excluded_score != 0,
)
def router_excluded_score_zero(site: Site) -> None:
    site.module.choose.constants["excluded"] = 0.0


@mistake(Router, "Choose experts only within the best topk_group groups.", when=_is_grouped)
def router_groups_ignored(site: Site) -> None:
    site.module.choose.constants["top_groups"] = _moe(site).groups


@mistake(Experts, "Weigh each expert's output, not its input.")
def experts_weighed_at_input(site: Site) -> None:
    def dispatch(call: Call) -> Tensor:
        x, chosen, weights = call.x, call.chosen, call.weights
        copies = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1)
        ones = torch.ones_like(weights).reshape(-1, 1)
        out = call(x=copies, chosen=chosen.reshape(-1, 1), weights=ones)
        return out.view(*chosen.shape, -1).sum(1)

    intercept(site.module.dispatch, dispatch)


@mistake(Experts, "Sum all the chosen experts; the one with the least weight is missing.")
def experts_weakest_dropped(site: Site) -> None:
    change_arguments(site.module, weights=lambda w: w.scatter(1, w.argmin(1, keepdim=True), 0))


def _columns(site: Site, order: Callable[[Tensor], Tensor]) -> None:
    change_arguments(site.module.linear, weight=order)


@mistake(Experts, "The low nibble of a packed byte is the even column.")
def experts_nibbles_swapped(site: Site) -> None:
    _columns(site, lambda w: w.unflatten(1, (-1, 2)).flip(2).flatten(1))


@mistake(
    Experts,
    "Repack 4-bit blocks: the release holds columns 2j and 2j+1 in a byte, GGUF j and j+16.",
    when=lambda site: all(n % 32 == 0 for n in (_moe(site).expert_width, _expert_input(site))),
)
def experts_nibbles_in_gguf_order(site: Site) -> None:
    _columns(site, lambda w: w.unflatten(1, (-1, 16, 2)).mT.flatten(1))


def _expert_input(site: Site) -> int:
    return int(_moe(site).latent_width or site.config.text.width)


def _has_shared(site: Site) -> bool:
    return site.module.shared_experts is not None


@mistake(MoE, "Add the shared experts' output.", when=_has_shared)
def shared_experts_dropped(site: Site) -> None:
    shared_experts_scale(site, 0.0)


@mistake(
    MoE,
    "Add the shared experts once and unweighted; the backend adds {value} times their output.",
    when=_has_shared,
    constant=Constant(lambda site: 1.0, (2.0,), bounds=GAIN_BOUNDS),
)
def shared_experts_scale(site: Site, value: float) -> None:
    # At the sum, and not in the module, whose own tap may well be right.
    shared = watch_output(site.module.shared_experts)
    change_output(site.module, lambda out: out + (value - 1) * shared.output)
