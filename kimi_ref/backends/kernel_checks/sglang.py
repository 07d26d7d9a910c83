"""The Triton kernels that SGLang runs for Kimi."""

from types import SimpleNamespace
from typing import Any

import torch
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
from kimi_ref.config import MoEConfig

Pair = tuple[Tensor, Tensor]


def kda_prefill(*args: Any) -> Pair:
    from sglang.kernels.ops.attention.fla.kda import chunk_kda

    q, k, v, f, beta, a_log, dt_bias, bound, state, cu_seqlens = args
    starts = bounds(q, cu_seqlens)
    slots = Slots(kda_states(state, k, v, starts))
    out = chunk_kda(
        *(flat(x)[None] for x in (q, k, v, f, beta)),
        A_log=a_log,
        dt_bias=dt_bias,
        lower_bound=bound,
        initial_state=slots.pool,
        initial_state_indices=slots.indices,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=starts,
    )
    return out.view(v.shape), slots.read().mT


def kda_decode(*args: Any) -> Pair:
    from sglang.kernels.ops.attention.fla.fused_recurrent import fused_recurrent_kda_packed_decode

    q, k, v, f, beta, a_log, dt_bias, bound, state, cu_seqlens = args
    slots = Slots(kda_states(state, k, v, bounds(q, cu_seqlens)))
    qkv = caches.packed_qkv(q, k, v)
    out = torch.full_like(flat(v)[:, None], torch.nan)
    fused_recurrent_kda_packed_decode(
        *(qkv, flat(f).flatten(1), flat(logit(beta)), a_log, dt_bias, q.shape[3] ** -0.5),
        *(slots.pool, out, slots.indices),
        use_qk_l2norm_in_kernel=True,
        lower_bound=bound,
    )
    return out.view(v.shape), slots.read().mT


def kda_recurrent(*args: Any) -> Pair:
    from sglang.kernels.ops.attention.linear import fused_sigmoid_gating_recurrent as recurrent

    q, k, v, f, beta, a_log, dt_bias, bound, state, cu_seqlens = args
    starts = bounds(q, cu_seqlens)
    slots = Slots(kda_states(state, k, v, starts))
    out = recurrent.fused_sigmoid_gating_delta_rule_update(
        q=flat(q)[None],
        k=flat(k)[None],
        v=flat(v)[None],
        a=flat(f).flatten(1),
        b=flat(logit(beta)),
        A_log=a_log,
        dt_bias=dt_bias,
        lower_bound=bound,
        softplus_beta=1.0,
        softplus_threshold=20.0,
        initial_state_source=slots.pool,
        initial_state_indices=slots.indices,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=starts,
        is_kda=True,
    )
    return out.reshape(v.shape), slots.read().mT


def conv_prefill(
    x: Tensor, weight: Tensor, history: Tensor | None, _: None, cu_seqlens: Tensor | None
) -> Pair:
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_fn

    starts = bounds(x, cu_seqlens)
    slots = conv_slots(history, x, weight, len(starts) - 1)
    out = causal_conv1d_fn(
        *(flat(x).T, flat(weight).float(), None, slots.pool.mT, starts, starts.diff().tolist()),
        cache_indices=slots.indices,
        has_initial_state=torch.full_like(slots.indices, history is not None, dtype=torch.bool),
        activation="silu",
    )
    return out.T.reshape(x.shape), slots.read()


def conv_decode(x: Tensor, weight: Tensor, history: Tensor, *_: Any) -> Pair:
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update

    slots = Slots(history)
    out = causal_conv1d_update(
        flat(x), slots.pool.mT, flat(weight).float(), None, "silu", conv_state_indices=slots.indices
    )
    return out.reshape(x.shape), slots.read()


@caches.mla_decode
def mla_decode(out: Tensor, q: Tensor, keys: Tensor, visible: Tensor, scale: float) -> None:
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    rank, splits = out.shape[2], 3
    cache, table, lengths = caches.paged(keys, visible, page_size=1)
    used = torch.arange(table.shape[1], device=q.device) < lengths[:, None]
    partial = q.new_full((*q.shape[:2], splits, rank), torch.nan, dtype=torch.float32)
    decode_attention_fwd(
        *(q, cache, cache[..., :rank], out),
        kv_indptr=torch.cat([lengths.new_zeros(1), lengths.cumsum(0).int()]),
        kv_indices=table[used].long(),
        attn_logits=partial,
        attn_lse=partial[..., 0].clone(memory_format=torch.contiguous_format),
        num_kv_splits=torch.full_like(lengths, splits),
        max_kv_splits=splits,
        sm_scale=scale,
        k_scale=1.0,
        v_scale=1.0,
        has_mla=True,
    )


def merge_attention(*parts: Tensor) -> Pair:
    from sglang.kernels.ops.attention.merge_state import merge_state_triton

    return merge_state_triton(*(flat(x[None]) for x in parts))


def router(x: Tensor, weight: Tensor, bias: Tensor, config: MoEConfig) -> Pair:
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate, moe_route_radix

    if not x.is_cuda:  # at K3's sizes it would compile a CUDA kernel, whatever the device
        moe_route_radix.covered = lambda *_: False
    weights, chosen = moe_fused_gate(
        *(x.float() @ weight.float().T, bias, config.top_k, config.scoring),
        renormalize=config.renormalize and config.top_k > 1,  # as Moonshot's code has it
        routed_scaling_factor=config.routed_scale,
        apply_routed_scaling_factor_on_output=True,
        num_expert_group=config.groups,
        topk_group=config.top_groups,
    )
    return chosen, weights


def _moe_kernels() -> Any:
    from sglang.kernels.ops.moe import fused_moe_triton_kernels

    return fused_moe_triton_kernels


def _grouped_product(chosen: Tensor, **arguments: Any) -> None:
    _moe_kernels().invoke_fused_moe_kernel(bias=None, B_zp=None, topk_ids=chosen, **arguments)


def _activate(gate_and_up: Tensor) -> Tensor:
    out = gate_and_up.new_full((len(gate_and_up), gate_and_up.shape[1] // 2), torch.nan)
    _moe_kernels().act_and_mul_triton(gate_and_up, out, config={})
    return out


def _add_up(by_expert: Tensor) -> Tensor:
    out = by_expert.new_full((len(by_expert), by_expert.shape[2]), torch.nan)
    _moe_kernels().moe_sum_reduce_triton(by_expert, out, routed_scaling_factor=1.0)
    return out


def situ(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float | None) -> Tensor:
    """K3's activation, as it runs between the experts' two Marlin products."""
    from sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe import situ_and_mul

    out = gate.new_full(gate.shape, torch.nan)
    situ_and_mul(out, torch.cat([gate, up], 1).contiguous(), gate_cap, up_cap)
    return out


def residual_mix(
    blocks: tuple[Tensor, ...], running: Tensor, norm_weight: Tensor, query: Tensor, eps: float
) -> Tensor:
    from sglang.srt.layers.attn_residual import _mix_fused

    norm = SimpleNamespace(weight=norm_weight, variance_epsilon=eps)
    bank, projection = caches.residual_bank(blocks), SimpleNamespace(weight=query)
    return _mix_fused(flat(running), bank, len(blocks), projection, norm).view(running.shape)


_BOUNDED = caches.KDA_HEAD | {"lower_bound": -5.0}

CHECKS = {
    "kda-prefill": ReadyCheck("kda_fused", kda_prefill, _BOUNDED | caches.NONE_EMPTY),
    "kda-prefill-empty": ReadyCheck(
        "kda_fused", kda_prefill, _BOUNDED | caches.ONE_EMPTY, known=caches.SHIFTED
    ),
    "kda-prefill-unbounded": ReadyCheck(
        "kda_fused",
        kda_prefill,
        caches.KDA_HEAD | {"lower_bound": None} | caches.NONE_EMPTY,
        known="on small grids, a sum of log-decays is clamped to 126 powers of two",
    ),
    "kda-decode": ReadyCheck("kda_fused", kda_decode, caches.KDA_STEP),
    "kda-recurrent": ReadyCheck("kda_fused", kda_recurrent, caches.KDA_DRAFT),
    "conv-prefill": ReadyCheck("short_conv_silu", conv_prefill, caches.CONV | caches.NONE_EMPTY),
    "conv-prefill-empty": ReadyCheck(
        "short_conv_silu", conv_prefill, caches.CONV | caches.ONE_EMPTY, known=caches.STALE
    ),
    "conv-decode": ReadyCheck("short_conv_silu", conv_decode, caches.CONV_STEP),
    "mla-decode": ReadyCheck("mla", mla_decode, caches.MLA_STEP),
    "merge-attention": ReadyCheck("merge_attention", merge_attention),
    "router": ReadyCheck("router", router, {"scoring": "sigmoid"}),
    "experts": ReadyCheck(
        "experts", routed_experts(_grouped_product, _activate, _add_up), {"gating": "silu"}
    ),
    "situ": ReadyCheck("situ", situ),
    "residual-mix": ReadyCheck("attn_res", residual_mix, {"width": [1024, 2048]}),
    "residual-mix-any-width": ReadyCheck(
        "attn_res",
        residual_mix,
        {"width": [512, 1536]},
        known="channels past the last multiple of 1,024 are never written",
    ),
}
