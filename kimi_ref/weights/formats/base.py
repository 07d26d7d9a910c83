"""What every quantised format is: a matrix of small codes, and scales that blocks of them share.

    weight = (level of the code - zero point) * scale

A format's tensors are named by their last part: `qweight` in `layers.0.mlp.up_proj.qweight`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

TensorShape = tuple[int, ...]
BlockShape = tuple[
    int | None, int | None
]  # rows and columns that share a scale; None is all of them
FLOATS = ("BF16", "F16", "F32", "F64")


class Header(NamedTuple):
    shape: TensorShape
    dtype: str  # as safetensors spells it


class Stored(NamedTuple):
    """The tensors that hold one matrix."""

    headers: Mapping[str, Header]
    read: Callable[[str, slice], Tensor]

    def whole(self, part: str) -> Tensor:
        return self.read(part, slice(None))


class Coded(NamedTuple):
    """Some rows of a matrix, not yet decoded. Each tensor has one row for each of those rows."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None = None
    bias: Tensor | None = None
    global_scale: Tensor | None = None

    def rows(self, rows: slice) -> "Coded":
        return Coded._make(None if x is None else x[rows] for x in self)


@dataclass(frozen=True, kw_only=True)
class Format(ABC):
    """A way to store a matrix [out, in]."""

    bits: int = 4  # of one code
    block: BlockShape = (1, 32)
    zero_point: bool = False  # whether each block has an offset of its own

    @property
    @abstractmethod
    def name(self) -> str:
        """As people call it, such as "NVFP4"."""

    @property
    def scale_part(self) -> str:
        return "weight_scale"

    @property
    def levels(self) -> Tensor:
        """What a code can stand for, ascending, before its zero point and scale."""
        return torch.arange(2**self.bits, dtype=torch.float64) - 2 ** (self.bits - 1)

    @classmethod
    @abstractmethod
    def recognise(cls, found: Mapping[str, Header], shape: TensorShape) -> "Format | None":
        """The variant that these tensors are meant to be, though some be missing or misshapen."""

    @abstractmethod
    def parts(self, shape: TensorShape) -> dict[str, Header]:
        """The tensors that hold a matrix of this shape."""

    @abstractmethod
    def read(self, stored: Stored, shape: TensorShape, rows: slice) -> Coded: ...

    @abstractmethod
    def decode(self, coded: Coded, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        """The tensors of `parts`, by rounding each weight to the nearest level."""

    def scales(self, coded: Coded) -> Tensor:
        """What multiplies the levels, in float64: [rows, blocks in a row]"""
        return coded.scale.double()

    def as_stated(self, stated: Self) -> Self:
        """This layout, with what only a config can say for certain."""
        zero_point = self.zero_point or stated.zero_point
        return replace(self, bits=stated.bits, block=stated.block, zero_point=zero_point)

    def block_in(self, shape: TensorShape) -> tuple[int, int]:
        return self.block[0] or shape[0], self.block[1] or shape[1]

    def grid(self, shape: TensorShape) -> tuple[int, int]:
        """How many blocks there are, down and across. Those at the edges may be partial."""
        height, width = self.block_in(shape)
        return -(-shape[0] // height), -(-shape[1] // width)

    def read_grid(self, stored: Stored, part: str, shape: TensorShape, rows: slice) -> Tensor:
        """One value for each block -> [rows, blocks in a row]"""
        height, grid = self.block_in(shape)[0], self.grid(shape)
        if height == 1 and stored.headers[part].shape == grid:
            return stored.read(part, rows)
        return stored.whole(part).reshape(grid)[torch.arange(shape[0])[rows] // height]

    def fits(self, found: Mapping[str, Header], shape: TensorShape) -> bool:
        wanted = self.parts(shape)
        return all(part in found and part_fits(part, found[part], wanted[part]) for part in wanted)


def squeezed(shape: TensorShape) -> TensorShape:
    return tuple(size for size in shape if size != 1)


def part_fits(part: str, found: Header, wanted: Header) -> bool:
    """Any float type will do for another. Makers differ in the axes of size one in their scales."""
    kinds = (FLOATS, ("I32", "I64") if part.endswith(("_shape", "g_idx")) else (), (wanted.dtype,))
    if not any(found.dtype in kind and wanted.dtype in kind for kind in kinds):
        return False
    if part.startswith(("weight_scale", "weight_global_scale", "weight_zero_point")):
        return squeezed(found.shape) == squeezed(wanted.shape)
    return found.shape == wanted.shape


def guess_group(groups: int, columns: int, usual: int) -> int:
    """How many columns share a scale, where no config says so."""
    return columns // groups if groups and columns % groups == 0 else usual


def guess_block(scale: Header | None, shape: TensorShape, usual: BlockShape) -> BlockShape:
    """The block that a grid of scales implies, where no config says so."""
    if scale is None:
        return usual
    grid = scale.shape[::2] if len(scale.shape) == 4 else scale.shape  # ModelOpt's [a, 1, b, 1]
    if grid == tuple(-(-size // (side or size)) for size, side in zip(shape, usual, strict=True)):
        return usual
    if not squeezed(grid):
        return None, None
    if squeezed(grid) == shape[:1]:
        return 1, None
    if len(grid) == 2 and grid[0] == shape[0]:
        return 1, guess_group(grid[1], shape[1], usual[1] or shape[1])
    return usual
