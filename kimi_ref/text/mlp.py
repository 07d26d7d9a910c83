"""The gated MLP: down(activation(gate x, up x))."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.config import GatingConfig


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def situ(gate: Tensor, up: Tensor, gate_cap: float = 4.0, up_cap: float | None = 25.0) -> Tensor:
    """SwiGLU with each linear factor x softly capped, as cap * tanh(x / cap)."""
    a, u = upcast(gate), upcast(up)
    if up_cap is not None:
        u = up_cap * torch.tanh(u / up_cap)
    return (gate_cap * torch.tanh(a / gate_cap) * a.sigmoid() * u).to(gate.dtype)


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
