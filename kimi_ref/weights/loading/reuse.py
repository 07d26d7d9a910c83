"""Lets runs of one layer share the work of its streamed matrices, within a bounded memory.

Decoding a matrix costs about as much as multiplying a hundred tokens by it, and a layer of K3 does
not fit in memory. But most products of a second run have the inputs that they had in the first.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.precision import upcast
from kimi_ref.weights.formats import decode_plain
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.names import weight_shape

PRODUCT_BYTES = 2**29  # of inputs and results; the products that come later are not kept
MATRIX_BYTES = 2**28  # of decoded matrices; the one that was used longest ago makes room


class Matrix(NamedTuple):
    weights: Weights
    name: str
    dtype: torch.dtype


class Narrowing(NamedTuple):
    """Matrices that have `width` rows give only their first `channels`, and NaN for the others."""

    width: int
    channels: int


class _Product(NamedTuple):
    x: Tensor
    bias: Tensor | None
    result: Tensor

    def is_of(self, x: Tensor, bias: Tensor | None) -> bool:
        if bias is None or self.bias is None:
            return bias is self.bias and torch.equal(x, self.x)
        return torch.equal(bias, self.bias) and torch.equal(x, self.x)


def _multiply(x: Tensor, blocks: Iterable[Tensor], bias: Tensor | None) -> Tensor:
    parts, row = [], 0
    for block in blocks:
        offsets = None if bias is None else bias[row : row + len(block)]
        parts.append(F.linear(x, block.to(x.device), offsets))
        row += len(block)
        del block  # so that the next one takes its place in the cache
    return torch.cat(parts, dim=-1)


class Reuse:
    """Products are recognised by their inputs' values, so reuse never changes a result."""

    def __init__(self, narrowing: Narrowing | None = None) -> None:
        self.narrowing = narrowing
        self._products: dict[Matrix, list[_Product]] = {}
        self._decoded: dict[Matrix, list[Tensor]] = {}
        self._product_bytes = 0
        self._keeps_products = self._keeps_matrices = False

    @contextmanager
    def active(self, keep_products: bool = False, keep_matrices: bool = False) -> Iterator[None]:
        """Streamed products use what was kept earlier, and add to it as these arguments say."""
        self._keeps_products, self._keeps_matrices = keep_products, keep_matrices
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def _blocks(self, matrix: Matrix, rows: int) -> Iterable[Tensor]:
        weights, name, dtype = matrix
        if blocks := self._decoded.pop(matrix, None):
            return self._decoded.setdefault(matrix, blocks)
        size = rows * weight_shape(name, weights.config)[1] * dtype.itemsize
        fresh = weights.blocks(name, dtype, rows)
        if not self._keeps_matrices or size > MATRIX_BYTES:
            return fresh
        while size + sum(x.nbytes for kept in self._decoded.values() for x in kept) > MATRIX_BYTES:
            del self._decoded[next(iter(self._decoded))]
        return self._decoded.setdefault(matrix, list(fresh))

    def product(self, matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
        # What is kept is a copy, and so is what is handed out: a user's hook may write into it.
        for known in self._products.get(matrix, ()):
            if known.is_of(x, bias):
                return known.result.clone()
        rows = count = weight_shape(matrix.name, matrix.weights.config)[0]
        if self.narrowing and count == self.narrowing.width:
            rows = self.narrowing.channels
        result = _multiply(x, self._blocks(matrix, rows), bias)
        if rows < count:
            result = F.pad(result, (0, count - rows), value=torch.nan)
        size = x.nbytes + result.nbytes
        if self._keeps_products and self._product_bytes + size <= PRODUCT_BYTES:
            kept = _Product(x.clone(), None if bias is None else bias.clone(), result.clone())
            self._products.setdefault(matrix, []).append(kept)
            self._product_bytes += size
        return result


_ACTIVE: ContextVar[Reuse | None] = ContextVar("reuse", default=None)


class _Streamed(torch.autograd.Function):
    """Decodes the matrix again for the backward pass, where autograd would have kept it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix) -> Tensor:
        ctx.matrix = matrix
        return _multiply(x, matrix.weights.blocks(matrix.name, matrix.dtype), None)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        (weights, name, dtype), row = ctx.matrix, 0
        rows = upcast(g).reshape(-1, g.shape[-1])
        total = rows.new_zeros(len(rows), weight_shape(name, weights.config)[1])
        for block in weights.blocks(name, dtype):
            total.addmm_(
                rows[:, row : row + len(block)], decode_plain(block, rows.dtype).to(g.device)
            )
            row += len(block)
        return total.view(*g.shape[:-1], -1).to(g.dtype), None


def streamed_product(matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    """x W^T + bias, with W decoded a block at a time."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Streamed.apply(x, matrix) + (0 if bias is None else bias)
    if reuse := _ACTIVE.get():
        return reuse.product(matrix, x, bias)
    return _multiply(x, matrix.weights.blocks(matrix.name, matrix.dtype), bias)
