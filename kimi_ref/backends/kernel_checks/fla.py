"""fla's kernels. They take batches or packed sequences as our mechanisms do, and have gradients."""

from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.backends.kernel_checks.caches import CONV, CONV_STEP
from kimi_ref.backends.kernel_checks.running import ReadyCheck


def kda(form: str, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    from fla.ops import kda

    *inputs, state, cu_seqlens = args
    options |= {"initial_state": state, "output_final_state": True, "cu_seqlens": cu_seqlens}
    return getattr(kda, f"{form}_kda")(*inputs, **options)


def kda_fused(form: str, *args: Any) -> tuple[Tensor, Tensor]:
    *inputs, a_log, dt_bias, bound, state, cu_seqlens = args
    options = {"A_log": a_log, "dt_bias": dt_bias, "lower_bound": bound}
    options |= {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True}
    if form == "chunk":
        options["safe_gate"] = bound is not None
    return kda(form, *inputs, state, cu_seqlens, **options)


def _window(history: Tensor) -> Tensor:
    """fla keeps [sequences, C, W]: one token more than the convolution needs."""
    return F.pad(history.mT, (1, 0)).contiguous()


def conv_prefill(
    x: Tensor, weight: Tensor, history: Tensor | None, _: None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    from fla.modules.causal_conv1d import causal_conv1d

    out, window = causal_conv1d(
        x,
        weight.squeeze(1),
        initial_state=None if history is None else _window(history),
        output_final_state=True,
        activation="silu",
        cu_seqlens=cu_seqlens,
    )
    return out, window[..., 1:].mT


def conv_decode(x: Tensor, weight: Tensor, history: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    from fla.modules.causal_conv1d import causal_conv1d_update

    out, window = causal_conv1d_update(
        x, _window(history), weight=weight.squeeze(1), activation="silu"
    )
    return out, window[..., 1:].mT


def residual_mix(
    blocks: tuple[Tensor, ...], running: Tensor, norm_weight: Tensor, query: Tensor, eps: float
) -> Tensor:
    from fla.ops.attnres import fused_attnres

    with mock.patch.object(torch.Tensor, "is_cuda", True):  # its launcher refuses CPU tensors
        return fused_attnres(query[0], [*blocks, running], norm_weight, rms_eps=eps)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, gate, weight, None, activation="sigmoid", eps=eps)


CHECKS = {
    "kda-prefill": ReadyCheck("kda_fused", partial(kda_fused, "chunk")),
    "kda-prefill-core": ReadyCheck("kda", partial(kda, "chunk")),
    "kda-recurrent": ReadyCheck("kda_fused", partial(kda_fused, "fused_recurrent")),
    "conv-prefill": ReadyCheck("short_conv_silu", conv_prefill, CONV),
    "conv-decode": ReadyCheck("short_conv_silu", conv_decode, CONV_STEP),
    "residual-mix": ReadyCheck("attn_res", residual_mix),
    "gated-norm": ReadyCheck("gated_norm", gated_norm),
}
