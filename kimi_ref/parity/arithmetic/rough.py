"""Rough twins: honest runs that round everywhere that a GPU engine may, each in its own way."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.norm import RMSNorm, rms_norm
from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast, wide
from kimi_ref.parity.arithmetic.rough_kda import rough_kda
from kimi_ref.parity.judge.rounding import MULTIPLE
from kimi_ref.parity.probes.idle import KERNEL_CHUNK
from kimi_ref.parity.run.edits import (
    Call,
    Change,
    change_arguments,
    change_output,
    intercept,
    intercept_projections,
    replace_logits,
)
from kimi_ref.text.attn_res import mix_residuals
from kimi_ref.text.kda import KDA
from kimi_ref.text.mla import MLA
from kimi_ref.text.moe import Experts, Router
from kimi_ref.vision.encoder import Block
from kimi_ref.vision.patch_embed import PatchProjection

M = TypeVar("M", bound=nn.Module)

# A 16-bit product is summed in float32, but in pieces that are rounded before they are added:
# a few within one kernel, and one for each rank where tensor parallelism splits the input.
KERNEL_PIECES, RANKS = 4, 32
SPACING = 0.73  # of neighbouring floats, in eps times their size, on average
_SPLIT_OVER_RANKS = ("o_proj", "down_proj", "routed_expert_up_proj", "wo", "fc1")
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def pieces_of(terms: int, dtype: torch.dtype, over_ranks: bool = False) -> int:
    """How often a sum of so many terms is rounded on the way."""
    return terms if dtype.itemsize > 2 else RANKS if over_ranks else KERNEL_PIECES


class RoughArithmetic:
    """One honest order of arithmetic for each seed."""

    def __init__(self, seed: int) -> None:
        self.seed, self.generator = seed, torch.Generator().manual_seed(seed)
        self.stretch = 1 + float(torch.rand((), generator=self.generator)) / 4  # see declarations

    def _noise(self, x: Tensor) -> Tensor:
        """Uniform within half an eps either way.

        It is a hash of each value, not a draw, because real round-off is too: equal rows, such as
        the patches of a flat image, err alike, and their errors add up instead of averaging out.
        """
        keys = torch.randint(-(2**63), 2**63 - 1, (1 + x.shape[-1],), generator=self.generator)
        bits = x.detach().contiguous().view(_INTEGERS[x.dtype.itemsize]).long()
        hashed = keys[1:].to(x.device).add(bits, alpha=int(keys[0]) | 1)  # wraps around
        return hashed.to(wide(x.dtype)).mul_(torch.finfo(x.dtype).eps / 2**64)

    def reround(self, x: Tensor, times: int = 1) -> Tensor:
        """x as another order of arithmetic might have rounded it, so many times over."""
        if not x.is_floating_point():
            return x
        exact = upcast(x)
        out = exact.addcmul(exact, self._noise(x), value=times**0.5).to(x.dtype)
        return self._in_backward(out, times)

    def _in_backward(self, x: Tensor, times: int) -> Tensor:
        """x, whose gradient will be rerounded."""
        if x.requires_grad and torch.is_grad_enabled():
            (x := x.view_as(x)).register_hook(lambda g: g if g is None else self.reround(g, times))
        return x

    def scatter(self, x: Tensor, exact: Tensor) -> Tensor:
        """The plain twin's x with a rougher error, shaped like its own by row and by channel."""
        squares = (x - exact).square().nan_to_num(0, 0, 0)
        rows = squares.mean(-1, keepdim=True)
        channels = (squares / rows).nan_to_num(0).flatten(0, -2).mean(0)
        unit_noise = self._noise(x) * (12**0.5 / torch.finfo(x.dtype).eps)
        return (x + unit_noise * MULTIPLE * (rows * channels).sqrt()).to(x.dtype)

    def _sum(
        self, product: Change, x: Tensor, out: Tensor, over_ranks: bool, bias: Any = None
    ) -> Tensor:
        """Each partial sum is rounded in proportion to its own size, which is not the result's.

        Where large terms cancel, the partial sums are as large as the result would be with random
        signs on the input. A bias is added last, and may cancel most of a far larger sum.
        """
        terms = x.numel() // out.shape[:-1].numel() if out.numel() else 0
        pieces = pieces_of(terms, out.dtype, over_ranks)
        signs = torch.randint(2, (x.shape[-1],), generator=self.generator).to(x) * 2 - 1
        with torch.no_grad():
            uncancelled = upcast(product(x * signs)).nan_to_num(0, 0, 0)
            total = out.detach() if bias is None else out - bias
        # The mean square of a random walk from 0 to the total.
        size = torch.hypot(upcast(total) / 3**0.5, uncancelled / 6**0.5) * (SPACING * pieces**0.5)
        return (out + self._noise(total) * size).to(out.dtype)

    def _matmul(self, call: Call, over_ranks: bool, bias: Tensor | None = None) -> Tensor:
        def product(x: Tensor) -> Tensor:
            return call.on(x) - (0 if bias is None else bias)

        if call.first.requires_grad:  # the backward pass sums over the outputs
            x = self._in_backward(call.first, pieces_of(call.first.shape[-1], call.first.dtype))
            return self._sum(product, x, call.on(x), over_ranks, bias)
        return self._sum(product, call.first, call(), over_ranks, bias)

    def _wide_product(self, x: Tensor, weight: Tensor) -> Tensor:
        """x W^T in at least float32, summed term by term."""
        x, product = upcast(x), partial(F.linear, weight=upcast(weight))
        return self._sum(product, x, product(x), over_ranks=False)

    def _mix(
        self,
        blocks: Sequence[Tensor],
        running: Tensor,
        norm_weight: Tensor,
        query: Tensor,
        eps: float,
    ) -> Tensor:
        """`mix_residuals`, with its scores taken as a matrix product."""
        entries = upcast(torch.stack([*blocks, running]))
        normed = self._norm(entries, rms_norm(entries, upcast(norm_weight), eps))
        scores = self._wide_product(normed, query)
        return (scores.softmax(0) * entries).sum(0).to(running.dtype)

    def _norm(self, x: Tensor, out: Tensor) -> Tensor:
        """A loop that adds up a row's squares one by one scales the whole row by its error.

        That error has a bias as well as noise, since small squares are lost in a large sum.
        """
        squares = upcast(x.detach()).square()
        # numpy's running sum is such a loop. torch's adds in float64.
        in_a_loop = torch.from_numpy(squares.cpu().numpy().cumsum(-1)[..., -1:]).to(x.device)
        bias = (squares.double().sum(-1, keepdim=True) / in_a_loop).sqrt().nan_to_num(1, 1) - 1
        noise = self._noise(in_a_loop) * (SPACING * x.shape[-1] ** 0.5 / 2)
        out = (out + out * (bias.to(noise.dtype) + noise)).to(out.dtype)
        if not x.requires_grad:
            return out
        size = upcast(x).square().mean(-1, keepdim=True).clamp(min=1e-6)
        return self._inexactly_normalised(out, size.log() / 2)

    def _position(self, dtype: torch.dtype, position: Tensor) -> Tensor:
        """A frequency that differs in its last bit moves the angle in proportion."""
        position = position.to(wide(dtype))
        return position + 2 * self._noise(position) * position

    def _decay(self, bound: float | None, call: Call) -> Tensor:
        """Runtimes' softplus and sigmoid err by roundings of 1, however small their result."""
        out, gain = call(), bound or call.a_log.detach().exp()[:, None]
        return (out + self._noise(out) * 4 * gain).clamp(max=0).to(out.dtype)

    def _flash_backward(self, call: Call) -> Tensor:
        """Fused kernels take each softmax row's correction from the rounded output, so all of the
        row's keys share that error. `level` has the gradient of the row's log-sum-exp."""
        out, q, k = call(), call.q, call.k
        scale = call.arguments.get("scale", q.shape[-1] ** -0.5)
        level = upcast(q * call(q=q.detach(), k=k.detach(), v=k)).sum(-1, keepdim=True) * scale
        return self._inexactly_normalised(out, level)

    def _inexactly_normalised(self, out: Tensor, level: Tensor) -> Tensor:
        """`out` was divided by exp(level). Its backward pass subtracts the sum of g * out, which
        may cancel most of the gradient, and leave that sum's own round-off."""
        error = self._noise(out) * out.detach() * pieces_of(out.shape[-1], out.dtype) ** 0.5
        return out + ((level - level.detach()) * error).to(out.dtype)

    def apply(self, root: nn.Module, dtype: torch.dtype) -> None:
        """Edit a copy of a module."""
        modules = dict(root.named_modules())

        def find(kind: type[M]) -> list[M]:
            return [module for module in modules.values() if isinstance(module, kind)]

        for name, module in modules.items():
            if isinstance(module, nn.Linear | PatchProjection):
                over_ranks = name.rpartition(".")[2] in _SPLIT_OVER_RANKS
                intercept(module, partial(self._matmul, over_ranks=over_ranks, bias=module.bias))
        for experts in find(Experts):
            intercept_projections(experts, self._matmul)
        matmuls = [experts.linear for experts in find(Experts)]
        for module in modules.values():
            if isinstance(module, Op) and module not in matmuls:
                change_output(module, self.reround)
            if isinstance(module, Op) and module.fn is mix_residuals:
                module.fn = self._mix
            if isinstance(module, RMSNorm | nn.RMSNorm | nn.LayerNorm):
                intercept(module, lambda call: self._norm(call.first, call()))
        for router in find(Router):
            replace_logits(router, self._wide_product)
        position, trains = partial(self._position, dtype), torch.is_grad_enabled()
        for attention in (*find(MLA), *find(Block)) if trains else ():
            intercept(attention.get_submodule("core"), self._flash_backward)
        for block in find(Block):
            change_arguments(block.rope, position=position)
        for kda in find(KDA):
            intercept(kda.decay, partial(self._decay, kda.config.gate_lower_bound))
            # One twin in four is a recurrent kernel, which rounds its state at every token.
            size = 1 if self.seed % 4 == 1 and not trains else KERNEL_CHUNK
            kda.core.fn = partial(rough_kda, chunk_size=size, reround=self.reround)
        for mla in find(MLA):
            mla.config = replace(mla.config, absorbed=self.seed % 2 == 1)
            if mla.table:
                change_arguments(mla.table, positions=position)
