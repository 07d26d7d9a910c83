"""What `Kimi` does before it uses a weight: check the inputs, and lay out the tokens."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.config import Config, InputError, TextConfig
from kimi_ref.text.cache import Cache
from kimi_ref.text.layout import Layout, plan_layout
from kimi_ref.text.prompt import Prompt, plan_prompt
from kimi_ref.vision.geometry import Geometry, checked_grids, plan_geometry, token_counts


class Model(Protocol):
    """All that planning needs of a `Kimi`."""

    config: Config
    like: Tensor


class Plan(NamedTuple):
    layout: Layout
    prompt: Prompt | None  # None without media


def plan(
    model: Model,
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    grid_thws: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cache: Cache | None = None,
) -> Plan:
    """Where the media go in the prompt, and then each token's sequence and position."""
    config, device = model.config, model.like.device
    if inputs_embeds is None:
        ids = _checked_ids(input_ids, config.text)
        shape = ids.shape
    else:
        shape = _checked_embeddings(inputs_embeds, config.text).shape[:2]
    real = _real_tokens(shape, attention_mask, cache).to(device)

    prompt = None
    if config.vision and grid_thws is not None and inputs_embeds is None:
        counts = token_counts(grid_thws, config.vision)
        prompt = plan_prompt(ids.to(device).long(), real, counts, config)
        if cu_seqlens is not None and cu_seqlens[-1] == real.shape[1]:
            # These bounds count ids. Move them to where they lie once the media are inserted.
            cu_seqlens = F.pad(prompt.ends[0], (1, 0))[cu_seqlens.long()]
        real = prompt.real

    positions = None if position_ids is None else position_ids.to(device)
    return Plan(plan_layout(real, positions, cu_seqlens, cache.layout if cache else None), prompt)


def plan_media(model: Model, pixel_values: Tensor | None, grid_thws: Tensor | None) -> Geometry:
    """Each patch's item and position, and which patches make each token."""
    if (vision := model.config.vision) is None:
        raise InputError("pixel_values: this model has no vision tower")
    if pixel_values is None or grid_thws is None:
        raise InputError("pixel_values and grid_thws: each needs the other")
    patches = sum(t * h * w for t, h, w in checked_grids(grid_thws, vision))
    expected = [patches, 3, vision.patch_size, vision.patch_size]
    if list(pixel_values.shape) != expected:
        raise InputError(
            f"pixel_values: grid_thws calls for shape {expected}, "
            f"but it is {list(pixel_values.shape)}"
        )
    return plan_geometry(grid_thws.to(model.like.device), vision, model.like.dtype)


def at_positions(hidden: Tensor, logit_positions: Tensor | None) -> Tensor:
    """The tokens of hidden [B, T, D] whose logits are wanted. By default, all are."""
    if logit_positions is None:
        return hidden
    length = hidden.shape[1]
    if ((logit_positions < -length) | (logit_positions >= length)).any():
        raise InputError(f"logit_positions: out of range for {length} tokens")
    return hidden[torch.arange(len(hidden))[:, None], logit_positions]


def _checked_ids(ids: Tensor | None, text: TextConfig) -> Tensor:
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
        raise InputError("input_ids: expected a tensor of integers [batch, tokens]")
    if not 0 <= int(ids.min()) <= int(ids.max()) < text.vocab_size:
        raise InputError(
            f"input_ids: ids run from {int(ids.min())} to {int(ids.max())}, "
            f"out of range for a vocabulary of {text.vocab_size}"
        )
    return ids


def _checked_embeddings(embeddings: Tensor, text: TextConfig) -> Tensor:
    if embeddings.shape[2:] != (text.width,) or not embeddings.numel():
        raise InputError(
            f"inputs_embeds: expected shape [batch, tokens, {text.width}], "
            f"got {list(embeddings.shape)}"
        )
    return embeddings


def _real_tokens(shape: torch.Size, attention_mask: Tensor | None, cache: Cache | None) -> Tensor:
    """Which of the new tokens are not padding. The mask may cover the cached tokens too."""
    if attention_mask is None:
        return torch.ones(shape, dtype=torch.bool)
    (batch, new), cached = shape, cache.layout.sequences.shape[1] if cache else 0
    if attention_mask.shape not in ((batch, new), (batch, cached + new)):
        raise InputError(
            f"attention_mask: expected shape {list(shape)}, but got {list(attention_mask.shape)}"
        )
    if (attention_mask != attention_mask.bool()).any():
        raise InputError("attention_mask: expected 1 on tokens and 0 on padding")
    return attention_mask[:, -new:].bool()
