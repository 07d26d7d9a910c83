"""The decoder: a stack of pre-norm layers on a residual stream x, then one more norm.

    x = x + Attention(RMSNorm(x))          MLA or KDA
    x = x + FeedForward(RMSNorm(x))        a gated MLP, or a mixture of experts

With attention residuals, x starts again from zero at each block of layers, and each RMSNorm
reads a mix of x and the finished blocks: see `attn_res`.
"""

from typing import Any

from torch import Tensor, nn

from kimi_ref.common.norm import RMSNorm
from kimi_ref.config import TextConfig
from kimi_ref.text.attn_res import Blocks, residual_mix
from kimi_ref.text.cache import Cache, KDACache, MLACache
from kimi_ref.text.kda import KDA
from kimi_ref.text.layout import Layout
from kimi_ref.text.mla import MLA
from kimi_ref.text.mlp import GatedMLP
from kimi_ref.text.moe import MoE


class Layer(nn.Module):
    def __init__(self, config: TextConfig, number: int) -> None:
        super().__init__()
        c = config
        self.opens_block = c.block_size is not None and number % c.block_size == 0
        if c.block_size:
            norm, query, mix = residual_mix(c)
            self.self_attention_res_norm, self.self_attention_res_proj = norm, query
            self.self_attention_mix = mix
        self.input_layernorm = RMSNorm(c.width, c.norm_eps)
        self.self_attn = (
            KDA(c.width, c.kda)
            if c.kda and number in c.kda_layers
            else MLA(c.width, c.mla, c.indexer if number in c.sparse_layers else None)
        )
        if c.block_size:
            self.mlp_res_norm, self.mlp_res_proj, self.mlp_mix = residual_mix(c)
        self.post_attention_layernorm = RMSNorm(c.width, c.norm_eps)
        if c.moe and number in c.moe_layers:
            self.feed_forward_name: str = c.moe.name  # checkpoints differ in what they call it
            self.add_module(c.moe.name, MoE(c.width, c.moe, c.gating))
        else:
            self.feed_forward_name = "mlp"
            self.mlp = GatedMLP(c.width, c.dense_width, c.gating)

    @property
    def feed_forward(self) -> nn.Module:
        return self.get_submodule(self.feed_forward_name)

    def forward(
        self, x: Tensor, blocks: Blocks = (), layout: Layout | None = None, cache: Any = None
    ) -> tuple[Tensor, Blocks, MLACache | KDACache]:
        """x [B, T, D] and the finished blocks -> the same after this layer, and its cache."""
        h = x
        if blocks:
            norm, query = self.self_attention_res_norm, self.self_attention_res_proj
            h = self.self_attention_mix(blocks, x, norm.weight, query.weight)
        attended, cache = self.self_attn(self.input_layernorm(h), layout, cache)
        if self.opens_block:
            blocks, x = (*blocks, x), attended
        else:
            x = x + attended
        h = x
        if blocks:
            h = self.mlp_mix(blocks, x, self.mlp_res_norm.weight, self.mlp_res_proj.weight)
        x = x + self.feed_forward(self.post_attention_layernorm(h))
        return x, blocks, cache


class Decoder(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        self.layers = nn.ModuleList(Layer(config, number) for number in range(config.layers))
        if config.block_size:
            norm, query, mix = residual_mix(config)
            self.output_attn_res_norm, self.output_attn_res_proj = norm, query
            self.output_attn_mix = mix
        self.norm = RMSNorm(config.width, config.norm_eps)

    def finish(self, x: Tensor, blocks: Blocks) -> Tensor:
        """What the head reads, from what the last layer returned."""
        if blocks:
            norm, query = self.output_attn_res_norm, self.output_attn_res_proj
            x = self.output_attn_mix(blocks, x, norm.weight, query.weight)
        return self.norm(x)

    def forward(
        self, x: Tensor, layout: Layout, cache: Cache | None = None
    ) -> tuple[Tensor, Cache]:
        """Embeddings [B, T, D] -> normalised hidden states [B, T, D]."""
        x = x.masked_fill(~layout.real[..., None], 0)  # padding may hold anything, even NaN
        blocks: Blocks = ()
        caches = []
        for number, layer in enumerate(self.layers):
            x, blocks, updated = layer(x, blocks, layout, cache.layers[number] if cache else None)
            caches.append(updated)
        return self.finish(x, blocks), Cache(layout, tuple(caches))
