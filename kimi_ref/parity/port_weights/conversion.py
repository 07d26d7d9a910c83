"""`compare`: is a converted checkpoint right, and what does it cost?"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import torch

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.port_weights.compare import judge_weights, loaded_part
from kimi_ref.parity.port_weights.cost import measure_cost, plan_inputs
from kimi_ref.parity.port_weights.overlay import Overlay
from kimi_ref.parity.port_weights.page import render, render_in_notebook
from kimi_ref.parity.port_weights.results import Results, describe
from kimi_ref.parity.surgery.reloading import unrounded
from kimi_ref.weights.loading.loader import origin_of, read_config, require_golden
from kimi_ref.weights.part import Part


class Comparison(Results):
    """What `compare` found. Print it, or read `verdict`, `findings`, `formats` and `cost`."""

    def __str__(self) -> str:
        return describe(self)

    __repr__ = __str__

    def to_html(self) -> str:
        return render(self)

    def _repr_html_(self) -> str | None:
        return render_in_notebook(self)


def _differences(ours: Any, theirs: Any, path: str) -> Iterator[str]:
    if is_dataclass(ours) and is_dataclass(theirs):
        for name in (field.name for field in fields(ours)):
            yield from _differences(getattr(ours, name), getattr(theirs, name), f"{path}.{name}")
    elif ours != theirs:
        yield f"{path} is {theirs}, but the source's is {ours}"


def _config_changes(model: Kimi, other: Any) -> Iterator[str]:
    """An engine takes its maths from the converted config, so right weights are not enough."""
    try:
        theirs = read_config(Path(other) if Path(other).is_dir() else other)
    except InputError:  # an engine's own dialect says nothing that can be compared
        return
    ours = origin.weights.config if (origin := origin_of(model)) else model.config
    yield from _differences(ours.text, theirs.text, "text")
    if ours.vision and theirs.vision:
        yield from _differences(ours.vision, theirs.vision, "vision")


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
    return Comparison(
        weights=weights,
        config_changes=tuple(_config_changes(model, other)) if overlay.is_checkpoint else (),
        absent=tuple(name for name in overlay.names if name not in judged),
        foreign=tuple(overlay.foreign),
        declarations=overlay.port.declarations(),
        cost=plan and measure_cost(model, overlay.build(), plan),
    )
