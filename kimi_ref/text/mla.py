"""Multi-head latent attention (MLA): all heads' keys and values come from one small latent.

A head's query and key have two parts. The "rope" part carries the position, and one rope key is
shared by all heads. The "nope" part carries none.

    q_nope, q_rope = W_qb RMSNorm(W_qa x)        for each head
    c, k_rope      = W_kva x                     once for all heads
    latent         = RMSNorm(c)
    k_nope, v      = W_kvb latent                for each head

    o = attention([q_nope, RoPE(q_rope)], [k_nope, RoPE(k_rope)], v)
    y = W_o o

Only the latent and the shared key are cached. Releases differ: some make q with one matrix, some
leave out RoPE, some multiply o by sigmoid(W_g x), and K3.1 has an `indexer` narrow the mask.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from kimi_ref.common import checks
from kimi_ref.common.attention import Visible, whole_attention
from kimi_ref.common.norm import RMSNorm
from kimi_ref.common.op import LinearMap, Op, apply_linear
from kimi_ref.common.rotation import rotate_pairs
from kimi_ref.config import IndexerConfig, MLAConfig
from kimi_ref.fast.attention import blocked_attention
from kimi_ref.text.cache import MLACache, append
from kimi_ref.text.indexer import Indexer, only_chosen
from kimi_ref.text.layout import Layout, causal_mask, unpadded_layout
from kimi_ref.text.rope import rope_table, yarn_magnitude


@checks.mla
def expanded_mla(
    q: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    kv_b: LinearMap,
    scale: float,
    visible: Visible | None = None,
    attend: Callable[..., Tensor] = blocked_attention,
) -> Tensor:
    """The definition of MLA: expand the latent into each head's keys and values, then attend.

    Args:
        q: [B, T, H, nope + rope], already rotated.
        latent: [B, S, R], already normalised. It holds the cached tokens, then the T new ones.
        shared_key: [B, S, rope], already rotated.
        kv_b: W_kvb [H * (nope + V), R].
        scale: of the scores; see `softmax_scale`.
        visible: the mask. By default it is causal.
        attend: `whole_attention`, or any function that equals it.

    Returns:
        o [B, T, H, V].
    """
    heads, nope = q.shape[2], q.shape[3] - shared_key.shape[2]
    kv = apply_linear(latent, kv_b).unflatten(-1, (heads, -1))
    k_nope, v = kv[..., :nope], kv[..., nope:]
    k_rope = shared_key[:, :, None].expand(-1, -1, heads, -1)
    k = torch.cat([k_nope, k_rope], dim=-1)
    return attend(q, k, v, scale, visible or causal_mask(q, k))


@checks.mla
def absorbed_mla(
    q: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    kv_b: Tensor,
    scale: float,
    visible: Visible | None = None,
    attend: Callable[..., Tensor] = blocked_attention,
) -> Tensor:
    """`expanded_mla` as engines decode it: every head attends to the latent itself.

    A head's rows of W_kvb are W_k and W_v. They can be applied to the query and to the output,
    and not to each cached token, because

        q_nope . (W_k latent) = (W_k^T q_nope) . latent
        sum_s p_s (W_v latent_s) = W_v (sum_s p_s latent_s)
    """
    heads, nope = q.shape[2], q.shape[3] - shared_key.shape[2]
    kv_b = kv_b.unflatten(0, (heads, -1))
    W_k, W_v = kv_b[:, :nope], kv_b[:, nope:]
    q_nope, q_rope = q[..., :nope], q[..., nope:]
    q = torch.cat([torch.einsum("bthn,hnr->bthr", q_nope, W_k), q_rope], dim=-1)
    k = torch.cat([latent, shared_key], dim=-1)[:, :, None]  # one head, which all queries share
    mean_latent = attend(q, k, latent[:, :, None], scale, visible or causal_mask(q, k))
    return torch.einsum("bthr,hvr->bthv", mean_latent, W_v)


def softmax_scale(config: MLAConfig) -> float:
    """1 / sqrt(nope + rope), in both forms, and even where the rope part is not rotated."""
    scale = (config.nope_dim + config.rope_dim) ** -0.5
    if config.rope and (yarn := config.rope.yarn):
        scale *= yarn_magnitude(yarn, yarn.mscale_all_dim) ** 2
    return scale


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * gate.sigmoid()


class MLA(nn.Module):
    def __init__(self, width: int, config: MLAConfig, indexer: IndexerConfig | None = None) -> None:
        super().__init__()
        self.config = c = config
        self.scale = softmax_scale(c)
        q_width = c.heads * (c.nope_dim + c.rope_dim)
        if c.q_rank is None:
            self.q_proj = nn.Linear(width, q_width, bias=False)
        else:
            self.q_a_proj = nn.Linear(width, c.q_rank, bias=False)
            self.q_a_layernorm = RMSNorm(c.q_rank, c.latent_eps)
            self.q_b_proj = nn.Linear(c.q_rank, q_width, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(width, c.kv_rank + c.rope_dim, bias=False)
        self.kv_a_layernorm = RMSNorm(c.kv_rank, c.latent_eps)
        self.table = Op(rope_table, width=c.rope_dim, config=c.rope) if c.rope else None
        self.rotate = Op(rotate_pairs)
        self.store_latent, self.store_key = Op(append), Op(append)
        self.indexer = Indexer(width, c.q_rank or width, indexer) if indexer else None

        self.kv_b_proj = nn.Linear(c.kv_rank, c.heads * (c.nope_dim + c.v_dim), bias=False)
        self.core = Op(whole_attention, tuned=blocked_attention)

        if c.output_gate:
            self.g_proj = nn.Linear(width, c.heads * c.v_dim, bias=False)
            self.gate = Op(sigmoid_gate)
        self.o_proj = nn.Linear(c.heads * c.v_dim, width, bias=False)

    def forward(
        self, x: Tensor, layout: Layout | None = None, cache: MLACache | None = None
    ) -> tuple[Tensor, MLACache]:
        """x [B, T, D] -> y [B, T, D], and the cache for the next call."""
        c = self.config
        layout = layout or unpadded_layout(x, cached=cache.latent.shape[1] if cache else 0)
        cached_latent, cached_key, index_keys = cache or (None, None, None)

        if c.q_rank is None:
            q_latent, q = x, self.q_proj(x)
        else:
            q_latent = self.q_a_layernorm(self.q_a_proj(x))
            q = self.q_b_proj(q_latent)
        q = q.unflatten(-1, (c.heads, -1))

        latent, k_rope = self.kv_a_proj_with_mqa(x).split([c.kv_rank, c.rope_dim], dim=-1)
        latent = self.store_latent(self.kv_a_layernorm(latent), cached_latent)

        if self.table:
            cos, sin = self.table(layout.positions, dtype=x.dtype)
            q_nope, q_rope = q[..., : c.nope_dim], q[..., c.nope_dim :]
            q = torch.cat([q_nope, self.rotate(q_rope, cos, sin)], dim=-1)
            k_rope = self.rotate(k_rope[:, :, None], cos, sin)[:, :, 0]  # as a single head
        shared_key = self.store_key(k_rope, cached_key)

        visible: Visible = layout.visible
        if self.indexer:
            chosen, index_keys = self.indexer(x, q_latent, visible, index_keys)
            visible = only_chosen(chosen, keys=latent.shape[1])

        kv_b = self.kv_b_proj
        if c.absorbed:
            o = absorbed_mla(q, latent, shared_key, kv_b.weight, self.scale, visible, self.core)
        else:
            o = expanded_mla(q, latent, shared_key, kv_b, self.scale, visible, self.core)

        o = o.flatten(2)
        if c.output_gate:
            o = self.gate(o, self.g_proj(x))
        return self.o_proj(o), MLACache(latent, shared_key, index_keys)
