"""Rounding that a backend does on purpose. Once it is declared, the twins do it too."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.norm import RMSNorm, rms_norm
from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.errors import InputError
from kimi_ref.parity.run.edits import (
    change_arguments,
    change_input,
    change_output,
    find,
    intercept,
    replace_logits,
)
from kimi_ref.text.attn_res import Blocks, mix_residuals
from kimi_ref.text.decoder import Layer
from kimi_ref.text.indexer import Indexer
from kimi_ref.text.kda import KDA
from kimi_ref.text.mla import MLA
from kimi_ref.text.moe import Experts, MoE, Router
from kimi_ref.vision.encoder import Block
from kimi_ref.vision.patch_embed import PatchProjection
from kimi_ref.weights.formats import E2M1

Rounding = Callable[[Tensor], Tensor]

# Each format takes a `stretch` of 1 or a little more, by which its grid of values is widened.
# Backends choose their scales in different ways, and so must twins, or all would err alike.


def _in_groups(x: Tensor, size: int, quantise: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`quantise` takes the groups of `size` channels, and the largest magnitude in each."""
    groups = F.pad(upcast(x), (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20)
    return quantise(groups, largest).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def _through(dtype: torch.dtype, x: Tensor, stretch: float | Tensor = 1.0) -> Tensor:
    return ((upcast(x) / stretch).to(dtype).to(upcast(x).dtype) * stretch).to(x.dtype)


def to_fp8(x: Tensor, stretch: float = 1.0) -> Tensor:
    """E4M3, with a power-of-two scale for each 128 channels."""

    def quantise(groups: Tensor, largest: Tensor) -> Tensor:
        return _through(torch.float8_e4m3fn, groups, (largest / 448).log2().ceil().exp2() * stretch)

    return _in_groups(x, 128, quantise)


def to_fp4(x: Tensor, stretch: float = 1.0) -> Tensor:
    """E2M1, with a scale for each 32 channels: MXFP4's groups, which are coarser than NVFP4's."""

    def quantise(groups: Tensor, largest: Tensor) -> Tensor:
        levels, scale = groups.new_tensor(E2M1), largest / max(E2M1) * stretch
        nearest = torch.bucketize(
            (groups.abs() / scale).contiguous(), (levels[1:] + levels[:-1]) / 2
        )
        return groups.sign() * levels[nearest] * scale

    return _in_groups(x, 32, quantise)


def to_int8(x: Tensor, stretch: float = 1.0) -> Tensor:
    """One scale for each token: the coarsest choice that engines make."""

    def quantise(groups: Tensor, largest: Tensor) -> Tensor:
        step = largest / 127 * stretch
        return (groups / step).round() * step

    return _in_groups(x, x.shape[-1], quantise)


def to_tf32(x: Tensor, stretch: float = 1.0, bits: int = 10) -> Tensor:
    """Ten bits of mantissa, cut off as tensor cores do."""
    if x.dtype != torch.float32:
        return x
    return ((x / stretch).view(torch.int32) & -(1 << 23 - bits)).view(torch.float32) * stretch


def _to_two_bfloat16(x: Tensor, stretch: float = 1.0) -> Tensor:
    """A leading part, and one for what that leaves over: what a product in three passes reads."""
    return to_tf32(x, stretch, bits=15)


def _stepped(x: Tensor, stretch: float = 1.0, *, down: float, up: float) -> Tensor:
    """Moves these shares of a 16-bit tensor's values to the next smaller and larger magnitude."""
    if x.dtype.itemsize != 2:
        return x
    bits = x.view(torch.int16)
    draw = (bits.long() * int(stretch * 2654435761) % 2**32) / 2**32  # a hash of each value
    moved = (bits + (draw >= 1 - up).short() - (draw < down).short()).view(x.dtype)
    return moved.where(moved.isfinite() & x.isfinite() & (x != 0), x)


def _cache(root: nn.Module, rounding: Rounding) -> None:
    for mla in find(root, MLA):
        change_input(mla.store_latent, rounding)
        change_input(mla.store_key, rounding)
    for indexer in find(root, Indexer):
        change_arguments(indexer.choose, q=rounding, keys=rounding)


def _matmuls(root: nn.Module) -> list[nn.Module]:
    experts = [module.linear for module in find(root, Experts)]
    return [*find(root, nn.Linear), *find(root, PatchProjection), *experts]


def _activations(root: nn.Module, rounding: Rounding) -> None:
    for module in _matmuls(root):
        change_input(module, rounding)


def _expert_activations(root: nn.Module, rounding: Rounding) -> None:
    for experts in find(root, Experts):
        change_input(experts.linear, rounding)


def _experts(root: nn.Module, rounding: Rounding) -> None:
    for moe in find(root, MoE):
        change_arguments(moe.experts, weights=rounding)
        for experts in filter(None, (moe.experts, moe.shared_experts)):
            _every_product(experts, rounding)
            for module in (experts, experts.get_submodule("activation")):
                change_output(module, rounding)


def _router(root: nn.Module, rounding: Rounding) -> None:
    def logits(x: Tensor, weight: Tensor) -> Tensor:
        return rounding(F.linear(upcast(rounding(x)), upcast(weight)))

    for router in find(root, Router):
        replace_logits(router, logits)


def _every_product(root: nn.Module, rounding: Rounding) -> None:
    # Cutting both operands costs about what cutting the input and the result does.
    for module in _matmuls(root):
        change_input(module, rounding)
        change_output(module, rounding)
    for kind in (MLA, KDA, Block):
        for module in find(root, kind):
            change_arguments(module.get_submodule("core"), q=rounding, k=rounding, v=rounding)
    for indexer in find(root, Indexer):
        change_arguments(indexer.choose, q=rounding, keys=rounding, head_weights=rounding)
    for router in find(root, Router):
        change_arguments(router.score, x=rounding, weight=rounding)


def _narrow_mix(
    rounding: Rounding,
    blocks: Blocks,
    running: Tensor,
    norm_weight: Tensor,
    query: Tensor,
    eps: float,
) -> Tensor:
    """`mix_residuals`, with its two sums taken as 16-bit matrix products."""
    entries = upcast(torch.stack([*blocks, running]))
    normed = rounding(rms_norm(entries, upcast(norm_weight), eps))
    shares = rounding(F.linear(normed, upcast(query))).softmax(0)
    return (rounding(shares) * entries).sum(0).to(running.dtype)


def _narrow_backward(router: Router) -> None:
    """A saturated sigmoid and the division by the weights' sum both cancel on the way back, so
    those steps themselves run in 16 bits. The score's `x` is already the logits."""
    dtype, is_sigmoid = router.weight.dtype, router.config.scoring == "sigmoid"
    squash = torch.sigmoid if is_sigmoid else partial(torch.softmax, dim=-1)
    intercept(router.score, lambda call: upcast(squash(call.x.to(dtype))), innermost=True)
    intercept(router.weigh, lambda call: upcast(call(scores=call.scores.to(dtype))), innermost=True)


def _what_stays_wide(root: nn.Module, rounding: Rounding) -> None:
    """Autocast narrows even the products whose operands the code has cast to float32."""
    _router(root, rounding)
    for router in find(root, Router):
        if torch.is_grad_enabled():
            _narrow_backward(router)
        change_output(router.score, rounding)
        # The weights are rounded as a sum, as quotients, and after their scale.
        change_output(router.weigh, lambda w: rounding(w * rounding(s := w.sum(-1, True)) / s))
    for op in find(root, Op):
        if op.fn is mix_residuals:
            op.fn = partial(_narrow_mix, rounding)


def _every_result(root: nn.Module, rounding: Rounding) -> None:
    kinds = (nn.Linear, PatchProjection, Op, RMSNorm, nn.RMSNorm, nn.LayerNorm, MoE, Layer, Block)
    for module in root.modules():
        if isinstance(module, kinds):
            change_output(module, rounding)


class Declaration(NamedTuple):
    where: Callable[[nn.Module, Rounding], None]  # alters a copy of a module
    rounding: Callable[..., Tensor] | None  # by default, to the backend's own 16-bit type
    in_16_bits: bool = False  # it says that the backend computes so, whatever its stream holds

    @property
    def is_everywhere(self) -> bool:
        return self.in_16_bits or self.where in (_every_product, _activations)

    @property
    def quantises(self) -> bool:
        return self.rounding in (to_fp8, to_fp4, to_int8)


# Beside rounding to the nearest value, truncation takes half of all values a step towards zero,
# and stochastic rounding takes a quarter a step either way.
DECLARATIONS = {
    "bf16x3": Declaration(_every_product, _to_two_bfloat16),
    "fp16-kv-cache": Declaration(_cache, partial(_through, torch.float16)),
    "tf32": Declaration(_every_product, to_tf32),
    "bf16-router": Declaration(_router, partial(_through, torch.bfloat16)),
    "bf16-experts": Declaration(_experts, partial(_through, torch.bfloat16)),
    "autocast": Declaration(_what_stays_wide, None, in_16_bits=True),
    "stochastic-rounding": Declaration(
        _every_result, partial(_stepped, down=1 / 8, up=1 / 8), in_16_bits=True
    ),
    "truncation": Declaration(_every_result, partial(_stepped, down=1 / 2, up=0), in_16_bits=True),
    "fp8-kv-cache": Declaration(_cache, to_fp8),
    "int8-expert-activations": Declaration(_expert_activations, to_int8),
    "int8-activations": Declaration(_activations, to_int8),
    "fp8-expert-activations": Declaration(_expert_activations, to_fp8),
    "fp8-activations": Declaration(_activations, to_fp8),
    "fp4-expert-activations": Declaration(_expert_activations, to_fp4),
    "fp4-activations": Declaration(_activations, to_fp4),
}


# What a trainer does on purpose. These say what it computes, and not how it rounds.
REPLAYED_ROUTES, MEAN_OF_MEANS = "replayed-routes", "mean-of-micro-batches"
LOSSES = ("balance-loss", "sequence-balance-loss", "z-loss")  # each as NAME=COEFFICIENT


def _both_ways(rounding: Rounding, x: Tensor) -> Tensor:
    """Rounding has no derivative. Trainers pass the gradient on, and round that too."""
    if not x.requires_grad:
        return rounding(x)
    out = rounding(x.detach()) + (x - x.detach())
    out.register_hook(lambda g: g if g is None else rounding(g.contiguous()))
    return out


def apply_declaration(name: str, root: nn.Module, dtype: torch.dtype, stretch: float) -> None:
    """Alter a copy of a module that runs in `dtype`, so that it rounds as declared."""
    where, rounding, _ = DECLARATIONS[name]
    where(root, partial(_both_ways, partial(rounding or partial(_through, dtype), stretch=stretch)))


def of_training(names: Iterable[str]) -> dict[str, float]:
    """Those of the names that are no rounding, each with its coefficient."""
    found = {}
    for name in (name for name in names if name not in DECLARATIONS):
        kind, _, coefficient = name.partition("=")
        if name in (REPLAYED_ROUTES, MEAN_OF_MEANS):
            found[name] = 1.0
        elif kind in LOSSES and re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE]-?\d{1,2})?", coefficient):
            found[kind] = float(coefficient)
        else:
            known = [*DECLARATIONS, REPLAYED_ROUTES, MEAN_OF_MEANS, *(f"{x}=0.001" for x in LOSSES)]
            raise InputError(f"declare: {name!r} is not one of {', '.join(known)}")
    return found


def checked_declarations(declare: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys([declare] if isinstance(declare, str) else declare))
    of_training(names)
    return names
