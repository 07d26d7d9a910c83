"""Attention residuals: a layer reads a learned mix of the finished blocks and the running sum."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kimi_ref.common.norm import rms_norm
from kimi_ref.common.precision import upcast
from kimi_ref.common.shapes import check_shapes


def mix_residuals(
    blocks: Sequence[Tensor], running: Tensor, norm_weight: Tensor, query: Tensor, eps: float
) -> Tensor:
    """A softmax-weighted mean. Entries are scored normalised, but averaged as they are.

    each block and running [B, T, D]; norm_weight [D]; query [1, D] -> [B, T, D]
    """
    check_shapes("*D D 1D", running=running, norm_weight=norm_weight, query=query)
    entries = upcast(torch.stack([*blocks, running]))
    scores = rms_norm(entries, upcast(norm_weight) * upcast(query[0]), eps).sum(-1, keepdim=True)
    return (scores.softmax(0) * entries).sum(0).to(running.dtype)
