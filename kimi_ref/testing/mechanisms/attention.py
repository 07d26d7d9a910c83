"""Inputs for MLA's core, its rotation and its indexer, and for the tower's attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kimi_ref.common.attention import ALL_QUERIES, Visible, attention
from kimi_ref.common.op import Op
from kimi_ref.common.rotation import rotate_pairs
from kimi_ref.config import RopeConfig
from kimi_ref.parity.judge.choices import Choice
from kimi_ref.presets import RELEASES
from kimi_ref.testing.mechanisms.base import (
    AMPLITUDES,
    COUNTS,
    FEW_TOKENS,
    FLAG,
    GRIDS,
    LONG,
    TOKENS,
    TOWER_HEADS,
    WIDTHS,
    Draw,
    Mechanism,
    RoundOff,
    released,
)
from kimi_ref.text.indexer import choose_keys, index_scores, top_keys
from kimi_ref.text.mla import absorbed_mla, expanded_mla
from kimi_ref.text.rope import rope_frequencies, rope_table
from kimi_ref.vision.encoder import item_attention


def mla(
    q: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    kv_b: Tensor,
    scale: float,
    mask: Tensor | None = None,
    *,
    form: Callable[..., Tensor] = expanded_mla,
) -> Tensor:
    """`expanded_mla` with its mask [B, T, S] as a tensor. None: the last T queries, causal.

    A slot that no query sees may hold anything, even NaN.
    """
    if mask is None:
        return form(q, latent, shared_key, kv_b, scale, None)
    latent, shared_key = (clear_unused(x, mask) for x in (latent, shared_key))
    return form(q, latent, shared_key, kv_b, scale, lambda rows: mask[:, rows])


def clear_unused(cache: Tensor, mask: Tensor) -> Tensor:
    """cache [B, S, width], with zeros in the slots that mask [B, T, S] hides from every query."""
    return cache.masked_fill(~mask.any(1)[..., None], 0)


def merge_attention(
    prefix_out: Tensor, prefix_lse: Tensor, suffix_out: Tensor, suffix_lse: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention over all keys, from attention over two parts of them.

    Each part gives its output [N, H, V] and the natural log of its sum of exp(score) [N, H], which
    is -inf if it has no key. The results are the same two for the whole.
    """
    sums = torch.stack([prefix_lse, suffix_lse])
    out = (sums.softmax(0)[..., None] * torch.stack([prefix_out, suffix_out])).sum(0)
    return out.to(prefix_out.dtype), sums.logsumexp(0)


def rope(x: Tensor, positions: Tensor, config: RopeConfig) -> Tensor:
    """x [B, T, H, rope]; positions [B, T] -> [B, T, H, rope]"""
    return rotate_pairs(x, *rope_table(positions, x.shape[-1], config, x.dtype))


def indexer(q: Tensor, keys: Tensor, head_weights: Tensor, mask: Tensor, top_k: int) -> Tensor:
    """q [B, T, H, K]; keys [B, S, K]; head_weights [B, T, H]; mask [B, T, S]
    -> [B, T, min(top_k, S)] in any order, with -1 where too few keys are visible."""
    return top_keys(index_scores(q, keys, head_weights), mask, top_k)


def vision_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, scale: float) -> Tensor:
    """q, k, v [N, H, d]; cu_seqlens [items + 1] -> [N, H, d]"""
    return item_attention(q, k, v, torch.repeat_interleave(cu_seqlens.diff()), scale)


def _rounded_attention(
    round_off: RoundOff, q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Visible
) -> Tensor:
    """A fused backward pass takes each row's mean gradient from the rounded output and its
    rounded log-sum-exp, so the gradients of a row's scores no longer sum to zero."""
    mask = visible(ALL_QUERIES)
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * scale
    total = scores.masked_fill(~mask[:, None], -torch.inf).logsumexp(-1).mT[..., None]
    out = attention(q, k, v, scale, mask)
    error = round_off(out.detach()) + out.detach() * round_off(total.detach(), upcast=True)
    return out + error * (1 + total - total.detach())


def _rounded_mla(round_off: RoundOff, *args: Any, **kwargs: Any) -> Tensor:
    attend = partial(_rounded_attention, round_off)
    return mla(*args, **kwargs, form=partial(absorbed_mla, attend=attend))


def _rounded_items(
    round_off: RoundOff, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, scale: float
) -> Tensor:
    item = torch.repeat_interleave(cu_seqlens.diff())
    mask = (item[:, None] == item)[None]
    return _rounded_attention(round_off, q[None], k[None], v[None], scale, lambda _: mask)[0]


def _visible_keys(d: Draw) -> tuple[Tensor, Tensor]:
    """The causal mask [B, T, S], and factors [B, S, 1] that put garbage in unused slots."""
    unused = d.random.randint(1, 4) * d.padded
    first = unused + d.cached
    keys = torch.arange(first + d.tokens)
    queries = keys[first:, None]
    # Each row's keys start after its own run of unused slots. The last row may have no prefix.
    starts = d.integers(d.batch, 1, 1, low=unused, high=(first if d.padded else 0) + 1)
    starts[1:][-1:] = first * d.padded
    mask = (keys >= starts) & (keys <= queries)
    if d.packed:
        sequence = (d.uniform(len(keys)) < 2 / len(keys)).cumsum(0)
        mask &= sequence[first:, None] == sequence
    garbage = {"large": 100, "nan": torch.nan}[d.unused]
    return mask, torch.where(keys[:, None] < starts, garbage, 1).to(d.dtype)


def _mla(d: Draw) -> tuple[Any, ...]:
    mask, garbage = _visible_keys(d)
    keys = mask.shape[2]
    if d.sparse:  # each query keeps one key for sure, which need not be its own
        draws = d.uniform(*mask.shape) * mask
        mask &= (draws > 0.6) | (draws == draws.amax(-1, keepdim=True))
    latent, shared_key = (d.normal(d.batch, keys, width) for width in (d.kv_rank, d.rope_dim))
    if d.repeated_key:
        latent, shared_key = (x[:, :1].expand_as(x) for x in (latent, shared_key))
    width = d.nope_dim + d.rope_dim
    return (
        d.normal(d.batch, d.tokens, d.heads, width, times=d.amplitude),
        latent * garbage,
        shared_key * garbage,
        d.matrix(d.heads * (d.nope_dim + d.value_dim), d.kv_rank),
        d.yarn_gain * width**-0.5,
        mask if d.padded or d.packed or d.sparse else None,
    )


def _indexer(d: Draw) -> tuple[Any, ...]:
    mask, garbage = _visible_keys(d)
    keys = d.normal(d.batch, mask.shape[2], d.key_dim)
    if d.repeated_key:  # so that scores tie
        keys = keys[:, d.integers(mask.shape[2], high=mask.shape[2]) // 3]
    q = d.normal(d.batch, d.tokens, d.heads, d.key_dim, times=d.amplitude)
    head_weights = d.normal(d.batch, d.tokens, d.heads)
    if d.near_ties:
        # The key of rank n scores 1 / 2n above a common level. However wide a kernel's buckets of
        # scores are, most keys share one, and a few in it stand clear of round-off.
        rank = 1 + d.uniform(*keys.shape[:2], 1).argsort(1)
        keys = (keys[:, :1].abs() * (1 + 0.5 / rank.double())).to(d.dtype)
        q, head_weights = q.abs(), head_weights.abs()
    return q, keys * garbage, head_weights, mask, d.top_k


def _choice_of_keys(own: Tensor, mask: Tensor, top_k: int, **scored: Tensor) -> Choice:
    arguments = {**scored, "visible": lambda rows: mask[:, rows]}
    return Choice(Op(choose_keys, top_k=top_k), arguments, own, len(mask), None)


def _merge(d: Draw) -> tuple[Any, ...]:
    shape = (d.tokens, d.heads)
    level = d.normal(*shape, times=d.score_size, dtype=d.wide)
    empty_part = d.integers(*shape, high=3) * d.empty  # 0 is neither
    args = []
    for part in (1, 2):
        out = d.normal(*shape, d.value_dim, times=d.amplitude)
        lse, empty = level + d.normal(*shape, times=d.score_gap, dtype=d.wide), empty_part == part
        args += [out.masked_fill(empty[..., None], 100), lse.masked_fill(empty, -torch.inf)]
    return tuple(args)


def _rounded_merge(round_off: RoundOff, *args: Tensor, **kwargs: Tensor) -> tuple[Tensor, Tensor]:
    """Kernels weigh each part by exp(its lse - the whole's), which errs by a rounding of those."""
    out, lse = merge_attention(*args, **kwargs)
    error = round_off(lse.detach(), upcast=True)
    return out * (1 + error[..., None]), lse + error * (lse - lse.detach())


def _vision_attention(d: Draw) -> tuple[Any, ...]:
    grids, patches = d.grids()
    q, k, v = (d.normal(patches, d.heads, d.head_dim, times=size) for size in (d.amplitude, 1, 1))
    return q, k, v, torch.tensor([0, *grids.prod(1).cumsum(0)]), d.head_dim**-0.5


def _rope(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(2, "rope_dim")
    positions = d.first_position + torch.arange(d.tokens) + torch.arange(d.batch)[:, None]
    x = d.normal(d.batch, d.tokens, d.heads, d.rope_dim, times=d.amplitude)
    return x, positions, RELEASES[d.release].config.text.mla.rope


def _with_rounded_angles(
    round_off: RoundOff, x: Tensor, positions: Tensor, config: RopeConfig
) -> Tensor:
    """An angle loses digits in its frequency, the more the lower that is before YaRN blends it, and
    again in the product with the position.

    The error is a small rotation of its own. Added to a float64 position, it could round away.
    """
    exact = positions.to(x.dtype)
    error = round_off(exact, upcast=True) + round_off(exact, upcast=True)
    plain, scaled = (rope_frequencies(x.shape[-1], c) for c in (replace(config, yarn=None), config))
    growth = (plain / scaled * (1 - plain.log() / 2)).repeat_interleave(2)
    return rope(x, exact, config) + growth * (rope(x, error, config) - rope(x, 0 * exact, config))


_KEYS = {
    "tokens": TOKENS,
    "cached": (0, 0, 0, 1, 2, 15, 16, 17, 63, 64, 65),
    "batch": COUNTS,
    "padded": (False, *FLAG),
    "packed": (False, *FLAG),
    "repeated_key": (False, False, *FLAG),
    "amplitude": AMPLITUDES,
    "unused": ("large", "nan"),
}
_DECODE = {"tokens": (1, 2), "batch": (2,), "packed": (False,), "repeated_key": (False,)}

MECHANISMS = {
    "mla": Mechanism(
        golden=mla,
        other_forms=(partial(mla, form=absorbed_mla),),
        with_round_off=_rounded_mla,
        build=_mla,
        real=released(
            lambda c: {"heads": c.heads, "kv_rank": c.kv_rank, "nope_dim": 8, "value_dim": 8},
            lambda c: (
                {"kv_rank": c.kv_rank, "nope_dim": c.nope_dim, "rope_dim": c.rope_dim}
                | {"value_dim": c.v_dim}
            ),
            part="text.mla",
        ),
        large=({**_DECODE, "cached": (4100,), "amplitude": (1e-3, 1.0)}, LONG),
        choices={
            **_KEYS,
            "heads": COUNTS,
            "kv_rank": WIDTHS,
            "nope_dim": WIDTHS,
            "rope_dim": (2, 4, 6, 16),
            "value_dim": WIDTHS,
            "sparse": (False, *FLAG),
            "yarn_gain": (1.0, 2.0),
        },
    ),
    "indexer": Mechanism(
        golden=indexer,
        outputs=("chosen",),
        choice=_choice_of_keys,
        build=_indexer,
        real=released(
            lambda c: (
                {"heads": c.heads, "key_dim": c.head_dim, "top_k": c.top_k}
                | {"cached": c.top_k + 100}
            ),
            part="text.indexer",
        ),
        large=(
            {**_DECODE, "cached": (16384,), "near_ties": (True,), "top_k": (64, 512, 2048)},
            LONG,
        ),
        choices={
            **_KEYS,
            "heads": (*COUNTS, 32),
            "key_dim": WIDTHS,
            "top_k": (1, 2, 5, 16, 64),
            "near_ties": (False, *FLAG),
        },
    ),
    "merge_attention": Mechanism(
        golden=merge_attention,
        outputs=("out", "lse"),
        logarithms=("lse",),
        with_round_off=_rounded_merge,
        build=_merge,
        real=released(
            lambda c: {"heads": c.heads, "value_dim": c.v_dim},
            lambda c: {"heads": c.heads, "value_dim": c.kv_rank},  # in the absorbed form
            part="text.mla",
        ),
        choices={
            "tokens": FEW_TOKENS,
            "heads": COUNTS,
            "value_dim": WIDTHS,
            "empty": FLAG,
            "score_size": (1.0, 200.0),  # exp overflows float32 at 89
            "score_gap": (1.0, 1.0, 30.0),
            "amplitude": AMPLITUDES,
        },
    ),
    "vision_attention": Mechanism(
        golden=vision_attention,
        with_round_off=_rounded_items,
        build=_vision_attention,
        real=TOWER_HEADS,
        choices={**GRIDS, "heads": COUNTS, "head_dim": (4, 8, 12, 16, 72, 128)},
    ),
    "rope": Mechanism(
        golden=rope,
        with_round_off=_with_rounded_angles,
        build=_rope,
        real=released(lambda c: {"heads": c.heads, "rope_dim": c.rope_dim}, part="text.mla"),
        choices={
            "tokens": FEW_TOKENS,
            "batch": COUNTS,
            "heads": COUNTS,
            "rope_dim": (2, 4, 6, 16, 64, 64),
            "release": ("kimi-vl", "kimi-k2", "kimi-k2.5"),
            "first_position": (0, 0, 255, 4095, 131000),
            "amplitude": AMPLITUDES,
        },
    ),
}
