"""What the engines' weight layouts share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.weights.names import weight_shapes
from kimi_ref.weights.part import is_vision


class EngineWeights(Mapping[str, Tensor]):
    """An artifact's weights under their released names, each decoded when it is asked for."""

    def __init__(self, config: Config, tower: bool) -> None:
        self.shapes = {n: shape for n, shape in weight_shapes(config) if tower or not is_vision(n)}

    @abstractmethod
    def read(self, name: str) -> Tensor: ...

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.shapes:
            raise KeyError(name)
        return self.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def split_kv_b(weight: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """As absorbed MLA wants it: [H * (nope + V), R] -> keys [H, R, nope], values [H, V, R]"""
    mla = config.text.mla
    keys, values = weight.unflatten(0, (mla.heads, -1)).split([mla.nope_dim, mla.v_dim], dim=1)
    return keys.mT, values


def join_kv_b(keys: Tensor, values: Tensor) -> Tensor:
    return torch.cat([keys.mT, values], dim=1).flatten(0, 1)
