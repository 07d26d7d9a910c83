"""One tensor of a dump, before it is read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_ref.errors import InputError


class Entry(NamedTuple):
    spelling: str  # its name in the dump
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, name: str, value: Any) -> "Entry":
        tensor = as_tensor(name, value)
        return cls(name, tuple(tensor.shape), lambda: tensor)


def as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: expected a tensor, got {type(value).__name__}") from error
