"""Which tokens belong together: padding, packing and positions."""

from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.common.attention import Visible
from kimi_ref.common.sequences import sequence_slices
from kimi_ref.config import InputError


class Layout(NamedTuple):
    """Describes the T new tokens of a call, and all S tokens so far: the cached, then the new."""

    positions: Tensor  # [B, T] each new token's position in its sequence
    sequences: Tensor  # [B, S] the number of each token's sequence within its row; -1 on padding
    cu_seqlens: Tensor | None = None  # where the packed sequences start, then T

    @property
    def real(self) -> Tensor:
        """[B, T] true on the new tokens that are not padding."""
        return self.sequences[:, -self.positions.shape[1] :] >= 0

    def visible(self, rows: slice) -> Tensor:
        """The causal mask [B, t, S] of some queries: each sees its own sequence, up to itself.

        Padding sees earlier padding, so that no row of the mask is empty.
        """
        keys = torch.arange(self.sequences.shape[1], device=self.sequences.device)
        queries = keys[-self.positions.shape[1] :][rows]
        same_sequence = self.sequences[:, queries, None] == self.sequences[:, None]
        return same_sequence & (keys <= queries[:, None])


def unpadded_layout(x: Tensor, cached: int = 0) -> Layout:
    """The layout of x [B, T, ...] if each row is one sequence that has `cached` earlier tokens."""
    batch, tokens = x.shape[:2]
    positions = torch.arange(cached, cached + tokens, device=x.device).expand(batch, -1)
    return Layout(positions, positions.new_zeros(batch, cached + tokens))


def causal_mask(q: Tensor, k: Tensor) -> Visible:
    """The mask of queries q [B, T, ...] that are the last T of the tokens k [B, S, ...]."""
    return unpadded_layout(q, cached=k.shape[1] - q.shape[1]).visible


def plan_layout(
    real: Tensor,
    position_ids: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    past: Layout | None = None,
) -> Layout:
    """Lay out new tokens after `past`. real [B, T] is false on padding.

    Unless given, a position is the count of earlier tokens in the same sequence.
    """
    packed = [slice(None)] if cu_seqlens is None else sequence_slices(cu_seqlens, *real.shape)
    before = real.long()[:, :0] if past is None else past.sequences
    cached = 1 if past is None or past.cu_seqlens is None else len(past.cu_seqlens) - 1
    if past and (len(before), cached) != (len(real), len(packed)):
        raise InputError(
            f"cache: it holds a batch of {len(before)} with {cached} packed in each row, but the "
            f"new tokens are a batch of {len(real)} with {len(packed)}; see cu_seqlens"
        )
    sequences, positions = torch.full_like(real.long(), -1), torch.zeros_like(real.long())
    for n, rows in enumerate(packed):
        sequences[:, rows] = torch.where(real[:, rows], n, -1)
        positions[:, rows] = (before == n).sum(1, keepdim=True) + real[:, rows].cumsum(1) - 1
    positions = positions.clamp(min=0)  # leading padding would be at -1
    if position_ids is not None:
        if position_ids.shape not in (real.shape, (1, real.shape[1])):
            raise InputError(
                f"position_ids: expected shape {list(real.shape)}, counted after media is "
                f"inserted, but got {list(position_ids.shape)}"
            )
        positions = position_ids.expand_as(real)
    return Layout(positions, torch.cat([before, sequences], dim=1), cu_seqlens)
