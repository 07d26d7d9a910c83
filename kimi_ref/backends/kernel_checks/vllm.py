"""The Triton kernels that vLLM runs for Kimi on NVIDIA's GPUs."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.backends.kernel_checks import caches
from kimi_ref.backends.kernel_checks.caches import (
    Slots,
    bounds,
    conv_slots,
    flat,
    kda_states,
    logit,
)
from kimi_ref.backends.kernel_checks.experts import routed_experts
from kimi_ref.backends.kernel_checks.running import ReadyCheck


def kda_prefill(*args: Any) -> tuple[Tensor, Tensor]:
    from vllm.models.kimi_k3.nvidia.ops.third_party.kda import chunk_kda_with_fused_gate

    q, k, v, f, beta, a_log, dt_bias, bound, state, cu_seqlens = args
    starts = bounds(q, cu_seqlens)
    out, state = chunk_kda_with_fused_gate(
        *(flat(x)[None] for x in (q, k, v, f, logit(beta))),
        A_log=a_log,
        g_bias=dt_bias,
        lower_bound=bound,
        initial_state=kda_states(state, k, v, starts),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=starts,
    )
    return out.view(v.shape), state.mT


def kda_decode(*args: Any) -> tuple[Tensor, Tensor]:
    from vllm.models.kimi_k3.nvidia.ops.third_party.kda import fused_recurrent_kda_packed_decode

    q, k, v, f, beta, a_log, dt_bias, bound, state, cu_seqlens = args
    slots = Slots(kda_states(state, k, v, bounds(q, cu_seqlens)))
    qkv = caches.packed_qkv(q, k, v)
    gates = flat(f)[None], flat(logit(beta))[None], a_log, dt_bias, bound
    out, _ = fused_recurrent_kda_packed_decode(qkv, *gates, slots.pool, slots.indices)
    return out.view(v.shape), slots.read().mT


def kda_verify(*args: Any) -> tuple[Tensor, Tensor]:
    """A request has a slot for each token of a draft. It starts from its last accepted one."""
    from vllm.models.kimi_k3.nvidia.ops.third_party.kda import fused_recurrent_kda

    q, k, v, f, beta, a_log, dt_bias, bound, state, cu_seqlens = args
    starts = bounds(q, cu_seqlens)
    first, lengths = kda_states(state, k, v, starts), starts.diff()
    requests, most = torch.arange(len(first), device=q.device), int(lengths.max())
    resumed = (requests + most // 2) % most
    states = first.new_full((len(first), most, *first.shape[1:]), torch.nan)
    states[requests, resumed] = first
    slots = Slots(states.flatten(0, 1))
    # With a spare row, since torch would give a lone token a stride that the launcher refuses.
    qkv = F.pad(caches.packed_qkv(q, k, v), (0, 0, 0, 1), value=torch.nan)
    parts = qkv[None].split([x[0, 0].numel() for x in (q, k, v)], 2)
    out, _ = fused_recurrent_kda(
        *(x.unflatten(2, (q.shape[2], -1))[:, :-1] for x in parts),
        *(flat(f)[None], flat(logit(beta))[None], a_log, dt_bias, bound, slots.pool, starts),
        ssm_state_indices=slots.indices.view(-1, most),
        num_accepted_tokens=resumed.int() + 1,
    )
    return out.view(v.shape), slots.read().view(states.shape)[requests, lengths - 1].mT


def conv_prefill(
    x: Tensor, weight: Tensor, history: Tensor | None, _: None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    starts = bounds(x, cu_seqlens)
    slots = conv_slots(history, x, weight, len(starts) - 1)
    counts, batch, offsets = compute_causal_conv1d_metadata(starts.cpu(), device=x.device)
    out = causal_conv1d_fn(
        *(flat(x).T, flat(weight).float(), None, slots.pool.mT, starts),
        cache_indices=slots.indices,
        has_initial_state=torch.full_like(slots.indices, history is not None, dtype=torch.bool),
        activation="silu",
        metadata=SimpleNamespace(nums_dict=counts, batch_ptr=batch, token_chunk_offset_ptr=offsets),
    )
    return out.T.reshape(x.shape), slots.read()


def conv_prefill_qkv(
    x: Tensor, weight: Tensor, history: Tensor | None, _: None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """K3's: q, k and v in one launch, with a float32 history. Each gets a plane of the result."""
    from vllm.models.kimi_k3.nvidia.ops.kda_conv import packed_causal_conv1d_fn

    starts = bounds(x, cu_seqlens)
    slots = conv_slots(history, x, weight, len(starts) - 1)
    slots.pool = slots.pool.float()
    planes = packed_causal_conv1d_fn(
        *(flat(x), flat(weight).float(), None, slots.pool.mT, starts, slots.indices),
        has_initial_state=torch.full_like(slots.indices, history is not None, dtype=torch.bool),
        part_dim=x.shape[2] // 3,
    )
    return planes.transpose(0, 1).reshape(x.shape), slots.read()


def conv_decode(x: Tensor, weight: Tensor, history: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update

    slots = Slots(history)
    out = causal_conv1d_update(
        flat(x), slots.pool.mT, flat(weight).float(), None, "silu", slots.indices
    )
    return out.reshape(x.shape), slots.read()


@caches.mla_decode
def mla_decode(out: Tensor, q: Tensor, keys: Tensor, visible: Tensor, scale: float) -> None:
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    rank, page_size, splits = out.shape[2], 16, 3
    cache, table, lengths = caches.paged(keys, visible, page_size)
    cache = cache[:, :, None]
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    partial = lse.new_full((*lse.shape, splits, rank + 1), torch.nan)
    decode_attention_fwd(
        *(q, cache, cache[..., :rank], out, lse, table, lengths, partial, splits, scale, page_size),
        is_mla=True,
    )


def merge_attention(
    prefix: Tensor, prefix_lse: Tensor, suffix: Tensor, suffix_lse: Tensor
) -> tuple[Tensor, Tensor]:
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    prefix, suffix = flat(prefix[None]), flat(suffix[None])
    out, lse = torch.full_like(prefix, torch.nan), torch.full_like(prefix_lse.T, torch.nan)
    merge_attn_states(out, prefix, prefix_lse.T, suffix, suffix_lse.T, lse)
    return out, lse.T


@routed_experts
def experts(chosen: Tensor, **arguments: Any) -> None:
    from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel

    invoke_fused_moe_triton_kernel(**arguments)


def residual_mix(
    blocks: tuple[Tensor, ...], running: Tensor, norm_weight: Tensor, query: Tensor, eps: float
) -> Tensor:
    from vllm.models.kimi_k3.nvidia.ops.attn_res import attn_res

    out = attn_res(
        prefix=flat(running),
        delta=None,
        blocks=caches.residual_bank(blocks),
        norm_weight=norm_weight,
        qk_weight=flat(query),
        output_norm_weight=None,
        num_blocks=len(blocks),
        block_write_idx=-1,
        eps=eps,
        output_norm_eps=eps,
    )
    return out.view(running.shape)


CHECKS = {
    "kda-prefill": ReadyCheck("kda_fused", kda_prefill, caches.KDA_HEAD | caches.NONE_EMPTY),
    "kda-prefill-empty": ReadyCheck(
        "kda_fused", kda_prefill, caches.KDA_HEAD | caches.ONE_EMPTY, known=caches.SHIFTED
    ),
    "kda-decode": ReadyCheck("kda_fused", kda_decode, caches.KDA_STEP),
    "kda-verify": ReadyCheck("kda_fused", kda_verify, caches.KDA_DRAFT),
    "conv-prefill": ReadyCheck("short_conv_silu", conv_prefill, caches.CONV | caches.NONE_EMPTY),
    "conv-prefill-empty": ReadyCheck(
        "short_conv_silu", conv_prefill, caches.CONV | caches.ONE_EMPTY, known=caches.STALE
    ),
    "conv-prefill-qkv": ReadyCheck(
        "short_conv_silu",
        conv_prefill_qkv,
        {"padded": False, "conv_width": 4, "channels": [192, 384]} | caches.NONE_EMPTY,
    ),
    "conv-decode": ReadyCheck("short_conv_silu", conv_decode, caches.CONV_STEP),
    "mla-decode": ReadyCheck("mla", mla_decode, caches.MLA_STEP),
    "merge-attention": ReadyCheck("merge_attention", merge_attention),
    "experts": ReadyCheck("experts", experts, {"gating": "silu"}),
    "residual-mix": ReadyCheck("attn_res", residual_mix),
}
