"""The tower: pre-norm blocks over packed images and clips, each item attending to itself."""

from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.attention import blocked_attention
from kimi_ref.common.norm import torch_norm
from kimi_ref.common.op import Op
from kimi_ref.common.shapes import check_shapes
from kimi_ref.config import VisionConfig
from kimi_ref.vision.geometry import Geometry
from kimi_ref.vision.patch_embed import PatchEmbed
from kimi_ref.vision.rope2d import rope2d
from kimi_ref.vision.temporal_merge import temporal_merge


def item_attention(q: Tensor, k: Tensor, v: Tensor, item: Tensor, scale: float) -> Tensor:
    """Each patch sees every patch of its own item, in all frames.

    q, k, v [N, H, d]; item [N] -> [N, H, d]
    """
    check_shapes("NHd NHd NHV N", q=q, k=k, v=v, item=item)
    return blocked_attention(
        q[None], k[None], v[None], scale, lambda rows: (item[rows, None] == item)[None]
    )[0]


def leaky_attention(q: Tensor, k: Tensor, v: Tensor, item: Tensor, scale: float) -> Tensor:
    """K2.5's eager fallback: every patch is seen, and those of the same item score 1 more."""
    same = F.one_hot(item + 1).to(q.dtype)[:, None].expand(-1, q.shape[1], -1)
    # The bonus rides on extra channels, whose dot product is 1 within an item.
    q, k = (F.pad(x, (0, same.shape[-1])) for x in (q, k))
    same = F.pad(same, (v.shape[-1], 0))
    return item_attention(q + same / scale, k + same, v, item.clamp(max=0), scale)


class Block(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        c = config
        self.heads = c.heads
        self.norm0 = torch_norm(c.norm, c.width, c.norm_eps)
        self.wqkv = nn.Linear(c.width, 3 * c.attention_width, c.attention_bias)
        self.rope = Op(rope2d, theta=c.rope_theta)
        attend = leaky_attention if c.attend_across_items else item_attention
        self.core = Op(attend, scale=(c.attention_width // c.heads) ** -0.5)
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
        self.merge = Op(temporal_merge)

    def forward(self, patches: Tensor, geometry: Geometry) -> Tensor:
        """patches [N, 3, P, P] -> [M, 4, D]"""
        x = self.encoder(self.patch_embed(patches, geometry), geometry)
        return self.merge(x, geometry.merge_index, geometry.merge_weight)
