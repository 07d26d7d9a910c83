"""Decoded weights by their released names, whatever holds them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.weights.formats import FLOATS, Format, Header, TensorShape, Undecodable, decode_plain
from kimi_ref.weights.formats.base import Coded, Stored, part_fits
from kimi_ref.weights.formats.identify import MARKS, PARTS, Quantisation, identify
from kimi_ref.weights.names import expert_name, is_expert_stack, parameter_shapes, weight_shape
from kimi_ref.weights.part import is_vision

READ_WEIGHTS = 2**22  # of 16 bits: enough to repay opening a file
BLOCK_WEIGHTS = 2**20  # decoded, they stay in the CPU's cache and the allocator reuses their pages
ROW_TILE = 192  # BLAS tiles divide it, so a row's sum is rounded as in the whole matrix
_RECENT_WEIGHTS = 2**12  # whose tensors' headers are kept at hand


def tile_blocks(count: int, size: int) -> list[slice]:
    """Whole tiles, about `size` rows at a time. The last block takes the rows left over."""
    step = max(1, size // ROW_TILE) * ROW_TILE
    edges = [0, *range(step, count - ROW_TILE + 1, step), count]
    return [slice(*pair) for pair in pairwise(edges)]


class Source(Protocol):
    """Tensors as they are stored."""

    @property
    def headers(self) -> Mapping[str, Header]: ...

    def read(self, name: str, rows: slice = ...) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Weights:
    where: str  # names the source in errors
    config: Config
    source: Source
    quantisation: Quantisation = field(default_factory=Quantisation)
    draft_layers: int = 0  # a drafter's, stored after the model's own and never read
    _recent: dict[str, dict[str, Header]] = field(default_factory=dict, init=False, repr=False)

    def __deepcopy__(self, memo: object) -> "Weights":
        return self

    def read(
        self, name: str, dtype: torch.dtype = torch.float64, rows: slice = slice(None)
    ) -> Tensor:
        with self._naming(name):
            if not (kind := self.format(name)):
                return decode_plain(self._plain(name, rows), dtype)
            return self._decode(name, kind, self._coded(name, kind, rows), dtype)

    def blocks(
        self, name: str, dtype: torch.dtype = torch.float64, first: int | None = None
    ) -> Iterator[Tensor]:
        """A matrix, or only so many of its first rows, a few rows at a time."""
        (count, width), kind = weight_shape(name, self.config), self.format(name)
        at_once = READ_WEIGHTS * (4 if kind and kind.bits <= 4 else 1)
        for rows in tile_blocks(first or count, at_once // width):
            blocks = tile_blocks(rows.stop - rows.start, BLOCK_WEIGHTS // width)
            with self._naming(name):
                if kind:
                    coded = self._coded(name, kind, rows)
                    yield from (self._decode(name, kind, coded.rows(b), dtype) for b in blocks)
                else:
                    plain = self._plain(name, rows)
                    yield from (decode_plain(plain[block], dtype) for block in blocks)

    def format(self, name: str) -> Format | None:
        """How a weight is stored. None means as plain floats."""
        if not name.endswith(".weight") or len(shape := weight_shape(name, self.config)) != 2:
            return None
        return self.identify(self.stored(name).headers, shape, is_vision(name))

    def identify(
        self, found: Mapping[str, Header], shape: TensorShape, in_tower: bool
    ) -> Format | None:
        kind = identify(found, shape, self.quantisation)
        if self.quantisation.transformed and (kind or not in_tower):
            return Undecodable(scheme="a transform of the weights (transform_config)")
        return kind

    def stored(self, name: str) -> Stored:
        """The tensors that hold a matrix, as they are stored."""
        module, headers = name.removesuffix("weight"), self.source.headers
        if (found := self._recent.get(name)) is None:
            if len(self._recent) > _RECENT_WEIGHTS:
                self._recent.clear()
            found = {part: header for part in PARTS if (header := headers.get(module + part))}
            self._recent[name] = found
        return Stored(found, lambda part, rows: self.source.read(module + part, rows))

    def scales(self, name: str, rows: slice = slice(None)) -> Tensor:
        """What multiplies each level of a quantised matrix: float64 [rows, columns]"""
        with self._naming(name):
            if not (kind := self.format(name)):
                raise InputError("is not quantised, so it has no scales")
            scales = kind.scales(self._coded(name, kind, rows))
        shape = weight_shape(name, self.config)
        if scales.shape[1] == shape[1]:
            return scales
        return scales.repeat_interleave(kind.block_in(shape)[1], dim=1)[:, : shape[1]]

    def declarations(self) -> tuple[str, ...]:
        """The quantised arithmetic that the checkpoint's config asks of an engine.

        The config says which formats take rounded inputs, and the tensors say where those are.
        """
        stated, everywhere, in_experts = self.quantisation, set[str](), set[str]()
        if any(scheme.activations for scheme in stated.schemes):
            marks = tuple(f".{mark}" for mark in MARKS)
            modules = {n.rpartition(".")[0] for n in self.source.headers if n.endswith(marks)}
            for parameter in parameter_shapes(self.config):
                is_expert = is_expert_stack(parameter)
                name = expert_name(parameter, 0) if is_expert else parameter
                if name.rpartition(".")[0] in modules and (kind := self.format(name)):
                    (in_experts if is_expert else everywhere).update(stated.activations_of(kind))
        return (
            *(f"{precision}-activations" for precision in sorted(everywhere)),
            *(f"{precision}-expert-activations" for precision in sorted(in_experts - everywhere)),
            *["fp8-kv-cache"] * (stated.kv_cache == "fp8"),
        )

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.where}: {name}: {error}") from error

    def _coded(self, name: str, kind: Format, rows: slice) -> Coded:
        stored, shape = self.stored(name), weight_shape(name, self.config)
        for part, wanted in kind.parts(shape).items():  # a port's weights come unchecked
            if part not in stored.headers:
                raise InputError(f"is stored as {kind.name}, but its {part} is absent")
            if not part_fits(part, found := stored.headers[part], wanted):
                raise InputError(f"its {part} {misfit(found, wanted)}, as {kind.name} needs")
        return kind.read(stored, shape, rows)

    def _decode(self, name: str, kind: Format, coded: Coded, dtype: torch.dtype) -> Tensor:
        try:
            return kind.decode(coded, dtype)
        except InputError as error:
            scale = name.removesuffix("weight") + kind.scale_part
            raise InputError(f"{error} (in {scale})") from error

    def _plain(self, name: str, rows: slice) -> Tensor:
        if name not in self.source.headers:
            raise InputError("this part needs it, but the shard that holds it is absent")
        if not name.endswith("A_log"):
            return self.source.read(name, rows)
        (heads,), stored = weight_shape(name, self.config), self.source.read(name).flatten()
        if stored[heads:].any():
            raise InputError(f"the padding after its {heads} heads is not zero")
        return stored[:heads][rows]


def misfit(found: Header, wanted: Header) -> str:
    dtype = "a float type" if wanted.dtype in FLOATS else wanted.dtype
    return f"is {list(found.shape)} {found.dtype}, not {list(wanted.shape)} in {dtype}"
