"""A copy of the golden model in which no shape or loop depends on a value, so that it traces."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.attention import ALL_QUERIES, Visible
from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.model import Kimi
from kimi_ref.parity.run.reloading import in_memory
from kimi_ref.text.indexer import choose_keys, index_scores, select_keys
from kimi_ref.text.kda import chunked_kda, recurrent_kda
from kimi_ref.text.mlp import swiglu
from kimi_ref.text.moe import routed_experts
from kimi_ref.vision.encoder import attention_across_items, leaky_attention
from kimi_ref.vision.patch_embed import position_table, position_table_by_lookup
from kimi_ref.vision.temporal_merge import merge_patches, merge_patches_by_lookup
from kimi_ref.weights.part import Part


def fixed_shape_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Callable[[Tensor, Tensor], Tensor] = swiglu,
    linear: Callable[[Tensor, Tensor], Tensor] = F.linear,
) -> Tensor:
    """`routed_experts`, by whichever of two ways touches fewer weights."""
    experts = gate.shape[0]
    if 2 * chosen.numel() < experts:  # copy out each token's matrices, then read the copies
        tokens = x.repeat_interleave(chosen.shape[1], dim=0)[..., None]
        gate, up, down = (stack.index_select(0, chosen.flatten()) for stack in (gate, up, down))
        out = (down @ activation(gate @ tokens, up @ tokens)).view(*chosen.shape, -1)
    else:  # run every expert on every token, and keep the chosen
        hidden = activation(linear(x, gate.flatten(0, 1)), linear(x, up.flatten(0, 1)))
        every = hidden.unflatten(1, (experts, -1)).transpose(0, 1) @ down.mT  # [E, N, D]
        out = every[chosen, torch.arange(x.shape[0])[:, None]]
    return (weights[..., None] * upcast(out)).sum(1).to(x.dtype)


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


def _choose_keys(
    q: Tensor, keys: Tensor, head_weights: Tensor, visible: Visible, top_k: int
) -> Tensor:
    return top_keys_unsorted(index_scores(q, keys, head_weights), visible(ALL_QUERIES), top_k)


# What a seam runs -> what it runs in a graph.
TRACEABLE: dict[Callable, Callable] = {
    chunked_kda: recurrent_kda,  # no runtime solves triangular systems
    routed_experts: fixed_shape_experts,
    choose_keys: _choose_keys,
    select_keys: _choose_keys,
    leaky_attention: attention_across_items,  # its one-hot width is the number of items
    position_table: position_table_by_lookup,
    merge_patches: merge_patches_by_lookup,
}


def portable_copy(model: Kimi, part: Part, dtype: torch.dtype) -> Kimi:
    """The copy is in memory, on the CPU. Only the weights of `part` are sure to be there."""
    held = in_memory(model, part, dtype)
    for module in held.modules():
        if isinstance(module, Op):
            module.fn = TRACEABLE.get(module.fn, module.fn)
    return held.eval().requires_grad_(False)
