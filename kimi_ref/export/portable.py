"""A copy of the golden model in which no shape or loop depends on a value, so that it traces."""

import copy
import math
import os
from collections.abc import Callable
from operator import attrgetter

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.attention import Visible, fused_attention
from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.text.indexer import index_scores, select_keys
from kimi_ref.text.kda import chunked_kda, recurrent_kda
from kimi_ref.text.mlp import swiglu
from kimi_ref.text.moe import routed_experts
from kimi_ref.vision.encoder import leaky_attention
from kimi_ref.weights.names import is_expert_stack, parameter_shapes, skeleton
from kimi_ref.weights.on_demand import OnDemand
from kimi_ref.weights.part import Part


def dense_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Callable[[Tensor, Tensor], Tensor] = swiglu,
    linear: Callable[[Tensor, Tensor], Tensor] = F.linear,
) -> Tensor:
    """`routed_experts`, with every expert run on every token. The unchosen ones weigh nothing."""
    experts = torch.arange(gate.shape[0])
    shares = ((chosen == experts[:, None, None]) * weights).sum(-1, keepdim=True)  # [E, N, 1]
    hidden = activation(linear(x, gate.flatten(0, 1)), linear(x, up.flatten(0, 1)))
    out = hidden.unflatten(1, (gate.shape[0], -1)).transpose(0, 1) @ down.mT
    return (shares * upcast(out)).sum(0).to(x.dtype)


def top_keys_unsorted(scores: Tensor, mask: Tensor, top_k: int) -> Tensor:
    """The keys of `top_keys`, in order of position. Runtimes have top-k, but no stable sort."""
    keys = scores.shape[-1]
    top_k = min(top_k, keys)
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    cut = scores.topk(top_k).values[..., top_k - 1 :]
    above, tied = scores > cut, mask & (scores == cut)
    # Counting in floats is exact up to 2^24 keys, and every runtime can do it.
    room = top_k - above.float().sum(-1, keepdim=True)
    kept = above | (tied & (tied.float().cumsum(-1) <= room))
    earliest = (kept.float() * (keys - torch.arange(keys, dtype=torch.float32))).topk(top_k)
    return earliest.indices.masked_fill(earliest.values == 0, -1)


def _select_keys(
    q: Tensor, keys: Tensor, head_weights: Tensor, visible: Visible, top_k: int
) -> Tensor:
    return top_keys_unsorted(index_scores(q, keys, head_weights), visible(slice(None)), top_k)


def _leaky_attention(q: Tensor, k: Tensor, v: Tensor, item: Tensor, scale: float) -> Tensor:
    bonus = (item[:, None] == item).to(q.dtype)
    return fused_attention(q[None], k[None], v[None], scale, bonus[None])[0]


TRACEABLE: dict[Callable, Callable] = {
    chunked_kda: recurrent_kda,  # no runtime solves triangular systems
    routed_experts: dense_experts,
    select_keys: _select_keys,
    leaky_attention: _leaky_attention,
}


def read_parameter(model: Kimi, name: str) -> Tensor:
    """A parameter, whether it is held in memory or read on demand."""
    value = attrgetter(name)(model)
    if is_expert_stack(name) and not isinstance(value, Tensor):
        return torch.stack([value[e] for e in range(parameter_shapes(model.config)[name][0])])
    return value.detach()


def _read_into_memory(model: Kimi, part: Part, dtype: torch.dtype) -> Kimi:
    shapes = {n: shape for n, shape in parameter_shapes(model.config).items() if part.holds(n)}
    needed = sum(map(math.prod, shapes.values())) * dtype.itemsize
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        hint = (
            "; only='vision' exports the tower alone" if part.whole and model.config.vision else ""
        )
        raise InputError(
            f"export: the weights take {needed / 2**30:,.0f} GiB, "
            f"and this machine has {memory / 2**30:,.0f} GiB of memory{hint}"
        )
    held = skeleton(model.config).to(dtype)
    for name in shapes:
        path, _, leaf = name.rpartition(".")
        value = read_parameter(model, name).to("cpu", held.get_parameter(name).dtype)
        setattr(held.get_submodule(path), leaf, nn.Parameter(value))
    return held


def portable_copy(model: Kimi, part: Part, dtype: torch.dtype) -> Kimi:
    """The copy is in memory, on the CPU. Only the weights of `part` are sure to be there."""
    if any(isinstance(module, OnDemand) for module in model.modules()):
        held = _read_into_memory(model, part, dtype)
    else:
        held = copy.deepcopy(model).to("cpu", dtype)
    for module in held.modules():
        if isinstance(module, Op):
            module.fn = TRACEABLE.get(module.fn, module.fn)
    return held.eval().requires_grad_(False)
