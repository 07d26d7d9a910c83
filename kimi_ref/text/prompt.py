"""The merge of media into the prompt."""

from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.config import Config, InputError


class Prompt(NamedTuple):
    source: Tensor  # [B, T] rows of: the flattened token embeddings, the features, a zero row
    real: Tensor  # [B, T] false on padding
    ends: Tensor  # [B, ids] how many tokens a row has, up to and including each id


def plan_prompt(input_ids: Tensor, real: Tensor, counts: list[int], config: Config) -> Prompt:
    """Make room for items of `counts` tokens.

    Each item has one placeholder, or as many as it has tokens. Rows that then differ in
    length are padded on the left, unless some row ends in padding.
    """
    media = (input_ids == config.media_token_id) & real
    widths = torch.ones_like(input_ids)
    if media.sum() == len(counts):
        widths[media] = input_ids.new_tensor(counts)
    elif media.sum() != sum(counts):
        raise InputError(
            f"input_ids: found {int(media.sum())} media placeholders; expected {len(counts)}, "
            f"one per item, or {sum(counts)}, one per media token"
        )
    pad = ~real if config.pad_token_id is None else input_ids == config.pad_token_id
    ends = widths.cumsum(1)
    steps = torch.arange(int(ends.max()), device=input_ids.device).expand(len(ends), -1)
    if (real & ~pad)[:, -1].all():
        steps = steps - (steps.shape[1] - ends[:, -1:])
    inside = (steps >= 0) & (steps < ends[:, -1:])
    column = torch.searchsorted(ends, steps.contiguous(), right=True).clamp(max=ends.shape[1] - 1)

    ids, zero = input_ids.numel(), input_ids.numel() + sum(counts)
    source = torch.arange(ids, device=input_ids.device).view_as(input_ids)
    if config.zero_pad_embeddings:
        source = source.masked_fill(pad, zero)
    source = source.gather(1, column).masked_fill(~inside, zero)
    source[media.gather(1, column) & inside] = torch.arange(ids, zero, device=source.device)
    return Prompt(source, real.gather(1, column) & inside, ends)


def merge_media(embeddings: Tensor, features: Tensor, source: Tensor) -> Tensor:
    """embeddings [B, ids, D]; features [M, D]; source [B, T] from the plan -> [B, T, D]"""
    return torch.cat([embeddings.flatten(0, 1), features, torch.zeros_like(features[:1])])[source]
