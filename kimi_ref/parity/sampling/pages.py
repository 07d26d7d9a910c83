"""Finds the pages of keys that a port may have dropped, and the tokens that would show it.

A dropped page ruins the few tokens that attend to it sharply, and a sample seldom holds one.
But it moves every later token a little, in a known direction. That points to the page, and the page
to its tokens. Like the rest of scouting, this passes no verdict.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kimi_ref.parity.judge.noise import TINY, rms
from kimi_ref.parity.sampling.attending import PAGE, Attended
from kimi_ref.parity.sampling.streaming import Stream, Stretch

SUSPECTS, KEYS_AT_ONCE, BACKGROUND_KEYS = 4, 8 * PAGE, 1024


@dataclass
class Page:
    start: int  # the column of its first key
    dropped_from: int  # the column of the first sampled query that seems to lack it
    held: tuple[Tensor, ...] = ()  # its keys and values, once a run has passed them


def _whitened(error: Tensor, mixing: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The error [r, c] with its noise evened out, and the mixing and row sizes that do the same.

    Round-off that many rows share would otherwise resemble some page or other by chance.
    """
    rows = rms(error, 1)[:, None].clamp(min=TINY)
    channels = rms(error / rows, 0).clamp(min=TINY)
    shared = torch.linalg.svd(error / rows / channels, full_matrices=False).Vh
    shared = shared[: min(error.shape) // 8]
    whiten = (torch.eye(len(channels)).to(shared) - shared.T @ shared) / channels[:, None]
    sizes = rms(error @ whiten, 1)[:, None]
    return (
        error @ whiten / sizes.clamp(min=TINY),
        mixing.T @ whiten,
        sizes.where(sizes > 0, torch.inf),
    )


def suspect_pages(
    stream: Stream, attended: Attended, columns: Tensor, error: Tensor, mixing: Tensor
) -> list[Page]:
    """Those whose loss would best explain the `error` [B, t, c] at `columns` [t].

    `mixing` [c, H * V] leads from the heads' results to the error's channels.
    """
    white, mixing, sizes = _whitened(error.flatten(0, 1), mixing)
    found: list[tuple[float, int, int]] = []

    def visit(block: Stretch, _: Any) -> None:
        for at in range(0, block.keys.shape[1], KEYS_AT_ONCE):
            keys, start = slice(at, at + KEYS_AT_ONCE), block.rows.start + at
            shares = attended.shares(start, block.keys[:, keys], block.values[:, keys])
            shares = shares @ mixing / sizes
            # The squared error that losing half a page would explain, from each row onwards.
            explained = (-(shares * white) - shares.square() / 4).sum(-1)
            explained = explained.unflatten(1, error.shape[:2]).sum(1).flip(1).cumsum(1).flip(1)
            for n, (most, row) in enumerate(zip(*explained.max(1), strict=True)):
                found.append((float(most), start + n * PAGE, int(row)))

    stream.each_block(visit)
    best = sorted((page for page in found if page[0] > 0), reverse=True)[:SUSPECTS]
    return [Page(start, int(columns[row])) for _, start, row in best]


def leaning_on(stream: Stream, pages: list[Page], scale: float, count: int) -> list[int]:
    """For each page, about the `count` later columns that attend to it most. Fills in the pages."""
    stride = max(1, stream.whole.frames["tokens"].leading[1] // BACKGROUND_KEYS)
    background: list[Tensor] = []  # a few keys, which stand for all in a softmax's sum
    weights: list[list[Tensor]] = [[] for _ in pages]

    def visit(block: Stretch, _: Any) -> None:

        def log_sum(keys: Tensor) -> Tensor:
            heads = zip(block.queries.unbind(2), keys.unbind(2), strict=True)
            return torch.stack([(q @ k.mT * scale).logsumexp(-1) for q, k in heads])

        background.append(block.keys[:, ::stride].clone())
        rest = log_sum(torch.cat(background, dim=1))
        for page, found in zip(pages, weights, strict=True):
            if 0 <= (at := page.start - block.rows.start) < block.keys.shape[1]:
                page.held = tuple(x[:, at : at + PAGE].clone() for x in (block.keys, block.values))
            weight = (log_sum(page.held[0]) if page.held else rest) - rest
            later = block.columns >= max(page.start, page.dropped_from)
            found.append(weight.amax((0, 1)).where(later, -torch.inf))

    stream.each_block(visit)
    tops = (torch.cat(found).topk(count) for found in weights)
    return [column for top in tops for column in top.indices[top.values > -torch.inf].tolist()]
