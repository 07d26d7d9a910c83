"""KDA's short convolution. Each channel mixes its own last W inputs, with weights of its own:

    y_t = w_0 x_{t-3} + w_1 x_{t-2} + w_2 x_{t-1} + w_3 x_t

W is 4 in every release. C counts the channels.
"""

import torch
from torch import Tensor

from kimi_ref.common import checks
from kimi_ref.common.precision import upcast
from kimi_ref.common.sequences import each_sequence


def causal_conv(x: Tensor, weight: Tensor) -> Tensor:
    """x [B, W - 1 + T, C], which starts with earlier inputs; weight [C, 1, W] -> y [B, T, C]"""
    w = upcast(weight[:, 0]).T.contiguous()
    past = len(w) - 1
    tokens = x.shape[1] - past
    y = w[past] * x[:, past:]
    for i in range(past):
        y = y + w[i] * x[:, i : i + tokens]
    return y.to(x.dtype)


@checks.short_conv
def short_conv(
    x: Tensor,
    weight: Tensor,
    history: Tensor | None = None,
    real: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`causal_conv` that carries on from an earlier call, and steps over padding.

    Args:
        x: [B, T, C].
        weight: [C, 1, W].
        history: [B, W - 1, C], the inputs before x, oldest first. By default they are zero.
        real: [B, T], false on padding.
        cu_seqlens: the bounds of the sequences that are packed in a batch of 1. Each has a history.

    Returns:
        y [B, T, C], before the SiLU, and the history for the next call.
    """
    real = torch.ones_like(x[..., 0], dtype=torch.bool) if real is None else real
    if cu_seqlens is not None:
        return each_sequence(
            lambda x, real, past: short_conv(x, weight, past, real), (x, real), history, cu_seqlens
        )
    (batch, _, channels), past = x.shape, weight.shape[-1] - 1
    history = x.new_zeros(batch, past, channels) if history is None else history

    # Close the gaps: in each row, the real tokens move to the front, and padding goes behind them.
    row = torch.arange(batch, device=x.device)[:, None]
    count = real.sum(1, keepdim=True)
    place = torch.where(real, real.cumsum(1), count + (~real).cumsum(1)) - 1
    inputs = torch.cat([history, torch.zeros_like(x).index_put((row, place), x)], dim=1)

    last_real = count + torch.arange(past, device=x.device)
    return causal_conv(inputs, weight)[row, place], inputs[row, last_real]
