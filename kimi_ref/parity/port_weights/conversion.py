"""`compare`: is a converted checkpoint right, and what does it cost?"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.media import MediaConfig, media_config
from kimi_ref.model import Kimi
from kimi_ref.parity.port_weights.compare import judge_weights, loaded_part
from kimi_ref.parity.port_weights.configs import config_changes, preprocessor_changes
from kimi_ref.parity.port_weights.cost import measure_cost, plan_inputs
from kimi_ref.parity.port_weights.merges import judge_merge
from kimi_ref.parity.port_weights.overlay import Overlay
from kimi_ref.parity.port_weights.page import render, render_in_notebook
from kimi_ref.parity.port_weights.results import Results, describe
from kimi_ref.parity.run.reloading import unrounded
from kimi_ref.weights.config.write import release_like
from kimi_ref.weights.gguf.metadata import text_changes, tower_changes
from kimi_ref.weights.gguf.reader import GgufWeights
from kimi_ref.weights.loading.folder import Folder
from kimi_ref.weights.loading.loader import origin_of, require_golden
from kimi_ref.weights.names import with_experts
from kimi_ref.weights.part import Part, is_vision
from kimi_ref.weights.writing.writer import PREPROCESSOR


class Comparison(Results):
    """What `compare` found. Print it, or read `verdict`, `findings`, `formats` and `cost`."""

    def __str__(self) -> str:
        return describe(self)

    __repr__ = __str__

    def to_html(self) -> str:
        return render(self)

    def _repr_html_(self) -> str | None:
        return render_in_notebook(self)


T = TypeVar("T")


def _or_error(read: Callable[[Any], T], source: Any) -> T | InputError:
    try:
        return read(source)
    except InputError as error:
        return error


def _media(model: Kimi, config: Config) -> MediaConfig:
    return media_config(model if origin_of(model) else replace(release_like(config), config=config))


def _compare_metadata(model: Kimi, ours: Config, gguf: GgufWeights) -> tuple[list[str], list[str]]:
    keys, split_kv_b = gguf.keys_of.get(gguf.where), not any("attn_kv_b" in x for x in gguf.tensors)
    split_kv_b |= any("attn_k_b" in name for name in gguf.tensors)
    changes = list(text_changes(keys, ours, split_kv_b)) if keys else []
    not_given = [] if keys else [f"the metadata in {gguf.where.name}"]
    if gguf.tower:
        media = _media(model, ours)
        changes += tower_changes(gguf.keys_of[gguf.tower], ours, media.mean, media.std)
        others = sorted(set(gguf.tower.parent.glob("*mmproj*.gguf")) - {gguf.tower})
        not_given += ["the limits on a picture's size", *(path.name for path in others)]
    return changes, not_given


def _compare_settings(model: Kimi, other: Any, overlay: Overlay) -> tuple[list[str], list[str]]:
    """The other's settings that select other maths, and the files that there were none of."""
    origin, part, moe = origin_of(model), overlay.part, overlay.config.text.moe
    ours = origin.weights.config if origin else model.config
    ours = with_experts(ours, {moe.experts} if moe else set())
    if overlay.gguf:
        return _compare_metadata(model, ours, overlay.gguf)
    if part.whole and not any(map(is_vision, overlay.usable)):
        part = Part(only="text")
    has_media = bool(ours.vision) and part.only != "text"
    if not isinstance(other, str | os.PathLike) or Path(other).expanduser().is_file():
        return [], ["the config", *["the preprocessor"] * has_media]
    folder = _or_error(Folder.find, other)
    if isinstance(folder, InputError):
        return config_changes(ours, folder), []
    changes = config_changes(ours, folder.config, part)
    if not (has_media and folder.config.vision):
        return changes, []
    changes += preprocessor_changes(_media(model, ours), _or_error(media_config, folder.path))
    return changes, [] if (folder.path / PREPROCESSOR).exists() else ["the preprocessor"]


def _removed(overlay: Overlay) -> dict[str, tuple[int, ...]]:
    moe = overlay.model.config.text.moe
    return {
        name: tuple(sorted(set(range(moe.experts)) - set(kept)))
        for name, kept in overlay.orders.experts.items()
        if moe and overlay.is_pruned and overlay.part.holds(name)
    }


@torch.no_grad()
def compare(
    model: Kimi,
    other: Any,
    inputs: Mapping[str, Any] | None = None,
    *,
    layers: str | Iterable[int] | None = None,
    only: str | None = None,
) -> Comparison:
    """Judge a conversion of a model's weights.

    Args:
        other: a checkpoint folder, a safetensors file, GGUF, a mapping or a module.
        inputs: as `trace` takes them. With these, the cost of the new weights is measured too.
        layers, only: compare only these decoder layers, or only "vision" or "text".
    """
    require_golden(model)
    model = unrounded(model)
    part = Part.of(model.config, layers, only)
    part = loaded_part(model) if part.whole else part
    plan = None if inputs is None else plan_inputs(model, inputs, part)  # refuse before the wait
    overlay = Overlay(model, other, part)
    weights, update_kept = judge_merge(overlay, tuple(judge_weights(overlay)))
    judged = {weight.name for weight in weights}
    changes, not_given = _compare_settings(model, other, overlay)
    return Comparison(
        weights=weights,
        config_changes=tuple(changes),
        not_given=tuple(not_given),
        absent=tuple(name for name in overlay.names if name not in judged),
        foreign=tuple(overlay.foreign),
        reordered=tuple(name for name in overlay.names if overlay.orders.is_moved(name)),
        update_kept=update_kept,
        removed=_removed(overlay),
        declarations=overlay.port.declarations(),
        cost=plan and measure_cost(model, overlay.build(), plan),
    )
