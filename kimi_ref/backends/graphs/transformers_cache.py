"""The golden model's cache in transformers' layout, and back."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from kimi_ref.backends.graphs.text import cache_tap
from kimi_ref.config import TextConfig
from kimi_ref.model import Kimi
from kimi_ref.parity.taps.table import tap_table
from kimi_ref.text.cache import Cache, KDACache

KDA_FIELDS, MLA_FIELDS = ("conv_states.0", "recurrent_states.0"), ("keys", "values")


def cache_names(config: TextConfig) -> list[str]:
    return [
        f"cache.layers.{layer}.{field}"
        for layer in range(config.layers)
        for field in (KDA_FIELDS if layer in config.kda_layers else MLA_FIELDS)
    ]


def counters(config: TextConfig, tokens: int) -> dict[str, Tensor]:
    """Each KDA layer keeps its own count of the tokens so far."""
    names = (f"cache.layers.{layer}.cumulative_length_linear" for layer in config.kda_layers)
    return dict.fromkeys(names, torch.tensor(tokens))


def from_golden(cache: Cache, config: TextConfig) -> dict[str, Tensor]:
    tensors: list[Tensor] = []
    for layer in cache.layers:
        if isinstance(layer, KDACache):
            # One convolution over q, k and v. It keeps one input more than the next token needs.
            tensors += F.pad(torch.cat(layer[1:], dim=-1).mT, (1, 0)), layer.state
        else:
            key = layer.shared_key
            if config.mla.rope:  # rotating leaves the pairs' first members in the first half
                key = rearrange(key, "b s (pair member) -> b s (member pair)", member=2)
            tensors += layer.latent[:, None], key[:, None]
    return dict(zip(cache_names(config), tensors, strict=True))


def as_taps(outputs: Mapping[str, Tensor], model: Kimi) -> dict[str, Tensor]:
    """The cache taps among a graph's outputs."""
    taps: dict[str, Tensor] = {}
    for name in cache_names(model.config.text):
        if (value := outputs.get(name)) is None:
            continue
        _, _, layer, field = name.split(".")[:4]
        if field == "conv_states":
            histories = value[..., 1:].mT.chunk(3, dim=-1)
            fields = dict(zip(KDACache._fields[1:], histories, strict=True))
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
