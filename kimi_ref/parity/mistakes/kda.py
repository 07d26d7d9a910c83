"""Mistakes in KDA's equations: the decay, the norms, the convolution, the rule and the gate."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.norm import rms_norm
from kimi_ref.common.precision import upcast
from kimi_ref.parity.mistakes.catalogue import EPS_BOUNDS, Constant, Site, mistake
from kimi_ref.parity.mistakes.kda_calls import Result, Tokens, first_state, replace_core
from kimi_ref.parity.run.edits import (
    Call,
    change_arguments,
    change_output,
    intercept,
    replace_forward,
)
from kimi_ref.text.kda import KDA, GatedRMSNorm, ShortConv, kda_log_decay


def _bound(site: Site) -> Any:
    return site.module.config.gate_lower_bound


def _per_channel(site: Site, wrong: Callable[[Tensor, Tensor], Tensor]) -> None:
    """`wrong(a_log [H], f)` gives an A_log for each of the H * K channels."""

    def decay(call: Call) -> Tensor:
        one_head_each = call.f.flatten(-2)[..., None]
        return call(f=one_head_each, a_log=wrong(call.a_log, call.f)).view(call.f.shape)

    intercept(site.module.decay, decay)


@mistake(KDA, "Index A_log by head: past the head count, its entries are only padding.")
def kda_a_log_per_channel(site: Site) -> None:
    _per_channel(site, lambda a, f: F.pad(a, (0, f.shape[-1] - len(a))).repeat(len(a)))


@mistake(KDA, "Load A_log; the backend's is zero.")
def kda_a_log_not_loaded(site: Site) -> None:
    change_arguments(site.module.decay, a_log=torch.zeros_like)


@mistake(KDA, "Add dt_bias before the decay's activation.")
def kda_dt_bias_dropped(site: Site) -> None:
    change_arguments(site.module.decay, dt_bias=torch.zeros_like)


@mistake(KDA, "The log-decay is bound * sigmoid(A z), not a softplus clamped there.", when=_bound)
def kda_decay_clamped_softplus(site: Site) -> None:
    def decay(call: Call) -> Tensor:
        return kda_log_decay(call.f, call.a_log, call.dt_bias).clamp(min=_bound(site))

    intercept(site.module.decay, decay)


@mistake(KDA, "Read gate_lower_bound: the log-decay is bound * sigmoid(A z).", when=_bound)
def kda_decay_unbounded(site: Site) -> None:
    site.module.decay.constants["lower_bound"] = None


@mistake(
    KDA,
    "Bound the log-decay at -{right}; the backend's bound is -{value}.",
    when=_bound,
    constant=Constant(lambda site: -_bound(site), (0.5,), relative=True, bounds=(0.1, 10)),
)
def kda_decay_bound(site: Site, value: float) -> None:
    site.module.decay.constants["lower_bound"] = -value


@mistake(KDA, "Decay each key channel by its own factor, not a head by one as Gated DeltaNet.")
def kda_decay_per_head(site: Site) -> None:
    change_output(site.module.decay, lambda g: g.mean(-1, keepdim=True).expand_as(g))


@mistake(KDA, "The log-decay is a natural logarithm: multiply by log2(e) before using exp2.")
def kda_decay_base_2(site: Site) -> None:
    change_output(site.module.decay, lambda g: g * 0.6931471805599453)


@mistake(KDA, "Add the L2 norm's eps to the sum of squares, not to their mean.")
def kda_l2_eps_on_mean(site: Site) -> None:
    kda_l2_eps(site, site.module.config.l2_eps * site.module.config.head_dim)


@mistake(
    KDA,
    "Use an eps of {right} in the L2 norm of q and k, "
    "or match the backend with --set l2_eps={value}.",
    constant=Constant(lambda site: site.module.config.l2_eps, (1e-5, 1e-6), bounds=EPS_BOUNDS),
)
def kda_l2_eps(site: Site, value: float) -> None:
    site.module.q_norm.constants["eps"] = site.module.k_norm.constants["eps"] = value


@mistake(KDA, "L2-normalise q and k in each head.")
def kda_l2_norm_dropped(site: Site) -> None:
    for norm in (site.module.q_norm, site.module.k_norm):
        replace_forward(norm, lambda x: x)


@mistake(KDA, "Scale q by head width^-1/2; the output norm hides all but its effect on eps.")
def kda_query_scale_dropped(site: Site) -> None:
    change_arguments(site.module.core, q=lambda q: q * q.shape[-1] ** 0.5)


@mistake(KDA, "Swap q and k back.")
def kda_query_and_key_swapped(site: Site) -> None:
    intercept(site.module.core, lambda call: call(q=call.k, k=call.q))


@mistake(KDA, "Write with strength beta = sigmoid(b_proj x), not with strength 1.")
def kda_beta_dropped(site: Site) -> None:
    change_output(site.module.beta, torch.ones_like)


@mistake(
    KDA,
    "Beta is a plain sigmoid; the backend's is {value} times it.",
    constant=Constant(lambda site: 1.0, (2.0,), bounds=(0.25, 4)),
)
def kda_beta_scale(site: Site, value: float) -> None:
    change_output(site.module.beta, lambda beta: beta * value)


def _rule(site: Site, step: Callable[..., tuple[Tensor, Tensor]]) -> None:
    """`step(state, decay, write)` gives the state that q reads and the next one.

    `write(s)` is what the delta rule adds after looking the key up in s.
    """

    def recurrence(tokens: Tokens, state: Tensor | None) -> Result:
        q, k, v, log_decay, beta = map(upcast, tokens)
        state = first_state(tokens, state)
        out = [v[:, :0]]
        for t in range(q.shape[1]):

            def write(s: Tensor, t: int = t) -> Tensor:
                error = v[:, t, :, None] - k[:, t, :, None] @ s
                return (beta[:, t, :, None] * k[:, t])[..., None] * error

            read, state = step(state, log_decay[:, t, :, :, None].exp(), write)
            out.append((q[:, t, :, None] @ read).transpose(1, 2) * q.shape[-1] ** -0.5)
        return torch.cat(out, dim=1).to(tokens.v.dtype), state

    replace_core(site, lambda _, tokens, state: recurrence(tokens, state))


@mistake(KDA, "Write v minus what the state already returns for k, not v itself.")
def kda_delta_correction_dropped(site: Site) -> None:
    _rule(site, lambda s, decay, write: (decay * s + write(torch.zeros_like(s)),) * 2)


@mistake(KDA, "Decay the state before the write, not after it.")
def kda_decay_after_write(site: Site) -> None:
    _rule(site, lambda s, decay, write: (decay * (s + write(s)),) * 2)


@mistake(KDA, "Look the key up in the decayed state, not in the old one.")
def kda_correction_before_decay(site: Site) -> None:
    _rule(site, lambda s, decay, write: (decay * s + write(s),) * 2)


@mistake(KDA, "Decay the state along its key axis; the backend decays it along the value axis.")
def kda_decay_along_values(site: Site) -> None:
    _rule(site, lambda s, decay, write: (decay.mT * s + write(decay.mT * s),) * 2)


@mistake(KDA, "Read the state after the token's own write.")
def kda_read_before_write(site: Site) -> None:
    _rule(site, lambda s, decay, write: (decay * s, decay * s + write(decay * s)))


@mistake(ShortConv, "The convolution's last tap is on the current token; reverse the kernel.")
def conv_taps_reversed(site: Site) -> None:
    change_arguments(site.module.conv, weight=lambda weight: weight.flip(-1))


@mistake(ShortConv, "Apply SiLU after the short convolution.")
def conv_activation_dropped(site: Site) -> None:
    replace_forward(site.module.activation, lambda x: x)


def _output(site: Site, combine: Callable[..., Tensor]) -> None:
    def norm(x: Tensor) -> Tensor:
        return rms_norm(x, site.module.weight, site.module.eps)

    replace_forward(site.module, lambda x, g: combine(norm, upcast(x), upcast(g)).to(x.dtype))


@mistake(GatedRMSNorm, "KDA's output gate is a sigmoid, not SiLU.")
def kda_gate_silu(site: Site) -> None:
    _output(site, lambda norm, x, gate: norm(x) * F.silu(gate))


@mistake(GatedRMSNorm, "Normalise KDA's output first, then gate it.")
def kda_gate_before_norm(site: Site) -> None:
    _output(site, lambda norm, x, gate: norm(x * gate.sigmoid()))


@mistake(GatedRMSNorm, "Multiply KDA's normalised output by the sigmoid of its gate.")
def kda_gate_dropped(site: Site) -> None:
    _output(site, lambda norm, x, gate: norm(x))


@mistake(GatedRMSNorm, "Normalise each of KDA's heads on its own.")
def kda_norm_across_heads(site: Site) -> None:
    def across(norm: object, x: Tensor, gate: Tensor) -> Tensor:
        return (
            F.rms_norm(x, x.shape[-2:], eps=site.module.eps) * site.module.weight * gate.sigmoid()
        )

    _output(site, across)
