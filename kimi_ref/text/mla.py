"""Multi-head latent attention: every head's keys and values come from one small latent."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.attention import Visible, blocked_attention
from kimi_ref.common.norm import RMSNorm
from kimi_ref.common.op import Op
from kimi_ref.common.rotation import rotate_pairs
from kimi_ref.common.shapes import check_shapes
from kimi_ref.config import IndexerConfig, InputError, MLAConfig
from kimi_ref.text.cache import MLACache, append
from kimi_ref.text.indexer import Indexer, selection_mask
from kimi_ref.text.layout import Layout, plan_layout
from kimi_ref.text.rope import rope_table, yarn_magnitude


def softmax_scale(config: MLAConfig) -> float:
    """The rope part counts even where it is not rotated."""
    scale = (config.nope_dim + config.rope_dim) ** -0.5
    if config.rope and (yarn := config.rope.yarn):
        scale *= yarn_magnitude(yarn, yarn.mscale_all_dim) ** 2
    return scale


def _check(q: Tensor, latent: Tensor, shared_key: Tensor, kv_b: Tensor) -> None:
    check_shapes("BTHK BSR BSP OR", q=q, latent=latent, shared_key=shared_key, kv_b=kv_b)
    heads, nope = q.shape[2], q.shape[3] - shared_key.shape[2]
    if len(kv_b) % heads or not 0 <= nope < len(kv_b) // heads:
        raise InputError(f"kv_b: expected {heads} * ({nope} + V) rows, got {len(kv_b)}")


def _causal(q: Tensor, latent: Tensor) -> Visible:
    if q.shape[1] > latent.shape[1]:
        raise InputError(f"latent: must hold the cached tokens and then the {q.shape[1]} new ones")
    return Layout(q[..., 0, 0], torch.zeros_like(latent[..., 0])).visible


def keys_and_values(q: Tensor, kv: Tensor, shared_key: Tensor) -> tuple[Tensor, Tensor]:
    """kv [B, S, H * (nope + V)]; shared_key [B, S, rope] -> [B, S, H, nope + rope], [B, S, H, V]"""
    heads, nope = q.shape[2], q.shape[3] - shared_key.shape[2]
    kv = kv.unflatten(-1, (heads, -1))
    shared = shared_key[:, :, None].expand(-1, -1, heads, -1)
    return torch.cat([kv[..., :nope], shared], dim=-1), kv[..., nope:]


def expanded_mla(
    q: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    kv_b: Tensor,
    scale: float,
    visible: Visible | None = None,
) -> Tensor:
    """The definition: expand the latent into each head's keys and values, then attend.

    q [B, T, H, nope + rope]; latent [B, S, R]; shared_key [B, S, rope];
    kv_b [H * (nope + V), R] -> [B, T, H, V]. By default the queries are the last T, and causal.
    """
    _check(q, latent, shared_key, kv_b)
    k, v = keys_and_values(q, F.linear(latent, kv_b), shared_key)
    return blocked_attention(q, k, v, scale, visible or _causal(q, latent))


def absorbed_mla(
    q: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    kv_b: Tensor,
    scale: float,
    visible: Visible | None = None,
    attend: Callable[..., Tensor] = blocked_attention,
) -> Tensor:
    """`expanded_mla` with kv_b moved onto the query and the output: heads attend to the latent."""
    _check(q, latent, shared_key, kv_b)
    nope = q.shape[3] - shared_key.shape[2]
    kv_b = kv_b.unflatten(0, (q.shape[2], -1))
    folded = torch.einsum("bthn,hnr->bthr", q[..., :nope], kv_b[:, :nope])
    query = torch.cat([folded, q[..., nope:]], dim=-1)
    key = torch.cat([latent, shared_key], dim=-1)[:, :, None]
    out = attend(query, key, latent[:, :, None], scale, visible or _causal(q, latent))
    return torch.einsum("bthr,hvr->bthv", out, kv_b[:, nope:])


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
        self.core = Op(blocked_attention)
        if c.output_gate:
            self.g_proj = nn.Linear(width, c.heads * c.v_dim, bias=False)
            self.gate = Op(sigmoid_gate)
        self.o_proj = nn.Linear(c.heads * c.v_dim, width, bias=False)

    def forward(
        self, x: Tensor, layout: Layout | None = None, cache: MLACache | None = None
    ) -> tuple[Tensor, MLACache]:
        """x [B, T, D] -> [B, T, D]. Without a layout, every token is real."""
        c = self.config
        past_latent, past_key, index_keys = cache or (None, None, None)
        if layout is None:
            past = cache and plan_layout(torch.ones_like(cache.latent[..., 0], dtype=torch.bool))
            layout = plan_layout(torch.ones_like(x[..., 0], dtype=torch.bool), past=past)

        q_latent = x if c.q_rank is None else self.q_a_layernorm(self.q_a_proj(x))
        q = (self.q_proj if c.q_rank is None else self.q_b_proj)(q_latent)
        q = q.unflatten(-1, (c.heads, -1))
        latent, key = self.kv_a_proj_with_mqa(x).split([c.kv_rank, c.rope_dim], dim=-1)
        latent = self.store_latent(self.kv_a_layernorm(latent), past_latent)
        if self.table:
            cos, sin = self.table(layout.positions, dtype=x.dtype)
            turned = self.rotate(q[..., c.nope_dim :], cos, sin)
            q = torch.cat([q[..., : c.nope_dim], turned], dim=-1)
            key = self.rotate(key[:, :, None], cos, sin)[:, :, 0]
        key = self.store_key(key, past_key)

        visible: Visible = layout.visible
        if self.indexer:
            chosen, index_keys = self.indexer(x, q_latent, visible, index_keys)
            visible = lambda rows: selection_mask(chosen[:, rows], key.shape[1])  # noqa: E731

        if c.absorbed:
            kv_b = self.kv_b_proj.weight
            out = absorbed_mla(q, latent, key, kv_b, self.scale, visible, self.core)
        else:
            k, v = keys_and_values(q, self.kv_b_proj(latent), key)
            out = self.core(q, k, v, self.scale, visible)
        out = self.gate(out.flatten(2), self.g_proj(x)) if c.output_gate else out.flatten(2)
        return self.o_proj(out), MLACache(latent, key, index_keys)
