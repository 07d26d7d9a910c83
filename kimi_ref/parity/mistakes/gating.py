"""Mistakes in the activation of the gated MLPs: dense, shared and routed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.parity.mistakes.catalogue import Constant, Site, mistake
from kimi_ref.parity.run.edits import Call, intercept, replace_forward
from kimi_ref.text.mlp import situ, swiglu

GATING = r"layers\..*(mlp|experts)\.activation$"
CAP_BOUNDS = (0.5, 200.0)


def _is_situ(site: Site) -> bool:
    return site.module.fn is situ


def _has_up_cap(site: Site) -> bool:
    return _is_situ(site) and site.module.constants["up_cap"] is not None


@mistake(Op, "Swap gate and up back: w1 is the gate, w3 is up.", path=GATING)
def gate_and_up_swapped(site: Site) -> None:
    intercept(site.module, lambda call: call(gate=call.up, up=call.gate))


@mistake(Op, "Gate with SiLU, not GELU.", path=GATING, when=lambda site: not _is_situ(site))
def gelu_for_silu(site: Site) -> None:
    replace_forward(site.module, lambda gate, up: F.gelu(gate) * up)


@mistake(Op, "Use SiTU, with its two tanh caps, not SwiGLU.", path=GATING, when=_is_situ)
def swiglu_for_situ(site: Site) -> None:
    replace_forward(site.module, swiglu)


@mistake(Op, "Cap SiTU's up branch too, with linear_beta.", path=GATING, when=_has_up_cap)
def situ_up_cap_dropped(site: Site) -> None:
    site.module.constants["up_cap"] = None


@mistake(Op, "Cap the gate with beta and up with linear_beta.", path=GATING, when=_has_up_cap)
def situ_caps_swapped(site: Site) -> None:
    caps = site.module.constants
    caps["gate_cap"], caps["up_cap"] = caps["up_cap"], caps["gate_cap"]


@mistake(Op, "Take SiTU's sigmoid of the gate before it is capped.", path=GATING, when=_is_situ)
def situ_sigmoid_of_capped_gate(site: Site) -> None:
    def activation(call: Call) -> Tensor:
        a, cap = upcast(call.gate), site.module.constants["gate_cap"]
        capped = cap * torch.tanh(a / cap)
        ratio = (F.logsigmoid(capped) - F.logsigmoid(a).clamp(min=-80)).exp()
        return (call(gate=a, up=upcast(call.up)) * ratio).to(call.gate.dtype)

    intercept(site.module, activation)


@mistake(
    Op,
    "Cap SiTU's gate at {right}; the backend's cap is {value}.",
    path=GATING,
    when=_is_situ,
    constant=Constant(
        lambda site: site.module.constants["gate_cap"], (1.0, 7.0), bounds=CAP_BOUNDS
    ),
)
def situ_gate_cap(site: Site, value: float) -> None:
    site.module.constants["gate_cap"] = value


@mistake(
    Op,
    "Cap SiTU's up branch at {right}; the backend's cap is {value}.",
    path=GATING,
    when=_has_up_cap,
    constant=Constant(lambda site: site.module.constants["up_cap"], (7.0, 50.0), bounds=CAP_BOUNDS),
)
def situ_up_cap(site: Site, value: float) -> None:
    site.module.constants["up_cap"] = value
