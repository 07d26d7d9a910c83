"""What honest backends do to their arithmetic, applied to a copy of the model to learn its cost."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.errors import InputError
from kimi_ref.parity.surgery.edits import change_arguments, change_output, find
from kimi_ref.text.indexer import Indexer
from kimi_ref.text.kda import KDA
from kimi_ref.text.mla import MLA
from kimi_ref.text.moe import Experts, Router
from kimi_ref.vision.encoder import Block
from kimi_ref.vision.patch_embed import PatchProjection

Change = Callable[[nn.Module], None]
"""Alters a copy of a module, and what lies below it, in place."""

Rounding = Callable[[Tensor], Tensor]


def _matmuls(root: nn.Module) -> list[nn.Module]:
    experts = [module.linear for module in find(root, Experts)]
    return [*find(root, nn.Linear), *find(root, PatchProjection), *experts]


def _in_groups(x: Tensor, size: int, quantise: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    groups = F.pad(upcast(x), (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20)
    return quantise(groups, largest).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def to_fp8(x: Tensor) -> Tensor:
    """E4M3, with a power-of-two scale for each 128 channels."""

    def quantise(groups: Tensor, largest: Tensor) -> Tensor:
        scale = (largest / 448).log2().ceil().exp2()
        return (groups / scale).to(torch.float8_e4m3fn).to(groups.dtype) * scale

    return _in_groups(x, 128, quantise)


def to_int8(x: Tensor) -> Tensor:
    """One scale for each token: the coarsest choice that engines make."""
    return _in_groups(x, x.shape[-1], lambda groups, top: (groups * 127 / top).round() * top / 127)


def to_tf32(x: Tensor) -> Tensor:
    """Ten bits of mantissa, cut off as tensor cores do."""
    return (x.view(torch.int32) & -(1 << 13)).view(torch.float32) if x.dtype == torch.float32 else x


def _cache(rounding: Rounding, root: nn.Module) -> None:
    for mla in find(root, MLA):
        change_arguments(mla.store_latent, rounding)
        change_arguments(mla.store_key, rounding)
    for indexer in find(root, Indexer):
        change_arguments(indexer.choose, rounding, rounding)


def _activations(rounding: Rounding, root: nn.Module) -> None:
    for module in _matmuls(root):
        change_arguments(module, rounding)


def _expert_activations(rounding: Rounding, root: nn.Module) -> None:
    for experts in find(root, Experts):
        change_arguments(experts.linear, rounding)


def _tf32(root: nn.Module) -> None:
    # Cutting both operands costs about what cutting the input and the result does.
    for module in _matmuls(root):
        change_arguments(module, to_tf32)
        change_output(module, to_tf32)
    cores = [m.get_submodule("core") for kind in (MLA, KDA, Block) for m in find(root, kind)]
    for module in cores + [indexer.choose for indexer in find(root, Indexer)]:
        change_arguments(module, to_tf32, to_tf32, to_tf32)
    for router in find(root, Router):
        change_arguments(router.score, to_tf32, to_tf32)


DECLARATIONS: dict[str, Change] = {
    "fp8-kv-cache": partial(_cache, to_fp8),
    "fp16-kv-cache": partial(_cache, lambda x: x.half().to(x.dtype)),
    "fp8-activations": partial(_activations, to_fp8),
    "int8-activations": partial(_activations, to_int8),
    "fp8-expert-activations": partial(_expert_activations, to_fp8),
    "int8-expert-activations": partial(_expert_activations, to_int8),
    "tf32": _tf32,
}


def checked_declarations(declare: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys([declare] if isinstance(declare, str) else declare))
    for name in names:
        if name not in DECLARATIONS:
            raise InputError(f"declare: {name!r} is not one of {', '.join(DECLARATIONS)}")
    return names


class Reordering:
    """Another honest order of arithmetic, one for each seed: every result is rounded afresh."""

    def __init__(self, seed: int) -> None:
        self.seed, self.generator = seed, torch.Generator().manual_seed(seed)

    def _noise(self, x: Tensor) -> Tensor:
        """Uniform within one rounding: half an eps either way."""
        unit = torch.rand(x.shape, generator=self.generator).to(x.device) - 0.5
        return unit.double() * torch.finfo(x.dtype).eps

    def _round(self, x: Tensor) -> Tensor:
        return (x * (1 + self._noise(x))).to(x.dtype) if x.is_floating_point() else x

    def _sum(self, _: nn.Module, args: tuple[Tensor, ...], out: Tensor) -> Tensor:
        if out.dtype.itemsize == 2:  # summed in float32; a split sum rounds once more
            return self._round(out)
        # Summing n terms one by one errs by about sqrt(n) / 4 roundings of a typical result.
        sizes = args[0].reshape(*out.shape[:-1], -1).norm(dim=-1, keepdim=True).nan_to_num()
        gain = out.nan_to_num().norm() / (sizes.norm() * out.shape[-1] ** 0.5).clamp(min=1e-30)
        terms = args[0].numel() // sizes.numel()
        return (out + self._noise(out) * sizes * gain * math.sqrt(terms) / 2).to(out.dtype)

    def _position(self, dtype: torch.dtype, position: Tensor) -> Tensor:
        """A frequency that differs in its last bit moves the angle in proportion."""
        position = position.to(torch.promote_types(dtype, torch.float32))
        return (position * (1 + 2 * self._noise(position))).to(position.dtype)

    def _coarse_decay(self, op: Op, args: tuple[Tensor, ...], out: Tensor) -> Tensor:
        """Runtimes' softplus and sigmoid err by roundings of 1, however small their result."""
        gain = op.constants["lower_bound"] or args[1].exp()[:, None]
        return (out + self._noise(out) * 4 * gain).to(out.dtype)

    def _through_cumsum(self, log_decay: Tensor) -> Tensor:
        """Chunked kernels subtract running sums of 64 log-decays, which loses their low digits."""
        chunks = F.pad(log_decay, (0, 0, 0, 0, 0, -log_decay.shape[1] % 64)).unflatten(1, (-1, 64))
        # Not `cumsum`, which adds in float64 on a CPU. Each sum is rounded again on its way to exp.
        sums = self._round(torch.stack(list(accumulate(chunks.unbind(2))), dim=2))
        steps = sums.diff(dim=2, prepend=torch.zeros_like(sums[:, :, :1]))
        return steps.flatten(1, 2)[:, : log_decay.shape[1]].clamp(max=0)

    def __call__(self, dtype: torch.dtype, root: nn.Module) -> None:
        matmuls = _matmuls(root)
        for module in matmuls:
            module.register_forward_hook(self._sum)
        for op in find(root, Op):
            if op not in matmuls:
                change_output(op, self._round)
        position = partial(self._position, dtype)
        for block in find(root, Block):
            change_arguments(block.rope, None, position)
        for kda in find(root, KDA):
            kda.decay.register_forward_hook(self._coarse_decay)
            change_arguments(kda.core, None, None, None, self._through_cumsum)
        for mla in find(root, MLA):
            mla.config = replace(mla.config, absorbed=self.seed % 2 == 1)
            if mla.table:
                change_arguments(mla.table, position)
