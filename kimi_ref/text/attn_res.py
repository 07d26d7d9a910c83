"""Attention residuals (K3): a sublayer reads a learned mix of the stream's history, not its sum.

The layers are grouped in blocks. The stream is kept as entries e_i: the embedding, the sum of
each finished block's outputs, and the running sum of the block in progress. With a learned query
of its own, each sublayer reads

    h = sum_i softmax_i(query . RMSNorm(e_i)) * e_i
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kimi_ref.common import checks
from kimi_ref.common.norm import RMSNorm, rms_norm
from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.config import TextConfig

Blocks = tuple[Tensor, ...]
"""The embedding and the finished blocks, each [B, T, D]. Empty without attention residuals."""


@checks.mix_residuals
def mix_residuals(
    blocks: Sequence[Tensor], running: Tensor, norm_weight: Tensor, query: Tensor, eps: float
) -> Tensor:
    """Each of blocks, and running, [B, T, D]; norm_weight [D]; query [1, D] -> h [B, T, D]"""
    entries = upcast(torch.stack([*blocks, running]))
    # The query joins the norm's weight, so the sum over channels is query . RMSNorm(e_i).
    scores = rms_norm(entries, upcast(norm_weight) * upcast(query[0]), eps).sum(-1, keepdim=True)
    return (scores.softmax(0) * entries).sum(0).to(running.dtype)


def residual_mix(config: TextConfig) -> tuple[RMSNorm, nn.Linear, Op]:
    """The norm, the query and the mix. Checkpoints give them no module of their own."""
    norm, query = RMSNorm(config.width, config.norm_eps), nn.Linear(config.width, 1, bias=False)
    return norm, query, Op(mix_residuals, eps=config.norm_eps)
