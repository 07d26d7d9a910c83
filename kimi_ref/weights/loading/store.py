"""Decoded weights by their released names, whatever holds them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.weights.formats.decoders import (
    Blocking,
    Header,
    decode_fp8,
    decode_int4,
    decode_mxfp4,
    decode_plain,
    stored_kind,
)
from kimi_ref.weights.names import weight_shape

READ_WEIGHTS = 2**22  # of 16 bits: enough to repay opening a file
BLOCK_WEIGHTS = 2**20  # decoded, they stay in the CPU's cache and the allocator reuses their pages
ROW_TILE = 192  # BLAS tiles divide it, so a row's sum is rounded as in the whole matrix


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
    blocking: Blocking = field(default_factory=Blocking)

    def __deepcopy__(self, memo: object) -> "Weights":
        return self

    def read(
        self, name: str, dtype: torch.dtype = torch.float64, rows: slice = slice(None)
    ) -> Tensor:
        with self._naming(name):
            decode, parts = self._stored(name, rows)
            return decode(*parts, dtype)

    def blocks(self, name: str, dtype: torch.dtype = torch.float64) -> Iterator[Tensor]:
        """A matrix, a few rows at a time."""
        count, width = weight_shape(name, self.config)
        four_bit = stored_kind(name, self.source.headers) in ("mxfp4", "int4")
        for rows in tile_blocks(count, READ_WEIGHTS * (4 if four_bit else 1) // width):
            with self._naming(name):
                decode, parts = self._stored(name, rows)
                for block in tile_blocks(len(parts[0]), BLOCK_WEIGHTS // width):
                    yield decode(*(part[block] for part in parts), dtype)

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.where}: {name}: {error}") from error

    def _stored(self, name: str, rows: slice) -> tuple[Callable[..., Tensor], list[Tensor]]:
        """A decoder, and its arguments before the dtype. Each has one row per row of the weight."""
        read, shape = self.source.read, weight_shape(name, self.config)
        kind = stored_kind(name, self.source.headers)
        if kind == "fp8":
            (first, last, _), (height, width) = rows.indices(shape[0]), self.blocking.block
            scale = read(f"{name}_scale_inv")[torch.arange(first, last) // height]
            return partial(decode_fp8, block=(1, width)), [read(name, rows), scale]
        if kind:
            if shape[1] % self.blocking.group:
                raise InputError(f"{shape[1]} columns do not fill groups of {self.blocking.group}")
            if kind == "int4" and (stated := read(f"{name}_shape").tolist()) != list(shape):
                raise InputError(f"weight_shape says {stated}, but the config says {list(shape)}")
            decode = partial(_four_bit, decode_mxfp4 if kind == "mxfp4" else decode_int4, name)
            return decode, [read(f"{name}_packed", rows), read(f"{name}_scale", rows)]
        if name not in self.source.headers:
            raise InputError("this part needs it, but the shard that holds it is absent")
        if name.endswith("A_log"):
            stored = read(name).flatten()
            if stored[shape[0] :].any():
                raise InputError(f"the padding after its {shape[0]} heads is not zero")
            return decode_plain, [stored[: shape[0]][rows]]
        return decode_plain, [read(name, rows)]


def _four_bit(decode: Callable[..., Tensor], name: str, *args: object) -> Tensor:
    try:
        return decode(*args)
    except InputError as error:
        raise InputError(f"{error} (in {name}_scale)") from error
