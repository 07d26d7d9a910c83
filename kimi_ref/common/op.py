"""A pure function held as a submodule, so that it can be hooked or swapped from outside."""

from collections.abc import Callable
from typing import Any

from torch import nn


class Op(nn.Module):
    def __init__(self, fn: Callable[..., Any], **constants: Any) -> None:
        super().__init__()
        self.fn, self.constants = fn, constants

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs, **self.constants)

    def extra_repr(self) -> str:
        return getattr(self.fn, "__name__", "")
