"""Softmax attention, for each head:

    out = softmax(scale * q k^T) v        over the keys that each query may see

`kimi_ref.fast.attention` gives the same result in linear memory.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kimi_ref.common.precision import upcast


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """q [B, T, H, K]; k [B, S, H, K]; v [B, S, H, V] -> [B, T, H, V]

    mask [B, T, S] is true where a query sees a key, and bias [B, T, S] is added to the scores.
    If k and v have one head, all the query heads share it.
    """
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # heads before tokens
    scores = q @ k.mT * scale  # [B, H, T, S]
    if bias is not None:
        scores = scores + bias[:, None]
    if mask is not None:
        scores = scores.masked_fill(~mask[:, None], -torch.inf)
    probabilities = upcast(scores).softmax(-1).to(v.dtype)
    return (probabilities @ v).transpose(1, 2)


Visible = Callable[[slice], Tensor]
"""A mask, as a function from a slice of the queries to its rows [B, t, S].

The tuned forms ask for a few rows at a time, so that the whole mask never has to exist.
"""

ALL_QUERIES = slice(None)


def whole_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Visible) -> Tensor:
    """`attention`, for a mask that is given as a function."""
    return attention(q, k, v, scale, visible(ALL_QUERIES))
