"""Rounding that a backend does on purpose. Once it is declared, the twins do it too."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.precision import upcast
from kimi_ref.errors import InputError
from kimi_ref.parity.surgery.edits import (
    change_arguments,
    change_input,
    change_output,
    find,
    replace_logits,
)
from kimi_ref.text.indexer import Indexer
from kimi_ref.text.kda import KDA
from kimi_ref.text.mla import MLA
from kimi_ref.text.moe import Experts, Router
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


def to_tf32(x: Tensor, stretch: float = 1.0) -> Tensor:
    """Ten bits of mantissa, cut off as tensor cores do."""
    if x.dtype != torch.float32:
        return x
    return ((x / stretch).view(torch.int32) & -(1 << 13)).view(torch.float32) * stretch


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


# Each name -> what is rounded, and to which format. The finest come first.
DECLARATIONS: dict[str, tuple[Callable[[nn.Module, Rounding], None], Callable[..., Tensor]]] = {
    "fp16-kv-cache": (_cache, partial(_through, torch.float16)),
    "tf32": (_every_product, to_tf32),
    "bf16-router": (_router, partial(_through, torch.bfloat16)),
    "fp8-kv-cache": (_cache, to_fp8),
    "int8-expert-activations": (_expert_activations, to_int8),
    "int8-activations": (_activations, to_int8),
    "fp8-expert-activations": (_expert_activations, to_fp8),
    "fp8-activations": (_activations, to_fp8),
    "fp4-expert-activations": (_expert_activations, to_fp4),
    "fp4-activations": (_activations, to_fp4),
}


def apply_declaration(name: str, root: nn.Module, stretch: float = 1.0) -> None:
    """Alter a copy of a module so that it rounds as declared."""
    where, rounding = DECLARATIONS[name]
    where(root, partial(rounding, stretch=stretch))


def checked_declarations(declare: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys([declare] if isinstance(declare, str) else declare))
    for name in names:
        if name not in DECLARATIONS:
            raise InputError(f"declare: {name!r} is not one of {', '.join(DECLARATIONS)}")
    return names
