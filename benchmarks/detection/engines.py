"""The arithmetic of GPU engines, emulated. Each is honest: in float64 it is the golden model.

A kernel multiplies 16-bit values exactly and accumulates in float32, so each function here widens
its inputs, and rounds only where the kernel stores a value or feeds a tensor core.
"""

import math
import random
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.detection.harsh import by_name
from kimi_ref.common.norm import RMSNorm
from kimi_ref.model import Kimi
from kimi_ref.parity.run.edits import (
    change_arguments,
    change_input,
    change_output,
    find,
    intercept,
    replace_forward,
)
from kimi_ref.text.kda import KDA
from kimi_ref.text.mla import MLA
from kimi_ref.text.moe import Experts, Router
from kimi_ref.vision.encoder import Block

RANKS = (8, 16, 32)
AUTOCAST = "autocast"  # torch's own, on a float32 port; it goes with no other arithmetic


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def wrap(seam: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Have a seam compute `wrapper(what it computed before, *its arguments)`."""
    intercept(seam, lambda call: wrapper(call.forward, *call.args), innermost=True)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).to(x.dtype)


def _dtype(port: Kimi) -> torch.dtype:
    return port.head.weight.dtype  # `port.dtype` is the stream's, which may be wider


def _flash(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor, tile: int) -> Tensor:
    """Online softmax over tiles of keys: q [B, T, H, K]; k, v [B, S, H or 1, .]; mask [B, T, S]"""
    dtype = v.dtype
    q, k, v = (widened(x).transpose(1, 2) for x in (q, k, v))
    top, total, out = torch.full_like(q[..., :1], torch.finfo(q.dtype).min), 0.0, 0.0
    for start in range(0, k.shape[2], tile):
        keys = slice(start, start + tile)
        scores = q @ k[:, :, keys].mT * (scale * math.log2(math.e))
        scores = scores.masked_fill(~mask[:, None, :, keys], -math.inf)
        new_top = top.maximum(scores.amax(-1, keepdim=True))
        probabilities, shrink = (scores - new_top).exp2(), (top - new_top).exp2()
        total = total * shrink + probabilities.sum(-1, keepdim=True)
        out = out * shrink + _rounded(probabilities, dtype) @ v[:, :, keys]
        top = new_top
    return (out / total).to(dtype).transpose(1, 2)


def flash_attention(port: Kimi, draw: random.Random) -> None:
    """Float32 scores, and probabilities that are rounded before they are normalised."""
    tile = draw.choice([16, 64, 128])

    def text(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Callable) -> Tensor:
        return _flash(q, k, v, scale, visible(slice(None)), tile)

    def tower(q: Tensor, k: Tensor, v: Tensor, item: Tensor, scale: float) -> Tensor:
        return _flash(q[None], k[None], v[None], scale, (item[:, None] == item)[None], tile)[0]

    for mla in find(port, MLA):
        mla.core.fn = text
    for block in find(port, Block):
        block.core.fn = tower


def absorbed_mla(port: Kimi, draw: random.Random) -> None:
    for mla in find(port, MLA):
        mla.config = replace(mla.config, absorbed=True)


def _ring_sum(shares: Tensor) -> Tensor:
    """shares [ranks, ...]. Each piece of the buffer starts at its own rank; each hop rounds."""
    ranks, flat = len(shares), shares.flatten(1)
    first = torch.arange(flat.shape[1], device=flat.device) * ranks // flat.shape[1]
    order = (first + torch.arange(ranks, device=flat.device)[:, None]) % ranks
    return reduce(torch.add, flat.gather(0, order)).view(shares.shape[1:])


def all_reduce(port: Kimi, draw: random.Random) -> None:
    """Tensor parallelism: each rank multiplies its columns of a branch's last matrix."""
    ranks = draw.choice(RANKS)

    def linear(module: nn.Linear, x: Tensor) -> Tensor:
        columns = (widened(y).tensor_split(ranks, -1) for y in (x, module.weight))
        out = _ring_sum(torch.stack(list(map(F.linear, *columns))).to(x.dtype))
        return out if module.bias is None else out + module.bias

    for name, module in port.named_modules():
        if name.endswith((".o_proj", ".down_proj", ".wo", ".fc1")):
            replace_forward(module, partial(linear, module))


def _each_slot(right: Callable, x: Tensor, chosen: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    """Each token's weighted experts, rounded but not yet summed: [N, k, D]"""
    tokens = x.repeat_interleave(chosen.shape[1], 0)
    out = right(tokens, chosen.reshape(-1, 1), weights.reshape(-1, 1), *rest)
    return out.unflatten(0, chosen.shape)


def narrow_expert_sum(port: Kimi, draw: random.Random) -> None:
    def dispatch(right: Callable, x: Tensor, chosen: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        return reduce(torch.add, _each_slot(right, x, chosen, weights.to(x.dtype), *rest).unbind(1))

    for experts in find(port, Experts):
        wrap(experts.dispatch, dispatch)


def expert_parallel(port: Kimi, draw: random.Random) -> None:
    """Each rank sums the experts that it holds, and an all-reduce joins them."""
    ranks = draw.choice(RANKS)

    def dispatch(right: Callable, x: Tensor, chosen: Tensor, *rest: Any) -> Tensor:
        slots = widened(_each_slot(right, x, chosen, *rest))
        holder = F.one_hot(chosen.long() % ranks, ranks).to(slots)
        return _ring_sum(torch.einsum("nkr,nkd->rnd", holder, slots).to(x.dtype))

    for experts in find(port, Experts):
        wrap(experts.dispatch, dispatch)


def _kda_chunk(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, store: Callable
) -> tuple[Tensor, Tensor]:
    """The WY form, with `store` on each operand of a product. Inputs are [B, H, C, .]."""
    summed = log_decay.cumsum(2)
    between = (summed[:, :, :, None] - summed[:, :, None]).clamp(max=0).exp() * k[:, :, None]
    qk, kk = ((between @ x[..., None])[..., 0] for x in (q, beta * k))
    identity = torch.eye(q.shape[2]).to(q).expand_as(kk)
    inverse = store(torch.linalg.solve_triangular(kk.tril(-1) + identity, identity, upper=False))
    w, u = (store(inverse @ store(beta * x)) for x in (k * summed.exp(), v))
    corrections = store(u - w @ store(state))
    out = store(q * summed.exp()) @ store(state) + store(qk.tril()) @ corrections
    last = summed[:, :, -1:]
    return out, last.exp().mT * state + store(k * (last - summed).exp()).mT @ corrections


def kda_intermediates(port: Kimi, draw: random.Random) -> None:
    """A chunked kernel on tensor cores. A single token takes a float32 kernel, as in decoding."""
    size, store = draw.choice([16, 64, 64]), partial(_rounded, dtype=_dtype(port))

    def sequence(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        outputs, keep = [], store if inputs[0].shape[2] > 1 else widened
        for chunk in zip(*(x.split(size, 2) for x in inputs), strict=True):
            out, state = _kda_chunk(*chunk, state, keep)
            outputs.append(out)
        return torch.cat(outputs, 2), state

    def core(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        inputs = (widened(q) * q.shape[-1] ** -0.5, k, v, log_decay, store(beta[..., None]))
        inputs = [widened(x).transpose(1, 2) for x in inputs]
        edges = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
        if state is None:
            state = v.new_zeros(len(v) * (len(edges) - 1), *k.shape[2:], v.shape[-1])
        spans = zip(pairwise(edges), widened(state).split(len(v)), strict=True)
        results = [sequence([x[:, :, a:b] for x in inputs], start) for (a, b), start in spans]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, 2).transpose(1, 2).to(v.dtype), torch.cat(states)

    for kda in find(port, KDA):
        kda.core.fn = core


def kda_state(port: Kimi, draw: random.Random) -> None:
    """The cache holds the state in the model's precision, so every decode step rounds it."""
    for kda in find(port, KDA):
        kda.core.register_forward_hook(lambda _, args, out: (out[0], out[1].to(out[0].dtype)))


def _fused_norm(norm: RMSNorm, remainders: deque[Tensor], x: Tensor) -> Tensor:
    x = widened(x) + (remainders.popleft() if remainders else 0)
    out = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    return out.to(norm.weight.dtype)


def _keep_remainders(layer: nn.Module, after_attention: deque, after_mlp: deque) -> None:
    """Queue what each of a layer's two adds rounds away, one entry for each step."""
    stream: list[Tensor] = []

    def start(x: Tensor) -> Tensor:
        stream[:] = [x]
        return x

    def add(remainders: deque, out: Tensor) -> Tensor:
        x = stream.pop()
        stream.append(x + out)
        remainders.append(widened(x) + widened(out) - stream[0])
        return out

    change_input(layer, start)
    change_output(layer.self_attn, partial(add, after_attention))
    change_output(layer.feed_forward, partial(add, after_mlp))


def fused_norms(port: Kimi, draw: random.Random) -> None:
    """A norm rounds once, and reads the residual add before it from the float32 sum."""
    remainders: dict[nn.Module, deque[Tensor]] = {norm: deque() for norm in find(port, RMSNorm)}
    for norm, queue in remainders.items():
        replace_forward(norm, partial(_fused_norm, norm, queue))
    if not port.config.text.block_size:  # attention residuals come between the add and the norm
        layers = list(port.decoder.layers)
        following = [remainders[layer.input_layernorm] for layer in layers[1:]] + [deque(maxlen=0)]
        for layer, queue in zip(layers, following, strict=True):
            _keep_remainders(layer, remainders[layer.post_attention_layernorm], queue)


def fused_activations(port: Kimi, draw: random.Random) -> None:
    """Activations and rotations work in float32 and round once."""

    def fused(right: Callable, *args: Tensor) -> Tensor:
        return right(*map(widened, args)).to(args[0].dtype)

    for name, module in port.named_modules():
        if name.endswith((".activation", ".rotate")):
            wrap(module, fused)


def float32_stream(port: Kimi, draw: random.Random) -> None:
    """The decoder's residual stream is float32. Its branches, and the tower, are not."""
    narrow = partial(Tensor.to, dtype=_dtype(port))
    port.like = widened(port.like)
    for name, module in port.named_modules():
        if name.endswith(("input_layernorm", "post_attention_layernorm", "model.norm")):
            change_output(module, narrow)
        elif name.endswith(("patch_embed", "final_layernorm")) or isinstance(module, Block):
            change_input(module, narrow)


def rounded_scales(port: Kimi, draw: random.Random) -> None:
    """The softmax scale and the routed scale are constants of the model's precision."""

    def rounded(scale: float) -> float:
        return torch.tensor(scale, dtype=_dtype(port)).item()

    for mla in find(port, MLA):
        change_arguments(mla.core, scale=rounded)
    for op in [b.core for b in find(port, Block)] + [r.weigh for r in find(port, Router)]:
        op.constants["scale"] = rounded(op.constants["scale"])


ARITHMETIC: dict[str, Callable[[Kimi, random.Random], None]] = by_name(
    flash_attention,
    absorbed_mla,
    all_reduce,
    narrow_expert_sum,
    expert_parallel,
    kda_intermediates,
    kda_state,
    fused_norms,
    fused_activations,
    float32_stream,
    rounded_scales,
)


def use_arithmetic(port: Kimi, names: Iterable[str], seed: int) -> Kimi:
    """Alter a throwaway copy, which is then good for one trace."""
    for name in names:
        ARITHMETIC[name](port, random.Random(f"{name} {seed}"))
    return port
