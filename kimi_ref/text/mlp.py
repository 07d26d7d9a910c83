"""The gated MLP, of the dense layers and of each expert: y = down(activation(gate x, up x))"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.config import GatingConfig


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """gate * sigmoid(gate) * up"""
    return F.silu(gate) * up


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """About x near zero, and never beyond +-cap."""
    return cap * torch.tanh(x / cap)


def situ(gate: Tensor, up: Tensor, gate_cap: float = 4.0, up_cap: float | None = 25.0) -> Tensor:
    """SwiGLU with its linear factors capped: soft_cap(gate) * sigmoid(gate) * soft_cap(up)"""
    g, u = upcast(gate), upcast(up)
    if up_cap is not None:
        u = soft_cap(u, up_cap)
    return (soft_cap(g, gate_cap) * g.sigmoid() * u).to(gate.dtype)


def gating(config: GatingConfig) -> Op:
    if config.kind == "situ":
        return Op(situ, gate_cap=config.gate_cap, up_cap=config.up_cap)
    return Op(swiglu)


class GatedMLP(nn.Module):
    def __init__(self, width: int, inner: int, config: GatingConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.activation = gating(config)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x), self.up_proj(x)))
