"""Our mechanisms' arguments as serving engines hold them: flat batches, and caches with slots.

Every slot that no request owns holds NaN, as a cache's never-written memory may.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kimi_ref.testing import KernelMismatch

# Pins for what both engines' kernels are written for.
KDA_HEAD: dict[str, Any] = {"key_dim": 128, "value_dim": 128}
NONE_EMPTY = {"empty": [False]}  # a list, so that `--pin` can override it
ONE_EMPTY = {"packed": True, "empty": True, "batch": [2, 3]}
SHIFTED = "the sequences after an empty one are computed wrongly"
STALE = "an empty sequence without a history leaves whatever its slot held before"
KDA_STEP = {"tokens": 1, "empty": False}
KDA_DRAFT = {"tokens": range(1, 9), "empty": False}
CONV = {"padded": False}
CONV_STEP = {"tokens": 1, "padded": False, "state": True, "empty": False}
MLA_STEP = {"tokens": 1, "kv_rank": 512, "rope_dim": 64, "heads": [1, 2, 16, 24]}


def flat(x: Tensor) -> Tensor:
    """[B, T, ...] -> [B·T, ...], as a contiguous copy that a kernel may overwrite."""
    return x.flatten(0, 1).clone(memory_format=torch.contiguous_format)


def bounds(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Where each sequence of x [B, T, ...] starts in `flat(x)`, and where the last one ends."""
    if cu_seqlens is None:
        cu_seqlens = torch.arange(len(x) + 1, device=x.device) * x.shape[1]
    return cu_seqlens.int()


def packed_qkv(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[B·T, H·(2K + V)], as the convolution leaves them."""
    return torch.cat([flat(x).flatten(1) for x in (q, k, v)], 1)


def logit(beta: Tensor) -> Tensor:
    """The engines' kernels apply beta's sigmoid themselves."""
    return beta.double().logit().to(beta.dtype)


class Slots:
    """A pool in which each of `states` [N, ...] has a slot: out of order, and never slot 0."""

    def __init__(self, states: Tensor) -> None:
        self.indices = 2 * torch.arange(len(states), 0, -1, dtype=torch.int32, device=states.device)
        self.pool = states.new_full((2 * len(states) + 2, *states.shape[1:]), torch.nan)
        self.pool[self.indices] = states

    def read(self) -> Tensor:
        if not self.pool.index_fill(0, self.indices.long(), torch.nan).isnan().all():
            raise KernelMismatch("the kernel wrote to a cache slot that no request owns")
        return self.pool[self.indices]


def kda_states(state: Tensor | None, k: Tensor, v: Tensor, starts: Tensor) -> Tensor:
    """The first states as the engines keep them: [sequences, H, V, K]."""
    if state is None:
        return k.new_zeros(len(starts) - 1, *v.shape[2:], k.shape[3], dtype=torch.float32)
    return state.mT.clone(memory_format=torch.contiguous_format)


def conv_slots(history: Tensor | None, x: Tensor, weight: Tensor, count: int) -> Slots:
    """A new request's slot has not been cleared."""
    blank = x.new_full((count, weight.shape[2] - 1, len(weight)), torch.nan)
    return Slots(blank if history is None else history)


def residual_bank(blocks: tuple[Tensor, ...]) -> Tensor:
    """[B·T, blocks + 1, D], whose last entry is yet to be written."""
    return flat(torch.stack([*blocks, torch.full_like(blocks[0], torch.nan)], 2))


def paged(keys: Tensor, visible: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """A cache [pages, page_size, width] of the visible [B, S] among keys [B, S, width], each
    row's pages [B, most pages] and its number of keys [B]. The pages of the rows interleave."""
    lengths = visible.sum(1, dtype=torch.int32)
    pages = -(-int(lengths.max()) // page_size)
    numbers = torch.arange(len(keys) * pages, 0, -1, dtype=torch.int32, device=keys.device)
    table = numbers.view(pages, len(keys)).T.contiguous()
    cache = keys.new_full((table.numel() + 1, page_size, keys.shape[2]), torch.nan)
    row, place = visible.nonzero()[:, 0], (visible.cumsum(1) - 1)[visible]
    cache[table[row, place // page_size], place % page_size] = keys[visible]
    return cache, table, lengths


def mla_decode(attend: Callable[[Tensor, Tensor, Tensor, Tensor, float], None]) -> Callable:
    """The `mla` mechanism for one new token, around a kernel that attends to the latent.

    `attend(out [B, H, R], q [B, H, R + rope], keys [B, S, R + rope], visible [B, S], scale)`
    """

    def kernel(
        q: Tensor,
        latent: Tensor,
        shared_key: Tensor,
        kv_b: Tensor,
        scale: float,
        mask: Tensor | None,
    ) -> Tensor:
        heads, nope = q.shape[2], q.shape[3] - shared_key.shape[2]
        up, by_head = kv_b.unflatten(0, (heads, -1)), q.squeeze(1).transpose(0, 1)
        query = torch.cat([by_head[..., :nope] @ up[:, :nope], by_head[..., nope:]], -1)
        visible = torch.ones_like(latent[..., 0], dtype=torch.bool) if mask is None else mask[:, 0]
        out = q.new_full((len(q), heads, latent.shape[2]), torch.nan)
        keys = torch.cat([latent, shared_key], -1)
        attend(out, query.transpose(0, 1).contiguous(), keys, visible, scale)
        return (out.transpose(0, 1) @ up[:, nope:].mT).transpose(0, 1)[:, None]

    return kernel
