"""Softmax attention: the definition, and the same in blocks of queries for linear memory."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.precision import upcast

Visible = Callable[[slice], Tensor]
"""Gives the mask [B, t, S] of a slice of queries, so that the whole mask need never exist."""

BLOCK_SCORES, BLOCK_QUERIES = 2**22, 256  # the most that a block holds of each


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    """softmax(scale * q k^T) v over the keys where `mask` is true.

    q [B, T, H, K]; k [B, S, H or 1, K]; v [B, S, H or 1, V]; mask [B, T, S] -> [B, T, H, V]
    """
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * scale
    if mask is not None:
        scores = scores.masked_fill(~mask[:, None], -torch.inf)
    return (upcast(scores).softmax(-1).to(v.dtype) @ v.transpose(1, 2)).transpose(1, 2)


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None
) -> Tensor:
    """`attention` through torch's fused kernel."""
    q, k, v = (x.transpose(1, 2).expand(-1, q.shape[2], -1, -1) for x in (q, k, v))
    per_head = None if mask is None else mask[:, None]
    return F.scaled_dot_product_attention(q, k, v, per_head, scale=scale).transpose(1, 2)


def query_blocks(queries: int, scores_per_query: int) -> list[slice]:
    if torch.compiler.is_exporting():  # a graph cannot loop over a length that varies
        return [slice(None)]
    step = max(1, min(BLOCK_SCORES // scores_per_query, BLOCK_QUERIES))
    return [slice(start, start + step) for start in range(0, queries, step)]


def blocked_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Visible) -> Tensor:
    """`attention`, a block of queries at a time, each over only the keys that it can see."""
    if torch.compiler.is_exporting():
        return attention(q, k, v, scale, visible(slice(None)))
    (batch, queries, heads, _), (_, length, _, width) = q.shape, v.shape
    # The fused kernel skips the rounding of 16-bit scores. On a CPU it never holds all of them.
    fused = q.dtype.itemsize > 2 and q.is_cpu and width <= k.shape[-1]
    if fused and width < k.shape[-1]:  # it needs values as wide as the keys
        v = F.pad(v, (0, k.shape[-1] - width))
    kernel, blocks = fused_attention if fused else attention, []
    for rows in query_blocks(queries, batch * length * (1 if fused else heads)):
        keys, mask = _seen(visible(rows))
        blocks.append(kernel(q[:, rows], k[:, keys], v[:, keys], scale, mask)[..., :width])
    return torch.cat(blocks, dim=1)


def _seen(mask: Tensor) -> tuple[slice, Tensor | None]:
    """The span of keys that any query sees, and the mask over it unless that hides nothing."""
    flags = mask.view(torch.uint8)  # bytes reduce much faster than booleans
    seen = flags.amax((0, 1))
    keys = slice(int(seen.argmax()), len(seen) - int(seen.flip(0).argmax()))
    return keys, None if flags[..., keys].amin() else mask[..., keys]
