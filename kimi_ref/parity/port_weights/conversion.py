"""`compare`: is a converted checkpoint right, and what does it cost?"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from kimi_ref.errors import InputError
from kimi_ref.media import media_config
from kimi_ref.model import Kimi
from kimi_ref.parity.port_weights.compare import judge_weights, loaded_part
from kimi_ref.parity.port_weights.configs import config_changes, preprocessor_changes
from kimi_ref.parity.port_weights.cost import measure_cost, plan_inputs
from kimi_ref.parity.port_weights.overlay import Overlay
from kimi_ref.parity.port_weights.page import render, render_in_notebook
from kimi_ref.parity.port_weights.results import Results, describe
from kimi_ref.parity.surgery.reloading import unrounded
from kimi_ref.weights.config.write import release_like
from kimi_ref.weights.loading.folder import Folder
from kimi_ref.weights.loading.loader import origin_of, require_golden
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


def _compare_settings(model: Kimi, other: Any, overlay: Overlay) -> tuple[list[str], list[str]]:
    """The other's settings that select other maths, and the files that there were none of."""
    origin, part = origin_of(model), overlay.part
    ours = origin.weights.config if origin else model.config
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
    media = media_config(model if origin else replace(release_like(ours), config=ours))
    changes += preprocessor_changes(media, _or_error(media_config, folder.path))
    return changes, [] if (folder.path / PREPROCESSOR).exists() else ["the preprocessor"]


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
        other: a checkpoint folder, a safetensors file, a mapping or a module.
        inputs: as `trace` takes them. With these, the cost of the new weights is measured too.
        layers, only: compare only these decoder layers, or only "vision" or "text".
    """
    require_golden(model)
    model = unrounded(model)
    part = Part.of(model.config, layers, only)
    part = loaded_part(model) if part.whole else part
    plan = None if inputs is None else plan_inputs(model, inputs, part)  # refuse before the wait
    overlay = Overlay(model, other, part)
    weights = tuple(judge_weights(overlay))
    judged = {weight.name for weight in weights}
    changes, not_given = _compare_settings(model, other, overlay)
    return Comparison(
        weights=weights,
        config_changes=tuple(changes),
        not_given=tuple(not_given),
        absent=tuple(name for name in overlay.names if name not in judged),
        foreign=tuple(overlay.foreign),
        declarations=overlay.port.declarations(),
        cost=plan and measure_cost(model, overlay.build(), plan),
    )
