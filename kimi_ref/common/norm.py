"""RMS normalisation, over the last axis: y = weight * x / sqrt(mean(x^2) + eps)"""

import torch
from torch import Tensor, nn

from kimi_ref.common import checks
from kimi_ref.common.precision import upcast


@checks.rms_norm
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x [..., D]; weight [D] -> [..., D]

    In 16 bits, x is normalised in float32 and rounded before the weight multiplies it.
    """
    u = upcast(x)
    normalised = u * torch.rsqrt(u.square().mean(-1, keepdim=True) + eps)
    return weight * normalised.to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def torch_norm(kind: str, width: int, eps: float) -> nn.Module:
    """Torch's own norms, which the tower and the indexer use. They round only their result."""
    return nn.LayerNorm(width, eps) if kind == "layernorm" else nn.RMSNorm(width, eps)
