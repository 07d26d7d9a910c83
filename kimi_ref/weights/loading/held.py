"""A model's weights by their released names, wherever it keeps them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.weights.formats import TensorShape, fp8
from kimi_ref.weights.loading.loader import origin_of
from kimi_ref.weights.loading.on_demand import OnDemand
from kimi_ref.weights.names import parameter_of, weight_shape

_BLOCK_WEIGHTS = 2**22


def row_blocks(shape: TensorShape, weights: int | None = None) -> Iterator[slice]:
    """Runs of rows that are small enough to handle at once, and never split an FP8 block."""
    side = fp8.BLOCK[0]
    step = side * math.ceil((weights or _BLOCK_WEIGHTS) / math.prod(shape[1:]) / side)
    return (slice(row, min(row + step, shape[0])) for row in range(0, shape[0], step))


class Held:
    """A weight that is still its source's, though a cast may have rounded it, is read there."""

    def __init__(self, model: Kimi) -> None:
        self.model, origin = model, origin_of(model)
        self.source = origin.weights if origin else None
        self._own: dict[str, Tensor | None] = {}

    def own(self, name: str) -> Tensor | None:
        """The model's values for a weight, or None if they are only the source's."""
        if name not in self._own:
            value = self._find(name)
            if value is not None and self.source:
                unedited = value.cpu().equal(self.source.read(name, value.dtype))
                value = None if unedited else value
            self._own[name] = value
        return self._own[name]

    def _find(self, name: str) -> Tensor | None:
        parameter, expert = parameter_of(name)
        path, _, leaf = parameter.rpartition(".")
        try:
            module = self.model.get_submodule(path)
            if isinstance(module, OnDemand) and module.reads(leaf, self.source, parameter):
                return None
            found = getattr(module, leaf)
            value = (found if expert is None else found[expert]).detach()
        except (AttributeError, IndexError) as error:
            raise InputError(f"model: it was edited, and no longer has {name}") from error
        if value.shape != (shape := weight_shape(name, self.model.config)):
            raise InputError(
                f"model: {name} has shape {list(value.shape)}, but its config says {list(shape)}"
            )
        return None if value.is_meta else value

    def read(
        self, name: str, dtype: torch.dtype = torch.float64, rows: slice = slice(None)
    ) -> Tensor:
        if (own := self.own(name)) is not None:
            return own[rows].to("cpu", dtype, copy=True)
        if self.source is None:
            raise InputError(f"model: holds no values for {name}")
        return self.source.read(name, dtype, rows)


def weight_blocks(
    model: Kimi, name: str, shape: TensorShape, dtype: torch.dtype = torch.float64
) -> Iterator[Tensor]:
    """One weight, decoded, in `row_blocks`."""
    held = Held(model)
    return (held.read(name, dtype, rows) for rows in row_blocks(shape))
