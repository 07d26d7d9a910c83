"""A tensor that refuses writes, for weights that are read afresh at each use."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from kimi_ref.errors import InputError

_IN_PLACE_OPERATORS = {"__set__", "__setitem__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
}


def refuse_edit(name: str) -> NoReturn:
    raise InputError(
        f"{name}: is read on demand, so an edit in place would be lost. Call the module's "
        f"hold({name.rpartition('.')[2]!r}) first, assign a new tensor, or load with "
        "on_demand=False"
    )


def is_in_place(method: str) -> bool:
    """By torch's convention, such as `mul_`. `requires_grad_` leaves the values alone."""
    underscored = method.endswith("_") and not method.endswith("__")
    return method in _IN_PLACE_OPERATORS or (underscored and method != "requires_grad_")


class ReadOnly(Tensor):
    """Its views, such as `w[0]` and `w.data`, are read-only too. Other results are plain."""

    parameter: str  # the name of the weight

    @classmethod
    def of(cls, values: Tensor, parameter: str) -> "ReadOnly":
        guarded = values.as_subclass(cls)
        guarded.parameter = parameter
        return guarded

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        kwargs, written = kwargs or {}, []
        if is_in_place(getattr(func, "__name__", "")) or kwargs.get("inplace"):
            written.append(args[0] if args else kwargs.get("tensor", kwargs.get("input")))
        for target in tree_leaves([*written, kwargs.get("out")]):
            if isinstance(target, cls):
                refuse_edit(target.parameter)

        with torch._C.DisableTorchFunctionSubclass():
            weights = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]

            def guard(result: Any) -> Any:
                if isinstance(result, np.ndarray):
                    result.flags.writeable = result.flags.owndata
                elif type(result) is Tensor:
                    for weight in weights:
                        if torch._C._is_alias_of(result, weight):  # type: ignore[attr-defined]
                            return cls.of(result, weight.parameter)
                return result

            result = func(*args, **kwargs)
            many = type(result) in (tuple, list)  # such as the views that `chunk` gives
            return tree_map(guard, result) if many else guard(result)
