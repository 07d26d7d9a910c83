"""K3.1's indexer: a cheap score picks the keys that each query may attend to."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.attention import Visible, query_blocks
from kimi_ref.common.norm import torch_norm
from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.common.shapes import check_shapes
from kimi_ref.config import IndexerConfig
from kimi_ref.text.cache import append


def index_scores(q: Tensor, keys: Tensor, head_weights: Tensor) -> Tensor:
    """sum over heads of weight * relu(q . key), times (H * K)^-1/2.

    q [B, T, H, K]; keys [B, S, K]; head_weights [B, T, H] -> [B, T, S]
    """
    check_shapes("BTHK BSK BTH", q=q, keys=keys, head_weights=head_weights)
    matches = torch.einsum("bthk,bsk->bths", upcast(q), upcast(keys)).relu()
    scale = (q.shape[2] * q.shape[3]) ** -0.5
    return torch.einsum("bth,bths->bts", upcast(head_weights), matches) * scale


def top_keys(scores: Tensor, mask: Tensor, top_k: int) -> Tensor:
    """The best visible keys, the earlier one on a tie; -1 where too few are visible.

    scores, mask [B, T, S] -> [B, T, min(top_k, S)]
    """
    ranked = scores.masked_fill(~mask, -torch.inf).sort(dim=-1, descending=True, stable=True)
    chosen = ranked.indices[..., :top_k]
    return chosen.masked_fill(~mask.gather(-1, chosen), -1)


def select_keys(
    q: Tensor, keys: Tensor, head_weights: Tensor, visible: Visible, top_k: int
) -> Tensor:
    """`top_keys` of `index_scores`, a block of queries at a time."""
    blocks = [
        top_keys(index_scores(q[:, rows], keys, head_weights[:, rows]), visible(rows), top_k)
        for rows in query_blocks(q.shape[1], keys.shape[0] * keys.shape[1] * q.shape[2])
    ]
    return torch.cat(blocks, dim=1)


def selection_mask(chosen: Tensor, keys: int) -> Tensor:
    """chosen [..., k], where -1 is no key -> [..., keys]"""
    empty = F.pad(torch.zeros_like(chosen[..., :1], dtype=torch.bool), (0, keys))
    return empty.scatter(-1, chosen + 1, True)[..., 1:]


class Indexer(nn.Module):
    def __init__(self, width: int, query_width: int, config: IndexerConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.wq_b = nn.Linear(query_width, config.heads * config.head_dim, bias=False)
        self.wk = nn.Linear(width, config.head_dim, bias=False)
        self.k_norm = torch_norm(config.norm, config.head_dim, config.norm_eps)
        self.store = Op(append)
        self.weights_proj = nn.Linear(width, config.heads, bias=False)
        self.choose = Op(select_keys, top_k=config.top_k)

    def forward(
        self, x: Tensor, q_latent: Tensor, visible: Visible, past_keys: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """x [B, T, D]; q_latent [B, T, q_rank] -> chosen [B, T, k], all index keys [B, S, K]"""
        q = self.wq_b(q_latent).unflatten(-1, (self.heads, -1))
        keys = self.store(self.k_norm(self.wk(x)), past_keys)
        return self.choose(q, keys, self.weights_proj(x), visible), keys
