"""Greedy decoding, as `Kimi.generate`."""

from typing import Any

import torch
from torch import Tensor

from kimi_ref.config import InputError
from kimi_ref.text.layout import Layout


@torch.no_grad()
def generate(
    model: Any,
    input_ids: Tensor | None = None,
    max_new_tokens: int = 16,
    eos_token_id: int | None = None,
    **inputs: Any,
) -> Tensor:
    """The greedy continuation of each sequence: [sequences, new tokens].

    `inputs` are those of `forward`. A sequence that has ended repeats its eos until all have.
    """
    planned = {name: value for name, value in inputs.items() if name != "pixel_values"}
    layout = model.plan(input_ids, **planned).layout
    last = _last_tokens(layout)
    positions = layout.positions.gather(1, last)
    # In a packed row, every step brings one token for each sequence.
    one_each = None if layout.cu_seqlens is None else torch.arange(last.shape[1] + 1)

    logits, cache = model(input_ids, logit_positions=last, **inputs)
    tokens = [last.new_empty(*last.shape, 0)]
    ended = torch.zeros_like(last, dtype=torch.bool)
    for step in range(1, max_new_tokens + 1):
        token = logits.argmax(-1)
        if eos_token_id is not None:
            token = token.masked_fill(ended, eos_token_id)
            ended = token == eos_token_id
        tokens.append(token[..., None])
        if step == max_new_tokens or ended.all():
            break
        logits, cache = model(
            token, cache=cache, position_ids=positions + step, cu_seqlens=one_each
        )
    return torch.cat(tokens, dim=-1).flatten(0, 1)


def _last_tokens(layout: Layout) -> Tensor:
    """[B, sequences in a row] the index of each sequence's last token that is not padding."""
    new, device = layout.positions.shape[1], layout.sequences.device
    sequences = 1 if layout.cu_seqlens is None else len(layout.cu_seqlens) - 1
    belongs = layout.sequences[:, None, -new:] == torch.arange(sequences, device=device)[:, None]
    if not belongs.any(-1).all():
        raise InputError("generate: every sequence needs a token that is not padding")
    return (belongs * torch.arange(new, device=device)).amax(-1)
