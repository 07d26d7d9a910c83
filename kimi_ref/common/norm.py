"""RMS normalisation."""

import torch
from torch import Tensor, nn

from kimi_ref.common.precision import upcast
from kimi_ref.common.shapes import check_shapes


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x^2) + eps), over the last axis. The weight follows the rounding."""
    check_shapes("*D D", x=x, weight=weight)
    u = upcast(x)
    return weight * (u * torch.rsqrt(u.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def torch_norm(kind: str, width: int, eps: float) -> nn.Module:
    """Torch's own norms, which round once, after the weight."""
    return nn.LayerNorm(width, eps) if kind == "layernorm" else nn.RMSNorm(width, eps)
