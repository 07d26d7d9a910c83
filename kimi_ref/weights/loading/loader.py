"""`load`: a checkpoint folder, a repo id or a preset, as a model."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.presets import Preset, find_preset
from kimi_ref.progress import progress
from kimi_ref.settings import apply_settings
from kimi_ref.weights.loading.adapter import Adapter, adapted
from kimi_ref.weights.loading.folder import Folder
from kimi_ref.weights.loading.on_demand import (
    attach_on_demand,
    fits_in_memory,
    parameter_dtype,
    read_parameter,
)
from kimi_ref.weights.loading.seeded import Seeded
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.names import skeleton
from kimi_ref.weights.part import Part

ModelSource = str | os.PathLike[str] | Preset
DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Origin:
    """Where a loaded model came from. `load` leaves it on the model."""

    release: str
    weights: Weights
    part: Part
    folder: Path | None = None  # None for seeded weights


def origin_of(model: nn.Module) -> Origin | None:
    return model.__dict__.get("origin")


def adapter_of(model: nn.Module) -> Adapter | None:
    source = origin.weights.source if (origin := origin_of(model)) else None
    return source if isinstance(source, Adapter) else None


def require_golden(model: object) -> None:
    if not isinstance(model, Kimi):
        raise InputError(f"model: expected what kimi_ref.load returns, got {type(model).__name__}")


def _preset(source: ModelSource) -> Preset | None:
    """A preset's name wins over a folder's."""
    preset = find_preset(source) if isinstance(source, str) else source
    return preset if isinstance(preset, Preset) else None


def read_config(source: ModelSource) -> Config:
    """A source's config, without looking at its weights or fetching them."""
    return (_preset(source) or Folder.find(source)).config


def open_source(
    source: ModelSource,
    seed: int = 0,
    layers: str | Iterable[int] | None = None,
    only: str | None = None,
) -> Origin:
    """Find and check a source's weights without reading them."""
    if preset := _preset(source):
        where = source if isinstance(source, str) else preset.release
        weights = Weights(
            where, preset.config, Seeded(preset.config, preset.storage, seed, preset.trained)
        )
        return Origin(preset.release, weights, Part.of(preset.config, layers, only))
    folder = Folder.find(source)
    part = Part.of(folder.config, layers, only)
    return Origin(folder.release, folder.checked_weights(part), part, folder.path)


def _read_all(model: Kimi, weights: Weights) -> None:
    for name in progress(list(dict(model.named_parameters())), "loading"):
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        value = read_parameter(weights, name, parameter_dtype(module, leaf, model.dtype))
        setattr(module, leaf, nn.Parameter(value.to(model.device), requires_grad=False))


def build(
    origin: Origin,
    config: Config,
    dtype: torch.dtype = torch.float64,
    device: str | torch.device = "cpu",
    on_demand: bool | None = None,
) -> Kimi:
    """A model of `config`, which may differ from the source's in its settings."""
    if dtype not in DTYPES:
        raise InputError(f"dtype: expected one of {', '.join(map(str, DTYPES))}, got {dtype!r}")
    try:
        like = torch.zeros(0, dtype=dtype, device=device)
    except TypeError as error:  # Apple's GPUs
        raise InputError(
            f"device: {device!r} has no {dtype}, which the judge needs; use 'cpu'. "
            "A port that runs there can still be recorded"
        ) from error
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device: {device!r} cannot be used: {error}") from error
    model = skeleton(config).to(dtype).eval()
    model.like = like
    model.__dict__["origin"] = origin
    if on_demand is None:
        on_demand = not fits_in_memory(origin.weights.config)
    if like.is_meta:
        return model
    if on_demand or not origin.part.whole:
        attach_on_demand(model, origin.weights, like)
    else:
        _read_all(model, origin.weights)
    return model


def load(
    source: ModelSource,
    dtype: torch.dtype = torch.float64,
    device: str | torch.device = "cpu",
    *,
    seed: int = 0,
    on_demand: bool | None = None,
    layers: str | Iterable[int] | None = None,
    only: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Kimi:
    """Build the golden model.

    Args:
        source: a checkpoint folder, a Hugging Face repo id, or a preset such as "kimi-k3-tiny".
        seed: of a preset's weights.
        on_demand: read each matrix when it is used, then drop it. By default, large models do.
            Such weights are not among `parameters()`, and refuse edits in place.
        layers, only: need the shards of only these decoder layers ("0-3,7"), or of only
            "vision" or "text". `trace` and `diff` then keep to that part.
        adapter: a folder that PEFT saved. Its LoRA is merged into the weights, unrounded.
        settings: overrides such as `latent_eps=1e-5`; see `kimi_ref.settings.SETTINGS`.
    """
    origin = open_source(source, seed, layers, only)
    if adapter is not None:
        origin = replace(origin, weights=adapted(origin.weights, adapter))
    return build(origin, apply_settings(origin.weights.config, settings), dtype, device, on_demand)
