"""A loaded model on other weights or settings, with everything that its user changed kept.

Building the model afresh from its source would drop edited weights, replaced modules, hooks and
planted mistakes. These functions work on a copy instead.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from kimi_ref.config import Config
from kimi_ref.model import Kimi
from kimi_ref.parity.run.copies import copy_of, independent_copy
from kimi_ref.weights.loading.held import Held
from kimi_ref.weights.loading.loader import Origin, origin_of
from kimi_ref.weights.loading.on_demand import (
    OnDemand,
    fits_in_memory,
    parameter_dtype,
    read_on_demand,
    read_parameter,
)
from kimi_ref.weights.names import parameter_shapes, skeleton, weight_shapes
from kimi_ref.weights.part import Part


def _places(model: Kimi) -> Iterator[tuple[str, nn.Module, str]]:
    """Each parameter that the config calls for and the model still has: name, owner, attribute."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, shape in parameter_shapes(model.config).items():
        path, _, leaf = name.rpartition(".")
        if (module := modules.get(path)) is None:
            continue
        held = module._parameters.get(leaf)
        streamed = isinstance(module, OnDemand) and module.streams(leaf)
        if streamed or (held is not None and held.shape == shape and not held.is_meta):
            yield name, module, leaf


def unrounded(model: Kimi) -> Kimi:
    """The model to judge against: a wider one as it is, and a 16-bit one in float64.

    Loading in 16 bits rounded the source's weights. Every value that is still as it was loaded
    gets its lost digits back, and every value that was edited stays.
    """
    if model.dtype.itemsize > 2:
        return model
    twin, origin = copy_of(model), origin_of(model)
    for name, module, leaf in _places(twin):
        if origin is None or not origin.part.holds(name) or leaf not in module._parameters:
            continue
        held = getattr(module, leaf).detach()
        unedited = held == read_parameter(origin.weights, name, held.dtype).to(held.device)
        if unedited.all() and not fits_in_memory(model.config):
            read_on_demand(module, leaf, origin.weights, name, model.like)
        else:
            exact = read_parameter(origin.weights, name, torch.float64).to(held.device)
            setattr(module, leaf, nn.Parameter(exact.where(unedited, held), requires_grad=False))
    return copy_of(twin, torch.float64)


def with_weights(model: Kimi, origin: Origin) -> Kimi:
    """A copy on the weights of `origin`, with the same hooks, modules and settings."""
    twin = copy_of(model)
    twin.__dict__["origin"] = origin
    in_memory = fits_in_memory(model.config) and origin.part.whole
    for name, module, leaf in _places(twin):
        if in_memory:
            values = read_parameter(origin.weights, name, parameter_dtype(module, leaf, twin.dtype))
            setattr(module, leaf, nn.Parameter(values.to(twin.device), requires_grad=False))
        else:
            read_on_demand(module, leaf, origin.weights, name, twin.like)
    return twin


def in_memory(model: Kimi, part: Part, dtype: torch.dtype) -> Kimi:
    """An independent copy on the CPU, in which no weight of `part` is read on demand."""
    twin = independent_copy(model).to("cpu", dtype)
    for path, module in twin.named_modules():
        if isinstance(module, OnDemand) and part.holds(path):
            for leaf in filter(module.streams, list(module.stored)):
                module.hold(leaf)
    return twin


def _attributes(module: nn.Module) -> dict[str, Any]:
    """What a module's constructor made of the config, such as an eps or an `Op`'s constants."""
    other = ("training", "origin", "store", "stored")
    return {k: v for k, v in vars(module).items() if not k.startswith("_") and k not in other}


def _merge(ours: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> None:
    """Make in `ours` the changes that lead from `old` to `new`."""
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(ours.get(key), dict):
            _merge(ours[key], old.get(key, {}), value)
        elif key not in old or old[key] != value:
            ours[key] = value


def with_config(model: Kimi, config: Config) -> Kimi:
    """A copy under a config that differs from the model's own only in its settings."""
    twin = copy_of(model)
    ours, old, new = (
        dict(root.named_modules()) for root in (twin, skeleton(model.config), skeleton(config))
    )
    for path in ours.keys() & old.keys() & new.keys():
        _merge(vars(ours[path]), _attributes(old[path]), _attributes(new[path]))
    return twin


def is_edited(model: Kimi) -> bool:
    """Whether loading the model's source again, with the same settings, gives another model."""
    if (origin := origin_of(model)) is None:
        return True
    ours = dict(model.named_modules(remove_duplicate=False))
    fresh = dict(skeleton(model.config).named_modules())
    if ours.keys() != fresh.keys() or len([*_places(model)]) < len(parameter_shapes(model.config)):
        return True
    for path, module in ours.items():
        kind = module.plain_class if isinstance(module, OnDemand) else type(module)
        if kind is not type(fresh[path]) or _attributes(module) != _attributes(fresh[path]):
            return True
        if module._forward_hooks or module._forward_pre_hooks:
            return True
    held = Held(model)
    names = (name for name, _ in weight_shapes(model.config) if origin.part.holds(name))
    return any(held.own(name) is not None for name in names)
