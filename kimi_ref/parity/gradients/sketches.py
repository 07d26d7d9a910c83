"""A parameter's gradient as a few thousand rows, however large it is.

A matrix's gradient G is the sum over tokens of g x^T. The judge sees G R and G^T L, for a few fixed
random directions R and L. Those can be summed token by token, so G itself never exists. A wrong
row of G is a wrong row of the first, and a wrong column one of the second.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.weights.formats import decode_plain

DIRECTIONS = 16
# Past so many rows, neighbours are added up with random signs.
ROWS, ROWS_OF_A_STACK = 2048, 16384

Views = tuple[Tensor, ...]
"""Each is [rows, channels] in float64: a vector's or a tap's one, or a matrix's two."""


@lru_cache(maxsize=64)
def _signs(count: int, width: int) -> Tensor:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(count + width)
        return torch.randint(2, (count, width), generator=generator).double() * 2 - 1


def _projected(x: Tensor) -> Tensor:
    """[n, width] -> [n, DIRECTIONS]"""
    return x if x.shape[1] <= DIRECTIONS else x @ _signs(x.shape[1], DIRECTIONS).to(x)


def pool_size(count: int, experts: int = 1) -> int:
    """A power of two, so that a pool lies within one head."""
    limit = ROWS if experts == 1 else max(1, ROWS_OF_A_STACK // experts)
    return 1 << ((count - 1) // limit).bit_length()


def _pooled(x: Tensor, experts: int) -> Tensor:
    if (size := pool_size(len(x), experts)) == 1:
        return x.double()
    signed = F.pad(x * _signs(len(x), 1).to(x), (0, 0, 0, -len(x) % size))
    return signed.unflatten(0, (-1, size)).sum(1).double()


def _widened(x: Tensor) -> Tensor:
    """Enough that the sketch's own round-off is far below x's."""
    return decode_plain(x, torch.float32 if x.dtype.itemsize <= 2 else torch.float64)


def sketch(gradient: Tensor, experts: int = 1) -> Views:
    """`experts` is the size of the stack that the matrix is one of."""
    if gradient.ndim < 2 or len(gradient) == 1:
        return (gradient.double().reshape(1, -1),)
    matrix = _widened(gradient.flatten(1))
    return _pooled(_projected(matrix), experts), _pooled(_projected(matrix.T), experts)


def sketch_of_products(g: Tensor, x: Tensor, experts: int = 1) -> Views:
    """`sketch(g^T x)`, for g [tokens, out] and x [tokens, in]."""
    g, x = _widened(g), _widened(x.to(g.dtype))
    if g.shape[1] == 1:
        return sketch(g.T @ x)
    return _pooled(g.T @ _projected(x), experts), _pooled(x.T @ _projected(g), experts)


def zeros(shape: Sequence[int], experts: int, device: torch.device) -> Views:
    """The sketch of no gradient."""
    if len(shape) < 2 or shape[0] == 1:
        return sketch(torch.zeros(tuple(shape), device=device))
    g, x = (torch.zeros(1, n, device=device) for n in (shape[0], torch.Size(shape[1:]).numel()))
    return sketch_of_products(g, x, experts)


def stacked(each: Sequence[Views]) -> Views:
    return tuple(torch.cat(views) for views in zip(*each, strict=True))
