"""The merge of media into the prompt: each image or clip takes the place of its placeholder.

`plan_prompt` works out from the ids alone where every token of the merged prompt comes from.
`merge_media` is then one look-up, in a table of the ids' embeddings, the media's features and a
row of zeros for padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.config import Config, InputError


class Prompt(NamedTuple):
    source: Tensor  # [B, T] each token's row in the table
    real: Tensor  # [B, T] false on padding
    ends: Tensor  # [B, ids] how many tokens a row has, up to and including each id


def plan_prompt(input_ids: Tensor, real: Tensor, counts: list[int], config: Config) -> Prompt:
    """Make room for items of `counts` tokens.

    Each item has one placeholder, or as many as it has tokens. Rows that then differ in
    length are padded on the left, unless some row ends in padding.
    """
    media = (input_ids == config.media_token_id) & real
    widths = torch.ones_like(input_ids)  # how many tokens each id becomes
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
    if (real & ~pad)[:, -1].all():  # pad on the left: the steps of a short row start below 0
        steps = steps - (steps.shape[1] - ends[:, -1:])
    inside = (steps >= 0) & (steps < ends[:, -1:])
    # For each token of the merged prompt, the column of the id that it comes from.
    column = torch.searchsorted(ends, steps.contiguous(), right=True).clamp(max=ends.shape[1] - 1)

    first_feature, zero = input_ids.numel(), input_ids.numel() + sum(counts)  # rows of the table
    source = torch.arange(first_feature, device=input_ids.device).view_as(input_ids)
    if config.zero_pad_embeddings:
        source = source.masked_fill(pad, zero)
    source = source.gather(1, column).masked_fill(~inside, zero)
    is_feature = media.gather(1, column) & inside
    source[is_feature] = torch.arange(first_feature, zero, device=source.device)
    return Prompt(source, real.gather(1, column) & inside, ends)


def merge_media(embeddings: Tensor, features: Tensor, source: Tensor) -> Tensor:
    """embeddings [B, ids, D]; features [M, D]; source [B, T] from the plan -> [B, T, D]"""
    table = torch.cat([embeddings.flatten(0, 1), features, torch.zeros_like(features[:1])])
    return table[source]
