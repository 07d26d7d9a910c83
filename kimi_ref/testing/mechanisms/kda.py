"""Inputs for KDA's core and for the steps around it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.sequences import each_sequence
from kimi_ref.testing.mechanisms.base import (
    AMPLITUDES,
    COUNTS,
    FEW_TOKENS,
    FLAG,
    TOKENS,
    WIDTHS,
    Draw,
    Mechanism,
    RoundOff,
    released,
)
from kimi_ref.text.kda import chunked_kda, kda_log_decay, l2_norm, recurrent_kda, short_conv
from kimi_ref.text.kda_chunks import textbook_chunked_kda

_SEQUENCES = {"tokens": TOKENS, "batch": COUNTS, "packed": FLAG, "empty": (False, *FLAG)}
_PADDED = {"padded": (False, *FLAG)}
_BOUNDS = {"lower_bound": (None, -5.0)}
_HEADS = released(
    lambda c: {"heads": c.heads, "key_dim": c.head_dim, "value_dim": c.head_dim}, part="text.kda"
)
_CORE = {
    **_SEQUENCES,
    "heads": COUNTS,
    "key_dim": WIDTHS,
    "value_dim": WIDTHS,
    "state": FLAG,
    "repeated_key": (False, *FLAG),
    "amplitude": AMPLITUDES,
}


def kda_fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    f: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    core: Callable[..., tuple[Tensor, Tensor]] = chunked_kda,
) -> tuple[Tensor, Tensor]:
    """The core together with the L2 norm of q and k, and the decay from its projection `f`."""
    log_decay = kda_log_decay(f, a_log, dt_bias, lower_bound)
    return core(l2_norm(q), l2_norm(k), v, log_decay, beta, state, cu_seqlens)


def short_conv_silu(
    x: Tensor,
    weight: Tensor,
    history: Tensor | None = None,
    real: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`short_conv` together with its SiLU."""
    out, history = short_conv(x, weight, history, real, cu_seqlens)
    return F.silu(out), history


def _kda(d: Draw) -> tuple[Any, ...]:
    real, cu_seqlens = d.sequences()
    shape = (*real.shape, d.heads)
    q, k = (l2_norm(d.normal(*shape, d.key_dim, dtype=torch.float64)) for _ in "qk")
    beta = d.uniform(*shape)
    if d.repeated_key:  # written at nearly full strength: the worst case for a chunk's inverse
        k, beta = k[:, :1].expand_as(k), 1 - 0.02 * beta
    # Cubing mixes channels that barely decay with those that forget at once.
    log_decay = -d.max_decay * d.uniform(*shape, d.key_dim) ** 3
    return (
        q.to(d.dtype),
        k.to(d.dtype),
        d.normal(*shape, d.value_dim, times=d.amplitude),
        (log_decay * real[..., None, None]).to(d.wide),
        (beta * real[..., None]).to(d.wide),
        d.normal(d.batch, d.heads, d.key_dim, d.value_dim, dtype=d.wide) if d.state else None,
        cu_seqlens,
    )


def _rounded_in_chunks(
    round_off: RoundOff,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor]:
    """KDA with the losses of chunked kernels, which the recurrence does not have.

    They subtract running sums of log-decays, and so lose the digits of those sums. The gradient
    of those sums is a difference of rounded terms from q and from k. And the delta rule corrects
    none of the round-off in a chunk's writes and first state until the next chunk. A write holds
    what its token recalls from the first state, through a decayed key that is rounded on its own.
    """
    if cu_seqlens is not None:
        one = partial(_rounded_in_chunks, round_off, chunk_size=chunk_size)
        return each_sequence(one, (q, k, v, log_decay, beta), state, cu_seqlens)
    state = v.new_zeros(len(v), *k.shape[2:], v.shape[-1]) if state is None else state
    outs, faint = [], 2.0**-40  # a beta scaled by this is too weak to correct anything
    chunks = (x.split(chunk_size, 1) for x in (q, k, v, log_decay, beta))
    for qc, kc, vc, gc, bc in zip(*chunks, strict=True):
        total = gc.cumsum(1)
        qc, kc = (x + round_off(x.detach()) * (total - total.detach()) for x in (qc, kc))
        recalled = torch.einsum("bthk,bhkv->bthv", round_off(kc * total.exp()), state)
        written = (round_off(vc) + recalled) / faint
        out_error, state_error = chunked_kda(qc, kc, written, gc, bc * faint, round_off(state))
        out, state = chunked_kda(qc, kc, vc, gc + round_off(total, upcast=True), bc, state)
        outs.append(out + out_error)
        state = state + state_error
    return torch.cat(outs, dim=1), state


def _decay_weights(d: Draw) -> tuple[Any, ...]:
    a_log = d.uniform(d.heads, low=0.3, high=16).log()
    dt_bias = d.uniform(d.heads * d.key_dim, low=-7, high=2)
    return a_log.to(d.wide), dt_bias.to(d.wide), d.lower_bound


def _decay(d: Draw) -> tuple[Any, ...]:
    return d.normal(d.batch, d.tokens, d.heads, d.key_dim, times=d.amplitude), *_decay_weights(d)


def _kda_fused(d: Draw) -> tuple[Any, ...]:
    d.padded, d.max_decay = False, 0.0
    q, k, v, _, beta, state, cu_seqlens = _kda(d)
    q, k = (x * d.amplitude * d.key_dim**0.5 for x in (q, k))
    return q, k, v, d.normal(*q.shape), beta, *_decay_weights(d), state, cu_seqlens


def _fused_in_chunks(round_off: RoundOff, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return kda_fused(*args, **kwargs, core=partial(_rounded_in_chunks, round_off))


def _short_conv(d: Draw) -> tuple[Any, ...]:
    real, cu_seqlens = d.sequences()
    x = d.normal(*real.shape, d.channels, times=d.amplitude).masked_fill(~real[..., None], 100)
    history = d.normal(d.batch, d.conv_width - 1, d.channels) if d.state else None
    weight = d.matrix(d.channels, 1, d.conv_width)
    return x, weight, history, real if d.padded else None, cu_seqlens


_CONVOLUTION = Mechanism(
    golden=short_conv,
    outputs=("out", "history"),
    judged_rows=lambda x, weight, history=None, real=None, cu_seqlens=None: real,
    build=_short_conv,
    real=released(
        lambda c: {"channels": c.heads * c.head_dim},
        lambda c: {"channels": 3 * c.heads * c.head_dim},  # q, k and v together
        part="text.kda",
    ),
    choices={
        **_SEQUENCES,
        **_PADDED,
        "channels": WIDTHS,
        "conv_width": (4, 4, 2, 3),
        "state": FLAG,
        "amplitude": AMPLITUDES,
    },
)

MECHANISMS = {
    "kda": Mechanism(
        golden=chunked_kda,
        outputs=("out", "state"),
        aliases=(recurrent_kda, textbook_chunked_kda),
        other_forms=(lambda *args, chunk_size=None, **kwargs: recurrent_kda(*args, **kwargs),),
        with_round_off=_rounded_in_chunks,
        build=_kda,
        real=_HEADS,
        choices={**_CORE, **_PADDED, "max_decay": (0.0, 0.05, 1.0, 5.0, 80.0)},
    ),
    "kda_fused": Mechanism(
        golden=kda_fused,
        outputs=("out", "state"),
        other_forms=(partial(kda_fused, core=recurrent_kda),),
        with_round_off=_fused_in_chunks,
        build=_kda_fused,
        real=_HEADS,
        choices={**_CORE, **_BOUNDS},
    ),
    "kda_decay": Mechanism(
        golden=kda_log_decay,
        logarithms=("out",),
        build=_decay,
        real=_HEADS,
        choices={
            "tokens": FEW_TOKENS,
            "batch": COUNTS,
            "heads": COUNTS,
            "key_dim": WIDTHS,
            **_BOUNDS,
            "amplitude": (*AMPLITUDES, 40.0),
        },
    ),
    "short_conv": _CONVOLUTION,
    "short_conv_silu": replace(_CONVOLUTION, golden=short_conv_silu),
}
