"""A graph as every runtime presents it: named tensors in, named tensors out."""

import re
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
    """A file, with what the manifest beside it adds."""

    path: Path
    inputs: Sequence[str] | None = None  # names in order, for a format that keeps none
    outputs: Sequence[str] | None = None
    constants: Mapping[str, Any] = {}  # inputs that are not tensors
    traced_shapes: Mapping[str, Sequence[int]] = {}


class ExportedGraph(ABC):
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

    def __init__(self, graph: ExportedGraph, path: Path, names: Mapping[str, str]) -> None:
        self.graph, self.path = graph, path
        # transformers puts these prefixes on a name that is both an input and an output.
        self._inputs = {n: names.get(n, n).removeprefix("input.") for n in graph.inputs}
        self._outputs = {n: names.get(n, n).removeprefix("output.") for n in graph.outputs}
        self.inputs = {ours: graph.inputs[theirs] for theirs, ours in self._inputs.items()}
        self.outputs = list(self._outputs.values())
        self._mapped_outputs = {n: self._outputs[n] for n in graph.outputs if n in names}

    def size(self, name: str, axis: int) -> int | None:
        shape = self.inputs[name].shape
        return shape[axis] if shape and axis < len(shape) else None

    def bound(self, name: str, axis: int) -> int | None:
        return self.size(name, axis) if self.graph.bounded else None

    def require(self, supplied: Collection[str], role: str) -> None:
        if missing := [theirs for theirs, ours in self._inputs.items() if ours not in supplied]:
            listed = dict.fromkeys(re.sub(r"\.\d+\.", ".<layer>.", name) for name in supplied)
            raise InputError(
                f"{self.path}: cannot supply the input {', '.join(missing)}. A name map can tie "
                f"it to one that {role} is given: {', '.join(listed)}"
            )

    def judged(
        self, taps: Collection[str], aliases: Mapping[str, str], carried: Collection[str] = ()
    ) -> dict[str, str]:
        """The outputs that are taps -> their names as taps. `carried` ones feed the next call."""
        found: dict[str, str] = {}
        for name in self.outputs:
            if (tap := aliases.get(name, name)) in found.values():
                raise InputError(f"{self.path}: two of its outputs are named {tap}")
            if tap in taps:
                found[name] = tap
        for theirs, ours in self._mapped_outputs.items():
            if ours not in found and ours not in carried:
                raise InputError(f"names: {theirs} -> {ours}: no such tap; see `kimi-ref taps`")
        if not found:
            raise InputError(
                f"{self.path}: none of its outputs is known: {', '.join(self.outputs)}. A name map "
                "can tie one to a tap, such as logits; `kimi-ref taps` lists them"
            )
        return found

    def _fitted(self, theirs: str, value: Tensor) -> Tensor:
        """A copy in the port's dtype. A size that does not fit is for the runtime to refuse."""
        port, ours = self.graph.inputs[theirs], self._inputs[theirs]
        rank = value.ndim if port.shape is None else len(port.shape)
        if ours == "pixel_values" and rank == 2:
            value = value.flatten(1)
        if value.ndim == 0 and rank == 1:
            value = value[None]
        if rank != value.ndim:
            raise InputError(
                f"{self.path}: cannot supply the input {theirs}: it has {rank} axes, "
                f"and {ours} has shape {list(value.shape)}"
            )
        return torch.empty(value.shape, dtype=port.dtype).copy_(value)

    def __call__(self, supply: Mapping[str, Tensor]) -> dict[str, Tensor]:
        feed = {theirs: self._fitted(theirs, supply[ours]) for theirs, ours in self._inputs.items()}
        return {self._outputs[name]: value for name, value in self.graph(feed).items()}
