"""Makes a hook follow its model into a copy.

A hook such as `lambda x: x * norm.weight` refers to a module of the model that it was made for.
Copied as it is, it would go on reading that module, whatever is done to the copy's own.
"""

import copy
from collections.abc import Callable
from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

_MODEL_PARTS = (nn.Module, nn.Parameter)
_CARRIERS = (FunctionType, CellType, tuple, MethodType, partial)


def _references(value: Any) -> list[Any]:
    """What a callable carries with it. Lists and dicts are left out: they collect results."""
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, FunctionType):
        defaults = (value.__kwdefaults__ or {}).values()
        return [*(value.__closure__ or ()), value.__defaults__, *defaults]
    if isinstance(value, CellType):
        try:
            return [value.cell_contents]
        except ValueError:  # the variable has no value yet
            return []
    return list(value) if isinstance(value, tuple) else []


def _reaches_a_model(value: Any) -> bool:
    pending, seen = [value], set()
    for value in pending:
        if isinstance(value, _CARRIERS):
            if id(value) not in seen:
                seen.add(id(value))
                pending += _references(value)
        elif isinstance(value, _MODEL_PARTS):
            return True
    return False


def rebound(hook: Any, counterpart: Callable[[Any], Any]) -> Any:
    """`hook`, with each module or parameter that it refers to replaced by its counterpart."""
    if not _reaches_a_model(hook):
        return hook
    cells: dict[int, CellType] = {}  # a function may refer to itself, through one of these

    def visit(value: Any) -> Any:
        if isinstance(value, _MODEL_PARTS):
            return counterpart(value)
        if not _reaches_a_model(value):
            return value
        if isinstance(value, CellType):
            if id(value) not in cells:
                cells[id(value)] = CellType()
                cells[id(value)].cell_contents = visit(value.cell_contents)
            return cells[id(value)]
        if isinstance(value, MethodType):
            return MethodType(value.__func__, visit(value.__self__))
        if isinstance(value, partial):
            return type(value)(visit(value.func), *visit(value.args), **each(value.keywords))
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(visit, value))
        defaults, closure = visit(value.__defaults__), visit(value.__closure__)
        function = FunctionType(value.__code__, value.__globals__, None, defaults, closure)
        function.__kwdefaults__ = each(value.__kwdefaults__ or {})
        return update_wrapper(function, value)

    def each(named: dict[str, Any]) -> dict[str, Any]:
        return {name: visit(value) for name, value in named.items()}

    return visit(hook)


class Hook(partial[Any]):
    """A function that `copy.deepcopy` takes along with its model. A plain one is only shared."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hook":
        return rebound(self, lambda part: copy.deepcopy(part, memo))
