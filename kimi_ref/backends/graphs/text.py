"""What the two kinds of text graph share: the request, and joining taps over calls."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.backends.graphs.graph import Named
from kimi_ref.model import Kimi
from kimi_ref.parity.run.taps import tap_table


class TextRequest(NamedTuple):
    input_ids: Tensor  # [B, T], placeholders repeated
    inputs_embeds: Tensor  # [B, T, D], media merged
    attention_mask: Tensor  # [B, T]
    step_lengths: list[int]


def text_taps(model: Kimi, graph: Named, carried: Collection[str]) -> dict[str, str]:
    aliases = {"last_hidden_state": f"{model.text_prefix}model.norm"}
    return graph.judged(tap_table(model.config), aliases, carried)


def cache_tap(model: Kimi, layer: int | str, field: str) -> str:
    return f"{model.text_prefix}model.layers.{layer}.self_attn.cache.{field}"


def by_token(value: Tensor, batch: int) -> Tensor:
    """A router's [B * T, k] as [B, T, k], like every other text tap."""
    return value.unflatten(0, (batch, -1)) if value.ndim == 2 else value


def join(calls: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The taps that every call gave, along the tokens."""
    shared = [name for name in calls[0] if all(name in call for call in calls)]
    return {name: torch.cat([call[name] for call in calls], dim=1) for name in shared}
