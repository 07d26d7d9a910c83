"""Weights that are read and decoded when used, then dropped. The golden modules don't know."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.precision import wide
from kimi_ref.weights.names import expert_name, is_expert_stack
from kimi_ref.weights.store import Weights

BLOCK_WEIGHTS = 2**22


def parameter_dtype(module: nn.Module, name: str, dtype: torch.dtype) -> torch.dtype:
    return wide(dtype) if name in getattr(module, "float32", ()) else dtype


class StoredStack:
    """Stands for a stack of experts' matrices, and fetches the one that is asked for."""

    def __init__(self, weights: Weights, name: str, like: Tensor) -> None:
        self.weights, self.name, self.like = weights, name, like

    def __getitem__(self, expert: int) -> Tensor:
        matrix = self.weights.read(expert_name(self.name, expert), self.like.dtype)
        return matrix.to(self.like.device)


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


class OnDemandLinear(OnDemand, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if "weight" in self.__dict__:  # replaced from outside
            return super().forward(input)
        step, bias = math.ceil(BLOCK_WEIGHTS / self.in_features), self.bias
        blocks = [slice(row, row + step) for row in range(0, self.out_features, step)]
        parts = [
            F.linear(input, self.fetch("weight", rows), None if bias is None else bias[rows])
            for rows in blocks
        ]
        return torch.cat(parts, dim=-1)


class OnDemandEmbedding(OnDemand, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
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
            module.__class__ = _on_demand_class(type(module))
            module.__dict__.update(store=weights, stored={name: f"{path}.{name}" for name in names})
            module.register_buffer("like", like.clone(), persistent=False)
