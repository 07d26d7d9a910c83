"""The stack of layers, and the residual state that passes between them."""

from typing import Any

from torch import Tensor, nn

from kimi_ref.common.norm import RMSNorm
from kimi_ref.common.op import Op
from kimi_ref.config import TextConfig
from kimi_ref.text.attn_res import mix_residuals
from kimi_ref.text.cache import Cache, KDACache, MLACache
from kimi_ref.text.kda import KDA
from kimi_ref.text.layout import Layout
from kimi_ref.text.mla import MLA
from kimi_ref.text.mlp import GatedMLP
from kimi_ref.text.moe import MoE

Blocks = tuple[Tensor, ...]
"""The finished blocks, each [B, T, D]. Empty without attention residuals."""


class _Reader(nn.Module):
    """Reads the residual stream. The releases keep each mix's weights beside it, not inside."""

    def add_mix(self, name: str, config: TextConfig) -> None:
        if config.block_size:
            self.add_module(f"{name}_res_norm", RMSNorm(config.width, config.norm_eps))
            self.add_module(f"{name}_res_proj", nn.Linear(config.width, 1, bias=False))
            self.add_module(f"{name}_mix", Op(mix_residuals, eps=config.norm_eps))

    def read(self, name: str, x: Tensor, blocks: Blocks) -> Tensor:
        if not blocks:
            return x
        norm, query = getattr(self, f"{name}_res_norm"), getattr(self, f"{name}_res_proj")
        return getattr(self, f"{name}_mix")(blocks, x, norm.weight, query.weight)


class Layer(_Reader):
    def __init__(self, config: TextConfig, number: int) -> None:
        super().__init__()
        c = config
        self.opens_block = c.block_size is not None and number % c.block_size == 0
        self.add_mix("self_attention", c)
        self.input_layernorm = RMSNorm(c.width, c.norm_eps)
        self.self_attn = (
            KDA(c.width, c.kda)
            if c.kda and number in c.kda_layers
            else MLA(c.width, c.mla, c.indexer if number in c.sparse_layers else None)
        )
        self.add_mix("mlp", c)
        self.post_attention_layernorm = RMSNorm(c.width, c.norm_eps)
        if c.moe and number in c.moe_layers:
            self.feed_forward_name: str = c.moe.name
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
        """x [B, T, D] is the running sum: the whole stream, unless there are blocks."""
        h = self.read("self_attention", x, blocks)
        out, cache = self.self_attn(self.input_layernorm(h), layout, cache)
        x, blocks = (out, (*blocks, x)) if self.opens_block else (x + out, blocks)
        h = self.read("mlp", x, blocks)
        return x + self.feed_forward(self.post_attention_layernorm(h)), blocks, cache


class Decoder(_Reader):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        self.layers = nn.ModuleList(Layer(config, number) for number in range(config.layers))
        self.add_mix("output_attn", config)
        self.norm = RMSNorm(config.width, config.norm_eps)

    def finish(self, x: Tensor, blocks: Blocks) -> Tensor:
        """What the head reads, from the last layer's residual state."""
        return self.norm(self.read("output_attn", x, blocks))

    def forward(
        self, x: Tensor, layout: Layout, cache: Cache | None = None
    ) -> tuple[Tensor, Cache]:
        """Embeddings [B, T, D] -> normalised hidden states [B, T, D]."""
        x = x.masked_fill(~layout.real[..., None], 0)  # padding may hold anything
        blocks: Blocks = ()
        states = []
        for number, layer in enumerate(self.layers):
            x, blocks, state = layer(x, blocks, layout, cache.layers[number] if cache else None)
            states.append(state)
        return self.finish(x, blocks), Cache(layout, tuple(states))
