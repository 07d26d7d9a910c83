"""The golden model's cache in transformers' layout, and back."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from kimi_ref.backends.graphs.text import cache_tap
from kimi_ref.config import TextConfig
from kimi_ref.model import Kimi
from kimi_ref.parity.run.taps import tap_table
from kimi_ref.text.cache import Cache, KDACache

HISTORIES = ("q_history", "k_history", "v_history")


class CacheField(NamedTuple):
    layer: int
    field: str  # as transformers calls it


def cache_fields(config: TextConfig) -> dict[str, CacheField]:
    """Each tensor of transformers' cache, by its name among a graph's inputs."""
    fields = {}
    for layer in range(config.layers):
        kda = layer in config.kda_layers  # its states are the only items of two lists
        for field in ("conv_states", "recurrent_states") if kda else ("keys", "values"):
            fields[f"cache.layers.{layer}.{field}" + ".0" * kda] = CacheField(layer, field)
    return fields


def counters(config: TextConfig, tokens: int) -> dict[str, Tensor]:
    """Each KDA layer keeps its own count of the tokens so far."""
    names = (f"cache.layers.{layer}.cumulative_length_linear" for layer in config.kda_layers)
    return dict.fromkeys(names, torch.tensor(tokens))


def from_golden(cache: Cache, config: TextConfig) -> dict[str, Tensor]:
    tensors: list[Tensor] = []
    for layer in cache.layers:
        if isinstance(layer, KDACache):
            # One convolution over q, k and v. It keeps one input more than the next token needs.
            history = torch.cat([getattr(layer, name) for name in HISTORIES], dim=-1)
            tensors += F.pad(history.mT, (1, 0)), layer.state
        else:
            key = layer.shared_key
            if config.mla.rope:  # rotating leaves the pairs' first members in the first half
                key = rearrange(key, "b s (pair member) -> b s (member pair)", member=2)
            tensors += layer.latent[:, None], key[:, None]
    return dict(zip(cache_fields(config), tensors, strict=True))


def as_taps(outputs: Mapping[str, Tensor], model: Kimi) -> dict[str, Tensor]:
    """The cache taps among a graph's outputs."""
    taps: dict[str, Tensor] = {}
    for name, (layer, field) in cache_fields(model.config.text).items():
        if (value := outputs.get(name)) is None:
            continue
        if field == "conv_states":
            histories = value[..., 1:].mT.chunk(3, dim=-1)
            fields = dict(zip(HISTORIES, histories, strict=True))
        elif field == "recurrent_states":
            fields = {"state": value}
        elif field == "keys":
            fields = {"latent": value.squeeze(1)}
        else:
            if model.config.text.mla.rope:
                value = rearrange(value, "... (member pair) -> ... (pair member)", member=2)
            fields = {"shared_key": value.squeeze(1)}
        taps |= {cache_tap(model, layer, field): v for field, v in fields.items()}
    # A field of width 0 is no tap. One that is wrongly empty still is.
    return {name: value for name, value in taps.items() if name in tap_table(model.config)}
