"""Seams: steps of the model that have no weights, held as submodules so that they have a path."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class Op(nn.Module):
    """Calls `fn(*arguments, **constants)`. It can be hooked from outside, or given another `fn`.

    `fn` is the `definition`, unless there is a `tuned` form: one from `kimi_ref.fast` that gives
    the same result in less time or memory.
    """

    def __init__(
        self,
        definition: Callable[..., Any],
        *,
        tuned: Callable[..., Any] | None = None,
        **constants: Any,
    ) -> None:
        super().__init__()
        self.definition, self.fn, self.constants = definition, tuned or definition, constants

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs, **self.constants)

    def extra_repr(self) -> str:
        return getattr(self.fn, "__name__", "")


def use_definitions(model: nn.Module) -> None:
    """Have every seam run its definition in place of its tuned form."""
    for module in model.modules():
        if isinstance(module, Op):
            module.fn = module.definition


LinearMap = Tensor | nn.Module
"""A weight [out, in], or a layer that holds one. Modules pass the layer, so that its hooks run."""


def apply_linear(x: Tensor, weight: LinearMap, bias: Tensor | None = None) -> Tensor:
    """x W^T + b. A layer brings its own bias."""
    return F.linear(x, weight, bias) if isinstance(weight, Tensor) else weight(x)
