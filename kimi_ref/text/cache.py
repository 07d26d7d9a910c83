"""What generation carries from one step to the next. It goes in and comes out, never mutated."""

from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.text.layout import Layout


class MLACache(NamedTuple):
    latent: Tensor  # [B, S, kv_rank], normalised
    shared_key: Tensor  # [B, S, rope_dim], rotated
    index_keys: Tensor | None = None  # [B, S, index width]


class KDACache(NamedTuple):
    """With packed sequences, the first axis counts the sequences."""

    state: Tensor  # [B, H, K, V]
    q_history: Tensor  # [B, conv_width - 1, H * K]: the last real inputs, oldest first
    k_history: Tensor
    v_history: Tensor


class Cache(NamedTuple):
    layout: Layout
    layers: tuple[MLACache | KDACache, ...]


def append(new: Tensor, past: Tensor | None) -> Tensor:
    """new [B, T, D]; past [B, S - T, D] -> [B, S, D]"""
    return new if past is None else torch.cat([past, new], dim=1)
