"""A graph as every runtime presents it: named tensors in, named tensors out."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_ref.errors import InputError


class Port(NamedTuple):
    shape: tuple[int | None, ...] | None  # None where a size, or the rank, is not fixed
    dtype: torch.dtype


class GraphFile(NamedTuple):
    """A file, with what the manifest beside it says of its flat inputs and outputs."""

    path: Path
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    constants: Mapping[str, Any] = {}  # inputs that are not tensors


class Graph(ABC):
    inputs: dict[str, Port]
    outputs: list[str]
    bounded = False  # whether a port's sizes are upper bounds

    @abstractmethod
    def __init__(self, file: GraphFile) -> None: ...

    @abstractmethod
    def __call__(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`feed` holds each input, in order. The graph may write to it."""


class Named:
    """A graph under the names that we know, after the user's name map."""

    def __init__(self, graph: Graph, path: Path, names: Mapping[str, str]) -> None:
        self.graph, self.path = graph, path
        # transformers puts these prefixes on a name that is both an input and an output.
        self._inputs = {n: names.get(n, n).removeprefix("input.") for n in graph.inputs}
        self._outputs = {n: names.get(n, n).removeprefix("output.") for n in graph.outputs}
        self.inputs = {ours: graph.inputs[theirs] for theirs, ours in self._inputs.items()}
        self.outputs = list(self._outputs.values())

    def size(self, name: str, axis: int) -> int | None:
        shape = self.inputs[name].shape
        return shape[axis] if shape and axis < len(shape) else None

    def bound(self, name: str, axis: int) -> int | None:
        return self.size(name, axis) if self.graph.bounded else None

    def require(self, supplied: Collection[str], role: str) -> None:
        if missing := [theirs for theirs, ours in self._inputs.items() if ours not in supplied]:
            raise InputError(
                f"{self.path}: cannot supply the input {', '.join(missing)}. A name map can tie "
                f"it to one that {role} is given: {', '.join(supplied)}"
            )

    def judged(self, taps: Collection[str], aliases: Mapping[str, str]) -> dict[str, str]:
        """The outputs that are taps -> their names as taps."""
        found = {n: aliases.get(n, n) for n in self.outputs if aliases.get(n, n) in taps}
        if not found:
            raise InputError(
                f"{self.path}: none of its outputs is known: {', '.join(self.outputs)}. A name map "
                "can tie one to a tap, such as logits; `kimi-ref taps` lists them"
            )
        return found

    def __call__(self, supply: Mapping[str, Tensor]) -> dict[str, Tensor]:
        feed = {}
        for theirs, ours in self._inputs.items():
            port, value = self.graph.inputs[theirs], supply[ours]
            if port.shape is not None and len(port.shape) != value.ndim:
                raise InputError(
                    f"{self.path}: cannot supply the input {theirs}: it has {len(port.shape)} "
                    f"axes, and {ours} has shape {list(value.shape)}"
                )
            feed[theirs] = torch.empty(value.shape, dtype=port.dtype).copy_(value)
        return {self._outputs[name]: value for name, value in self.graph(feed).items()}
