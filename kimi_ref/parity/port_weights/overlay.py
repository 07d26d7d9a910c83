"""A port's weights laid over the source's: which can be used, and why the others cannot."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.port_weights.faults import CodeGrid, Fault
from kimi_ref.parity.port_weights.opening import open_port
from kimi_ref.parity.port_weights.orders import Orders
from kimi_ref.parity.run.reloading import with_weights
from kimi_ref.weights.config.write import release_like
from kimi_ref.weights.formats import FLOATS, Header, TensorShape
from kimi_ref.weights.loading.accounting import Problem, find_problems
from kimi_ref.weights.loading.dialects import respeller
from kimi_ref.weights.loading.held import Held, row_blocks
from kimi_ref.weights.loading.loader import Origin, build, origin_of
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.names import parameter_of, weight_of, weight_shapes
from kimi_ref.weights.part import Part, is_vision, layer_of

_NEARLY_ALL = 0.85
_CACHED = 2**20  # decoded values that stay in the CPU's cache


def _same_layout(name: str, found: TensorShape, wanted: TensorShape) -> bool:
    """Whether they differ only in axes of size one, flattening, or a padded vocabulary."""
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        return found[1:] == wanted[1:] and found >= wanted
    squeezed = [[size for size in shape if size != 1] for shape in (found, wanted)]
    return bool(found) and (
        squeezed[0] == squeezed[1] or found == (wanted[0], math.prod(wanted[1:]))
    )


def _dropped(names: list[str], present: set[str], whole: bool) -> Iterator[str]:
    """What is absent from a whole checkpoint, or from an otherwise complete piece of a subset."""
    regions: dict[object, list[str]] = defaultdict(list)
    for name in names:
        regions[is_vision(name), None if whole else layer_of(name)].append(name)
    for members in regions.values():
        there = [name for name in members if name in present]
        kinds = [{parameter_of(name)[0] for name in some} for some in (there, members)]
        share = min(len(there) / len(members), len(kinds[0]) / len(kinds[1]))
        if there and (whole or share >= _NEARLY_ALL):
            yield from (name for name in members if name not in present)


class Overlay:
    """The port's weights where they can be used, else the model's, as a source of plain floats."""

    def __init__(self, model: Kimi, given: Any, part: Part) -> None:
        self.model, self.part = model, part
        self._unchanged: dict[str, bool] = {}
        self.port, self.is_checkpoint, self.gguf = open_port(model, given, part)
        self.config = self.port.config
        self.headers = {name: Header(shape, "F64") for name, shape in weight_shapes(self.config)}
        self.names = [name for name in self.headers if part.holds(name)]
        self.usable = {name for name in self.headers if self._stored_shape(name)}
        if self.usable.isdisjoint(self.names):
            example = self.names[-1]
            raise InputError(
                f"{self.port.where}: holds none of the model's weights, such as {example}"
            )
        dropped = Fault("dropped", "dropped: the port holds its neighbours, but not this")
        # Of the part's weights, those that are suspect before any value is read.
        self.faults = dict.fromkeys(_dropped(self.names, self.usable, self.is_checkpoint), dropped)
        # Tensors that have no place in the model.
        self.foreign = sorted(self.gguf.foreign()) if self.gguf else []
        spelling = getattr(self.port.source, "spelling", {})
        released = {theirs: ours for ours, theirs in spelling.items()}
        for problem in find_problems(self.port, Part()):
            stored = released.get(problem.name, problem.name)
            name = weight_of(stored)
            if problem.kind == "extra":
                self.foreign.append(problem.name)
            elif name in self.usable and (fault := self._fault(problem, name, stored)):
                self.usable.remove(name)
                if part.holds(name):
                    self.faults[name] = fault
        self.orders = Orders(Held(model), self.read, self.usable, self.config)
        for router in (name for name in self.headers if name.endswith(".gate.weight")):
            if part.holds(router) or self.is_pruned:
                self.orders.match_experts(router.removesuffix(".gate.weight"))

    @property
    def is_pruned(self) -> bool:
        return self.config != self.model.config

    @cached_property
    def adapted(self) -> dict[str, int]:
        """The weights beside which a LoRA adapter lies that is not zero -> its rank."""
        found, source = {}, self.port.source
        for stored in self.foreign if not self.gguf else ():
            module, is_up, _ = stored.partition(".lora_B.")
            name = respeller(self.config)(stored) if is_up else ""
            if name in source.headers and source.read(name).any():
                found[respeller(self.config)(f"{module}.weight")] = source.headers[name].shape[-1]
        return found

    def _fault(self, problem: Problem, name: str, stored: str) -> Fault | None:
        """None where the weight can be read all the same, or is refused only when it is read."""
        if problem.kind == "undecodable":
            return None
        if problem.kind == "missing":
            return Fault("dropped", f"{problem.name} is absent")
        found, wanted = self.port.source.headers[stored], self.shape(name)
        where, leaf = f"{self.port.where}: {problem.name}", stored.rpartition(".")[2]
        if kind := self.port.format(name):
            if self._fits_with_scales_transposed(name, kind.scale_part):
                return Fault("scale-grid", "its grid of scales is stored transposed")
            wanted = kind.parts(wanted)[leaf].shape
        elif found.dtype not in FLOATS:
            raise InputError(f"{where}: {found.dtype} cannot be decoded")
        elif _same_layout(name, found.shape, wanted):
            return None
        if found.shape == wanted[::-1] != wanted:
            return Fault("transposed", f"transposed: its {leaf} {problem.detail}")
        if kind and not self.is_checkpoint:  # with no config, the format was only a guess
            raise InputError(f"{where} {problem.detail}; pass it decoded instead")
        return Fault("misshapen", f"its {leaf} {problem.detail}")

    def _fits_with_scales_transposed(self, name: str, part: str) -> bool:
        found, shape = dict(self.port.stored(name).headers), self.shape(name)
        if part in found:
            found[part] = found[part]._replace(shape=found[part].shape[::-1])
        kind = self.port.identify(found, shape, is_vision(name))
        return bool(kind and kind.fits(found, shape))

    def shape(self, name: str) -> TensorShape:
        return self.headers[name].shape

    def _stored_shape(self, name: str) -> TensorShape | None:
        if self.port.format(name):
            return self.shape(name)
        found = self.port.source.headers.get(name)
        return found.shape if found else None

    def grid(self, name: str) -> CodeGrid | None:
        """Of the format that the port holds a weight in. None for plain floats."""
        if self.gguf:
            return CodeGrid.of_ggml(*self.gguf.bits_per_weight(name))
        kind = self.port.format(name)
        return (
            CodeGrid.of(kind.name, kind.block_in(self.shape(name)), kind.levels) if kind else None
        )

    def stored_as(self, name: str) -> str:
        if self.gguf:
            return self.gguf.bits_per_weight(name)[0]
        kind = self.port.format(name)
        return kind.name if kind else self.port.source.headers[name].dtype

    def read(
        self, name: str, rows: slice = slice(None), dtype: torch.dtype = torch.float64
    ) -> Tensor:
        if name not in self.usable:
            return self.source(name, rows, dtype)
        shape = self.shape(name)
        rows = slice(*rows.indices(shape[0]))  # an engine may pad its vocabulary
        if name.endswith("A_log") or (self._stored_shape(name) or ())[1:] == shape[1:]:
            return self.port.read(name, dtype, rows)
        return self.port.read(name, dtype).reshape(shape)[rows]

    def source(
        self, name: str, rows: slice = slice(None), dtype: torch.dtype = torch.float64
    ) -> Tensor:
        """In the port's order of experts and neurons."""
        return self.orders.source(name, slice(*rows.indices(self.shape(name)[0])), dtype)

    def quick_pairs(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """As `pairs`, in float32 and in blocks that stay in the CPU's cache."""
        for rows in row_blocks(self.shape(name), _CACHED):
            yield self.read(name, rows, torch.float32), self.source(name, rows, torch.float32)

    def pairs(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """The port's values and the source's, a few rows at a time."""
        return ((self.read(name, r), self.source(name, r)) for r in row_blocks(self.shape(name)))

    def is_unchanged(self, name: str) -> bool:
        """Whether the port's values are finite, and the source's. It stops where they are not."""
        if name not in self._unchanged:
            errors = (source.sub_(port).flatten() for port, source in self.quick_pairs(name))
            self._unchanged[name] = all(error.dot(error) == 0 for error in errors)
        return self._unchanged[name]

    def match_neurons(self, name: str) -> bool:
        if found := self.orders.match_neurons(name):
            self._unchanged.clear()
        return found

    def build(self) -> Kimi:
        """The golden model on these weights."""
        model, mixed = self.model, Weights(self.port.where, self.config, self)
        origin = origin_of(model) or Origin(release_like(model.config).release, mixed, Part())
        origin = replace(origin, weights=mixed)
        if self.is_pruned:
            return build(origin, self.config, model.dtype, model.device)
        return with_weights(model, origin)
