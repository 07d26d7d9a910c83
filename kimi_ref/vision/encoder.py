"""The tower: pre-norm transformer blocks over the patches of all items, packed end to end.

    q, k, v = wqkv(norm0(x))
    x = x + wo(attention(rope2d(q), rope2d(k), v))
    x = x + fc1(gelu(fc0(norm1(x))))

Attention is not causal, and stays within each image or clip. The GELU is the tanh approximation.
"""

from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common import checks
from kimi_ref.common.attention import attention
from kimi_ref.common.norm import torch_norm
from kimi_ref.common.op import Op
from kimi_ref.config import VisionConfig
from kimi_ref.fast.tower import item_attention, leaky_attention
from kimi_ref.vision.geometry import Geometry
from kimi_ref.vision.patch_embed import PatchEmbed
from kimi_ref.vision.rope2d import rope2d
from kimi_ref.vision.temporal_merge import merge_patches, merge_patches_by_lookup


@checks.item_attention
def attention_within_items(q: Tensor, k: Tensor, v: Tensor, item: Tensor, scale: float) -> Tensor:
    """Each patch sees every patch of its own item, in all frames, and no other.

    q, k, v [N, H, d]; item [N], the number of each patch's item -> [N, H, d]
    """
    same_item = item[:, None] == item
    return attention(q[None], k[None], v[None], scale, mask=same_item[None])[0]


@checks.item_attention
def attention_across_items(q: Tensor, k: Tensor, v: Tensor, item: Tensor, scale: float) -> Tensor:
    """What K2.5's eager fallback does: it adds the mask to the scores, which hides nothing."""
    same_item = item[:, None] == item
    return attention(q[None], k[None], v[None], scale, bias=same_item[None].to(q.dtype))[0]


class Block(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        c = config
        self.heads = c.heads
        self.norm0 = torch_norm(c.norm, c.width, c.norm_eps)
        self.wqkv = nn.Linear(c.width, 3 * c.attention_width, c.attention_bias)
        self.rope = Op(rope2d, theta=c.rope_theta)
        scale = (c.attention_width // c.heads) ** -0.5
        if c.attend_across_items:
            self.core = Op(attention_across_items, tuned=leaky_attention, scale=scale)
        else:
            self.core = Op(attention_within_items, tuned=item_attention, scale=scale)
        self.wo = nn.Linear(c.attention_width, c.width, c.attention_bias)
        self.norm1 = torch_norm(c.norm, c.width, c.norm_eps)
        self.mlp = nn.Sequential(
            OrderedDict(
                fc0=nn.Linear(c.width, c.mlp_width, c.mlp_bias),
                activation=Op(F.gelu, approximate="tanh"),
                fc1=nn.Linear(c.mlp_width, c.width, c.mlp_bias),
            )
        )

    def forward(self, x: Tensor, geometry: Geometry) -> Tensor:
        """x [N, D] -> [N, D]"""
        q, k, v = self.wqkv(self.norm0(x)).unflatten(1, (3, self.heads, -1)).unbind(1)
        q, k = self.rope(q, geometry.position), self.rope(k, geometry.position)
        x = x + self.wo(self.core(q, k, v, geometry.item).flatten(1))
        return x + self.mlp(self.norm1(x))


class Encoder(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_layernorm = torch_norm(config.norm, config.width, config.norm_eps)

    def forward(self, x: Tensor, geometry: Geometry) -> Tensor:
        for block in self.blocks:
            x = block(x, geometry)
        return self.final_layernorm(x)


class VisionTower(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.patch_embed = PatchEmbed(config)
        self.encoder = Encoder(config)
        self.merge = Op(merge_patches, tuned=merge_patches_by_lookup, block=config.merge_size)

    def forward(self, patches: Tensor, geometry: Geometry) -> Tensor:
        """patches [N, 3, P, P] -> [M, 4, D]"""
        x = self.encoder(self.patch_embed(patches, geometry), geometry)
        return self.merge(x, geometry)
