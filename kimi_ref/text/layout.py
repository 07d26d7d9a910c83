"""Which tokens belong together: padding, packing and positions."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.config import InputError


class Layout(NamedTuple):
    positions: Tensor  # [B, T]
    sequences: Tensor  # [B, S] each key's sequence within its row; -1 for padding
    cu_seqlens: Tensor | None = None  # where the packed sequences start, then T

    @property
    def real(self) -> Tensor:
        """[B, T] false on padding."""
        return self.sequences[:, -self.positions.shape[1] :] >= 0

    def visible(self, rows: slice) -> Tensor:
        """[B, t, S] the keys of the same sequence, up to each query. Padding sees padding."""
        keys = torch.arange(self.sequences.shape[1], device=self.sequences.device)
        queries = keys[-self.positions.shape[1] :][rows]
        same = self.sequences[:, queries, None] == self.sequences[:, None]
        return same & (keys <= queries[:, None])


def sequence_slices(cu_seqlens: Tensor, batch: int, length: int) -> list[slice]:
    edges = cu_seqlens.flatten().tolist()
    rising = len(edges) > 1 and edges == sorted(edges) and not cu_seqlens.is_floating_point()
    if batch != 1 or not rising or (edges[0], edges[-1]) != (0, length):
        raise InputError(
            f"cu_seqlens: must be integers that rise from 0 to the {length} tokens of a batch "
            f"of 1, but is {edges} for a batch of {batch}"
        )
    return [slice(start, end) for start, end in pairwise(edges)]


def each_sequence(
    fn: Callable[..., tuple[Tensor, Tensor]],
    inputs: tuple[Tensor, ...],
    state: Tensor | None,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor]:
    """Run `fn(*inputs, state)` on each packed sequence, with that sequence's own state."""
    spans = sequence_slices(cu_seqlens, *inputs[0].shape[:2])
    if state is not None and len(state) != len(spans):
        raise InputError(f"state: {len(spans)} packed sequences need one each, got {len(state)}")
    results = [
        fn(*(x[:, rows] for x in inputs), None if state is None else state[n : n + 1])
        for n, rows in enumerate(spans)
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, dim=1), torch.cat(states)


def plan_layout(
    real: Tensor,
    position_ids: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    past: Layout | None = None,
) -> Layout:
    """Lay out new tokens after `past`. real [B, T] is false on padding.

    Unless given, a position is the count of earlier tokens in the same sequence.
    """
    spans = [slice(None)] if cu_seqlens is None else sequence_slices(cu_seqlens, *real.shape)
    before = real.long()[:, :0] if past is None else past.sequences
    cached = 1 if past is None or past.cu_seqlens is None else len(past.cu_seqlens) - 1
    if past and (len(before), cached) != (len(real), len(spans)):
        raise InputError(
            f"cache: it holds a batch of {len(before)} with {cached} packed in each row, but the "
            f"new tokens are a batch of {len(real)} with {len(spans)}; see cu_seqlens"
        )
    sequences, positions = torch.full_like(real.long(), -1), torch.zeros_like(real.long())
    for n, rows in enumerate(spans):
        sequences[:, rows] = torch.where(real[:, rows], n, -1)
        positions[:, rows] = (before == n).sum(1, keepdim=True) + real[:, rows].cumsum(1) - 1
    positions = positions.clamp(min=0)  # of leading padding
    if position_ids is not None:
        if position_ids.shape not in (real.shape, (1, real.shape[1])):
            raise InputError(
                f"position_ids: expected shape {list(real.shape)}, counted after media is "
                f"inserted, but got {list(position_ids.shape)}"
            )
        positions = position_ids.expand_as(real)
    return Layout(positions, torch.cat([before, sequences], dim=1), cu_seqlens)
