"""Weights that are read and decoded when used, then dropped. The golden modules don't know."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kimi_ref.common.precision import wide
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.names import expert_name, is_expert_stack


def parameter_dtype(module: nn.Module, name: str, dtype: torch.dtype) -> torch.dtype:
    return wide(dtype) if name in getattr(module, "float32", ()) else dtype


class StoredMatrix(Tensor):
    """A matrix that `F.linear` decodes a block at a time. Any other use decodes all of it."""

    weights: Weights
    stored_name: str
    like: Tensor

    @classmethod
    def of(cls, weights: Weights, name: str, like: Tensor) -> "StoredMatrix":
        matrix = like.as_subclass(cls)
        matrix.__dict__.update(weights=weights, stored_name=name, like=like)
        return matrix

    def whole(self) -> Tensor:
        return self.weights.read(self.stored_name, self.like.dtype).to(self.like.device)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        parts, row = [], 0
        for block in self.weights.blocks(self.stored_name, self.like.dtype):
            offsets = None if bias is None else bias[row : row + len(block)]
            parts.append(F.linear(x, block.to(x.device), offsets))
            row += len(block)
            del block  # so that the next one takes its place in the cache
        return torch.cat(parts, dim=-1)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and isinstance(args[1], cls):
            return args[1].linear(args[0], *args[2:])
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


class StoredStack:
    """Stands for a stack of experts' matrices, and fetches only those that are used."""

    def __init__(self, weights: Weights, name: str, like: Tensor) -> None:
        self.weights, self.name, self.like = weights, name, like

    def __getitem__(self, expert: int) -> Tensor:
        return StoredMatrix.of(self.weights, expert_name(self.name, expert), self.like)


class OnDemand(nn.Module):
    """Mixed into a module in place of its parameters. The buffer `like` follows casts and moves."""

    store: Weights
    stored: dict[str, str]  # attribute -> the parameter's full name
    like: Tensor

    def fetch(self, attribute: str, rows: slice = slice(None)) -> Tensor:
        dtype = parameter_dtype(self, attribute, self.like.dtype)
        return self.store.read(self.stored[attribute], dtype, rows).to(self.like.device)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("stored", ()):
            return super().__getattr__(name)
        if is_expert_stack(self.stored[name]):
            return StoredStack(self.store, self.stored[name], self.like)
        return self.fetch(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A weight that is given a value is no longer read."""
        if name in (stored := self.__dict__.get("stored", ())):
            self.__dict__["stored"] = {key: stored[key] for key in stored if key != name}
        super().__setattr__(name, value)

    def streams(self, attribute: str) -> bool:
        return attribute in self.stored and attribute not in self.__dict__


class OnDemandLinear(OnDemand, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not self.streams("weight"):
            return super().forward(input)
        weight = StoredMatrix.of(self.store, self.stored["weight"], self.like)
        return weight.linear(input, self.bias)


class OnDemandEmbedding(OnDemand, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if not self.streams("weight"):
            return super().forward(input)
        ids, places = input.unique(return_inverse=True)
        return torch.cat([self.fetch("weight", slice(i, i + 1)) for i in ids.tolist()])[places]


@cache
def _on_demand_class(kind: type) -> type:
    special: dict[type, type] = {nn.Linear: OnDemandLinear, nn.Embedding: OnDemandEmbedding}
    return special.get(kind) or type(kind.__name__, (OnDemand, kind), {})


def attach_on_demand(model: nn.Module, weights: Weights, like: Tensor) -> None:
    for path, module in model.named_modules():
        names = [name for name, _ in module.named_parameters(recurse=False)]
        for name in names:
            delattr(module, name)
        if names:
            kind: type = type(module)
            module.__class__ = _on_demand_class(kind)
            module.__dict__.update(store=weights, stored={name: f"{path}.{name}" for name in names})
            module.register_buffer("like", like.clone(), persistent=False)
