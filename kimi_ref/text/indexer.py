"""K3.1's indexer: a cheap score picks the keys that each query of MLA may attend to.

It has small heads of its own, which share one key for each token. For query t and key s:

    score[t, s] = sum over heads h of  w[t, h] * relu(q[t, h] . key[s])  / sqrt(H * K)

Each query keeps its top k among the keys that the causal mask lets it see.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common import checks
from kimi_ref.common.attention import ALL_QUERIES, Visible
from kimi_ref.common.norm import torch_norm
from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.config import IndexerConfig
from kimi_ref.fast.attention import choose_in_blocks
from kimi_ref.text.cache import append


@checks.index_scores
def index_scores(q: Tensor, keys: Tensor, head_weights: Tensor) -> Tensor:
    """q [B, T, H, K]; keys [B, S, K]; head_weights [B, T, H] -> [B, T, S], in at least float32"""
    H, K = q.shape[2:]
    matches = torch.einsum("bthk,bsk->bths", upcast(q), upcast(keys)).relu()
    return torch.einsum("bth,bths->bts", upcast(head_weights), matches) * (H * K) ** -0.5


def top_keys(scores: Tensor, mask: Tensor, top_k: int) -> Tensor:
    """The indices of the best visible keys, filled up with -1. On a tie, the earlier key wins.

    scores, mask [B, T, S] -> [B, T, min(top_k, S)]
    """
    ranked = scores.masked_fill(~mask, -torch.inf).sort(dim=-1, descending=True, stable=True)
    chosen = ranked.indices[..., :top_k]
    return chosen.masked_fill(~mask.gather(-1, chosen), -1)


def choose_keys(
    q: Tensor, keys: Tensor, head_weights: Tensor, visible: Visible, top_k: int
) -> Tensor:
    """The definition of the indexer's choice."""
    return top_keys(index_scores(q, keys, head_weights), visible(ALL_QUERIES), top_k)


def select_keys(
    q: Tensor, keys: Tensor, head_weights: Tensor, visible: Visible, top_k: int
) -> Tensor:
    """`choose_keys` in linear memory."""
    return choose_in_blocks(choose_keys, q, keys, head_weights, visible, top_k)


def selection_mask(chosen: Tensor, keys: int) -> Tensor:
    """Indices chosen [..., k] -> a mask [..., keys] that is true at each of them."""
    # One more column, in front, takes the entries that are -1. It is then dropped.
    empty = F.pad(torch.zeros_like(chosen[..., :1], dtype=torch.bool), (0, keys))
    return empty.scatter(-1, chosen + 1, True)[..., 1:]


def only_chosen(chosen: Tensor, keys: int) -> Visible:
    """The mask under which each query sees only its chosen keys [B, T, k]."""
    return lambda rows: selection_mask(chosen[:, rows], keys)


class Indexer(nn.Module):
    def __init__(self, width: int, query_width: int, config: IndexerConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.wq_b = nn.Linear(query_width, config.heads * config.head_dim, bias=False)
        self.wk = nn.Linear(width, config.head_dim, bias=False)
        self.k_norm = torch_norm(config.norm, config.head_dim, config.norm_eps)
        self.store = Op(append)
        self.weights_proj = nn.Linear(width, config.heads, bias=False)
        self.choose = Op(choose_keys, tuned=select_keys, top_k=config.top_k)

    def forward(
        self, x: Tensor, q_latent: Tensor, visible: Visible, past_keys: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """x [B, T, D]; q_latent [B, T, q_rank] -> chosen [B, T, k], all index keys [B, S, K]"""
        q = self.wq_b(q_latent).unflatten(-1, (self.heads, -1))
        keys = self.store(self.k_norm(self.wk(x)), past_keys)
        return self.choose(q, keys, self.weights_proj(x), visible), keys
