"""Throwaway copies of a model's structure, to hook, cast or break without touching the original."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from kimi_ref.weights.loading.on_demand import parameter_dtype

M = TypeVar("M", bound=nn.Module)


def _copy_one(module: M, dtype: torch.dtype | None) -> M:
    twin = object.__new__(type(module))
    twin.__dict__.update(
        (key, value.copy() if isinstance(value, dict | set) else value)
        for key, value in vars(module).items()
    )
    if dtype is not None:
        for name, parameter in twin._parameters.items():
            if parameter is not None and parameter.dtype != parameter_dtype(twin, name, dtype):
                cast = parameter.detach().to(parameter_dtype(twin, name, dtype))
                twin._parameters[name] = nn.Parameter(cast, requires_grad=False)
        if (like := twin._buffers.get("like")) is not None:
            twin._buffers["like"] = like.to(dtype)
    return twin


def copy_of(module: M, dtype: torch.dtype | None = None, paths: Iterable[str] = ("",)) -> M:
    """Copy the modules at `paths`, all below them and all above them; share the rest.

    Weights are shared too, unless `dtype` changes them: replace one, never write into it.
    """
    twin, paths = _copy_one(module, dtype), list(paths)
    for name, child in twin._modules.items():
        below = [path.partition(".")[2] for path in paths if path.partition(".")[0] in (name, "")]
        if child is not None and below:
            twin._modules[name] = copy_of(child, dtype, below)
    return twin
