"""Weights that are read and decoded when used, then dropped. The golden modules don't know."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kimi_ref.common.precision import wide
from kimi_ref.config import Config
from kimi_ref.weights.loading.read_only import ReadOnly, is_in_place, refuse_edit
from kimi_ref.weights.loading.reuse import Matrix, streamed_product
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.names import expert_name, is_expert_stack, parameter_of, parameter_shapes

IN_MEMORY_WEIGHTS = 2**28  # 2 GiB in float64


def fits_in_memory(config: Config) -> bool:
    return sum(map(math.prod, parameter_shapes(config).values())) <= IN_MEMORY_WEIGHTS


def read_parameter(weights: Weights, name: str, dtype: torch.dtype) -> Tensor:
    """One of the model's parameters, which for experts is the stack of their matrices."""
    if not is_expert_stack(name):
        return weights.read(name, dtype)
    experts = range(parameter_shapes(weights.config)[name][0])
    return torch.stack([weights.read(expert_name(name, e), dtype) for e in experts])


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
        values = self.weights.read(self.stored_name, self.like.dtype).to(self.like.device)
        return ReadOnly.of(values, parameter_of(self.stored_name)[0])

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return streamed_product(Matrix(self.weights, self.stored_name, self.like.dtype), x, bias)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and isinstance(args[1], cls):
            return args[1].linear(args[0], *args[2:])
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


class StoredStack:
    """Stands for a stack of experts' matrices, and fetches only those that are used."""

    def __init__(self, weights: Weights, name: str, like: Tensor) -> None:
        self.__dict__.update(weights=weights, name=name, like=like)

    def __len__(self) -> int:
        return parameter_shapes(self.weights.config)[self.name][0]

    def __getitem__(self, expert: int) -> Tensor:
        name = expert_name(self.name, range(len(self))[expert])
        return StoredMatrix.of(self.weights, name, self.like)

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "data" or is_in_place(attribute):
            refuse_edit(self.name)
        raise AttributeError(f"experts that are read on demand have no {attribute!r}")

    def __setitem__(self, key: object, value: object) -> None:
        refuse_edit(self.name)

    def __setattr__(self, attribute: str, value: object) -> None:
        refuse_edit(self.name)


class OnDemand(nn.Module):
    """Mixed into a module in place of its parameters. The buffer `like` follows casts and moves.

    A weight that is read on demand cannot be edited in place. Once it is assigned, loaded from a
    state dict or passed to `hold`, it is an ordinary parameter.
    """

    plain_class: type  # what the module was before
    store: Weights
    stored: dict[str, str]  # attribute -> the parameter's full name
    like: Tensor

    def streams(self, attribute: str) -> bool:
        return attribute in self.stored and attribute not in self.__dict__

    def reads(self, attribute: str, weights: Weights | None, name: str) -> bool:
        """Whether it streams that very weight. A module may come from another place or model."""
        return self.streams(attribute) and self.store is weights and self.stored[attribute] == name

    def fetch(self, attribute: str, rows: slice = slice(None)) -> Tensor:
        dtype = parameter_dtype(self, attribute, self.like.dtype)
        return self.store.read(self.stored[attribute], dtype, rows).to(self.like.device)

    def hold(self, attribute: str) -> nn.Parameter:
        """Keep a weight in memory from now on, so that it can be edited."""
        if self.streams(attribute):
            dtype = parameter_dtype(self, attribute, self.like.dtype)
            values = read_parameter(self.store, self.stored[attribute], dtype)
            setattr(self, attribute, values.to(self.like.device, copy=True))
        return getattr(self, attribute)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("stored", ()):
            return super().__getattr__(name)
        if is_expert_stack(self.stored[name]):
            return StoredStack(self.store, self.stored[name], self.like)
        return ReadOnly.of(self.fetch(name), self.stored[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (stored := self.__dict__.get("stored", ())):
            self.__dict__["stored"] = {key: stored[key] for key in stored if key != name}
            if isinstance(value, ReadOnly):
                value = nn.Parameter(value.detach().clone(), value.requires_grad)
            elif type(value) is Tensor and not value.requires_grad:
                value = nn.Parameter(value, requires_grad=False)  # so that casts reach it
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for attribute in self.stored:
            if prefix + attribute in state_dict:
                self.hold(attribute)
        super()._load_from_state_dict(state_dict, prefix, *args)


class OnDemandLinear(OnDemand, nn.Linear):
    plain_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        if not self.streams("weight"):
            return super().forward(input)
        weight = StoredMatrix.of(self.store, self.stored["weight"], self.like)
        return weight.linear(input, self.bias)


class OnDemandEmbedding(OnDemand, nn.Embedding):
    plain_class = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        if not self.streams("weight"):
            return super().forward(input)
        ids, places = input.unique(return_inverse=True)
        return torch.cat([self.fetch("weight", slice(i, i + 1)) for i in ids.tolist()])[places]


@cache
def _on_demand_class(kind: type) -> type:
    special: dict[type, type] = {nn.Linear: OnDemandLinear, nn.Embedding: OnDemandEmbedding}
    return special.get(kind) or type(kind.__name__, (OnDemand, kind), {"plain_class": kind})


def read_on_demand(module: Any, attribute: str, weights: Weights, name: str, like: Tensor) -> None:
    """Drop one of a module's parameters, and have it read as `name` whenever it is used."""
    module._parameters.pop(attribute, None)
    if not isinstance(module, OnDemand):
        kind: type = type(module)
        module.__class__ = _on_demand_class(kind)
        module.register_buffer("like", like.clone(), persistent=False)
    module.__dict__.update(store=weights, stored=vars(module).get("stored", {}) | {attribute: name})


def attach_on_demand(model: nn.Module, weights: Weights, like: Tensor) -> None:
    for name in dict(model.named_parameters()):
        path, _, attribute = name.rpartition(".")
        read_on_demand(model.get_submodule(path), attribute, weights, name, like)
