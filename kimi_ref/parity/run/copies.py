"""Copies of a model to hook, cast or break without touching the original."""

import sys
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from kimi_ref.parity.run.closures import rebound
from kimi_ref.weights.loading.on_demand import parameter_dtype

M = TypeVar("M", bound=nn.Module)
_CALLABLES = (FunctionType, MethodType, partial)


def _below(child: str, paths: list[str]) -> list[str]:
    return [path.partition(".")[2] for path in paths if path.partition(".")[0] == child]


def _is_a_formula(value: Any) -> bool:
    """One of our top-level functions, which refer to no model, and so need not be searched."""
    is_ours = isinstance(value, FunctionType) and (value.__module__ or "").startswith("kimi_ref.")
    return is_ours and getattr(sys.modules[value.__module__], value.__name__, None) is value


class _Copier:
    def __init__(self, dtype: torch.dtype | None, clone: bool) -> None:
        self.dtype, self.clone = dtype, clone
        self.copies: dict[int, Any] = {}  # by the id of the original module or parameter
        self.callables: list[tuple[Any, Any]] = []  # in the copies: a table, and a key in it

    def _parameter(self, owner: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        """Always a new object, since `Module.to` and `requires_grad_` alter the one they find."""
        if id(parameter) not in self.copies:  # tied weights stay tied
            cast = self.dtype and parameter.is_floating_point()
            dtype = parameter_dtype(owner, name, self.dtype) if self.dtype and cast else None
            values = parameter.detach().to(dtype=dtype, copy=self.clone)
            self.copies[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
        return self.copies[id(parameter)]

    def _module(self, module: M, paths: list[str]) -> M:
        twin = self.copies[id(module)] = object.__new__(type(module))
        attributes = vars(twin)
        attributes.update(vars(module))
        for key, value in vars(module).items():
            if isinstance(value, (dict, set)):  # a tuple is quicker than a union
                attributes[key] = value.copy()
            elif callable(value) and not _is_a_formula(value):
                self.callables.append((attributes, key))
        for hooks in twin._forward_pre_hooks, twin._forward_hooks:
            self.callables += [(hooks, key) for key in hooks]
        for name, parameter in twin._parameters.items():
            if parameter is not None:
                twin._parameters[name] = self._parameter(twin, name, parameter)
        for name, buffer in twin._buffers.items():
            if buffer is not None:
                dtype = self.dtype if buffer.is_floating_point() else None
                twin._buffers[name] = buffer.to(dtype=dtype, copy=self.clone)
        for name, child in twin._modules.items():
            below = paths if "" in paths else _below(name, paths)
            if child is not None and below:
                twin._modules[name] = self._module(child, below)
        return twin

    def copy(self, module: M, paths: Iterable[str]) -> M:
        root = self._module(module, list(paths))
        for table, key in self.callables:
            if isinstance(table[key], _CALLABLES):
                table[key] = rebound(table[key], lambda part: self.copies.get(id(part), part))
        return root


def copy_of(module: M, dtype: torch.dtype | None = None, paths: Iterable[str] = ("",)) -> M:
    """A cheap copy of the modules at `paths`, all below them and all above them.

    Other modules are shared. So is the weights' memory, unless `dtype` changes them: in this copy
    a weight may be replaced or cast, but never written into.
    """
    return _Copier(dtype, clone=False).copy(module, paths)


def independent_copy(module: M, dtype: torch.dtype | None = None) -> M:
    """A copy that shares no module and no weight with the original."""
    return _Copier(dtype, clone=True).copy(module, [""])
