"""A model's weights by their released names, wherever it keeps them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.weights.formats import Blocking, Shape
from kimi_ref.weights.loader import origin_of
from kimi_ref.weights.names import parameter_of

_BLOCK_WEIGHTS = 2**22


def row_blocks(shape: Shape) -> Iterator[slice]:
    """Runs of rows that are small enough to handle at once, and never split an FP8 block."""
    side = Blocking.block[0]
    step = side * math.ceil(_BLOCK_WEIGHTS / math.prod(shape[1:]) / side)
    return (slice(row, min(row + step, shape[0])) for row in range(0, shape[0], step))


def own_weight(model: Kimi, name: str) -> Tensor | None:
    """The weight in memory, or None if it is only its source's, perhaps rounded by a cast."""
    parameter, expert = parameter_of(name)
    path, _, leaf = parameter.rpartition(".")
    module, origin = model.get_submodule(path), origin_of(model)
    held = module._parameters.get(leaf, vars(module).get(leaf))
    if not isinstance(held, Tensor) or held.is_meta:
        if origin is None:
            raise InputError(f"model: holds no values for {name}")
        return None
    held = (held if expert is None else held[expert]).detach().cpu()
    return None if origin and torch.equal(held, origin.weights.read(name, held.dtype)) else held


def weight_blocks(
    model: Kimi, name: str, shape: Shape, dtype: torch.dtype = torch.float64
) -> Iterator[Tensor]:
    """One weight, decoded, in `row_blocks`."""
    own, origin = own_weight(model, name), origin_of(model)
    for rows in row_blocks(shape):
        if own is not None:
            yield own[rows].to(dtype)
        elif origin:
            yield origin.weights.read(name, dtype, rows)
