"""Attention and the indexer in linear memory: a block of queries at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.attention import ALL_QUERIES, Visible, attention, whole_attention

# A block holds at most this many scores, and this many queries.
BLOCK_SCORES, BLOCK_QUERIES = 2**22, 256


def query_blocks(queries: int, scores_per_query: int) -> list[slice]:
    if torch.compiler.is_exporting():  # a graph cannot loop over a length that varies
        return [ALL_QUERIES]
    step = max(1, min(BLOCK_SCORES // scores_per_query, BLOCK_QUERIES))
    return [slice(start, start + step) for start in range(0, queries, step)]


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None
) -> Tensor:
    """`attention` through torch's fused kernel."""
    q, k, v = (x.transpose(1, 2).expand(-1, q.shape[2], -1, -1) for x in (q, k, v))
    per_head = None if mask is None else mask[:, None]
    return F.scaled_dot_product_attention(q, k, v, per_head, scale=scale).transpose(1, 2)


def blocked_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Visible) -> Tensor:
    """`whole_attention`, a block of queries at a time, each over only the keys that it can see."""
    if torch.compiler.is_exporting():  # a graph cannot look at the mask's values
        return whole_attention(q, k, v, scale, visible)
    (batch, queries, heads, _), (_, length, _, width) = q.shape, v.shape
    # On a CPU, the fused kernel never holds all of a block's scores. It is not used in 16 bits,
    # where the definition rounds the scores and the kernel does not.
    fused = q.dtype.itemsize > 2 and q.is_cpu and width <= k.shape[-1]
    if fused and width < k.shape[-1]:  # it needs values as wide as the keys
        v = F.pad(v, (0, k.shape[-1] - width))
    kernel: Callable[..., Tensor] = fused_attention if fused else attention
    blocks = []
    for rows in query_blocks(queries, batch * length * (1 if fused else heads)):
        keys, mask = _keys_in_sight(visible(rows))
        blocks.append(kernel(q[:, rows], k[:, keys], v[:, keys], scale, mask)[..., :width])
    return torch.cat(blocks, dim=1)


def _keys_in_sight(mask: Tensor) -> tuple[slice, Tensor | None]:
    """The range of keys that any query sees, and the mask over it: None if it hides nothing."""
    flags = mask.view(torch.uint8)  # bytes reduce much faster than booleans
    seen = flags.amax((0, 1))
    keys = slice(int(seen.argmax()), len(seen) - int(seen.flip(0).argmax()))
    return keys, None if flags[..., keys].amin() else mask[..., keys]


def choose_in_blocks(
    choose: Callable[..., Tensor],
    q: Tensor,
    keys: Tensor,
    head_weights: Tensor,
    visible: Visible,
    top_k: int,
) -> Tensor:
    """Run the indexer's `choose` on one block of queries after another."""

    def block(rows: slice) -> Tensor:
        return choose(q[:, rows], keys, head_weights[:, rows], lambda r: visible(rows)[:, r], top_k)

    scores_per_query = keys.shape[0] * keys.shape[1] * q.shape[2]
    return torch.cat([block(rows) for rows in query_blocks(q.shape[1], scores_per_query)], dim=1)
