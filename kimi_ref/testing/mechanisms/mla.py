"""Inputs for MLA's core, its norms and its rotation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kimi_ref.common.norm import rms_norm
from kimi_ref.common.rotation import rotate_pairs
from kimi_ref.config import RopeConfig
from kimi_ref.presets import RELEASES
from kimi_ref.testing.mechanisms.base import (
    AMPLITUDES,
    COUNTS,
    FEW_TOKENS,
    FLAG,
    TOKENS,
    WIDTHS,
    Draw,
    Mechanism,
    RoundOff,
)
from kimi_ref.text.mla import absorbed_mla, expanded_mla
from kimi_ref.text.rope import rope_table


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
    """`expanded_mla` with its mask [B, T, S] as a tensor. None: the last T queries, causal."""
    visible = None if mask is None else lambda rows: mask[:, rows]
    return form(q, latent, shared_key, kv_b, scale, visible)


def rope(x: Tensor, positions: Tensor, config: RopeConfig) -> Tensor:
    """x [B, T, H, rope]; positions [B, T] -> [B, T, H, rope]"""
    return rotate_pairs(x, *rope_table(positions, x.shape[-1], config, x.dtype))


def _mla(d: Draw) -> tuple[Any, ...]:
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
    if d.sparse:
        mask &= (d.uniform(*mask.shape) < 0.4) | (keys == queries)
    latent, shared_key = (d.normal(d.batch, len(keys), width) for width in (d.kv_rank, d.rope_dim))
    if d.repeated_key:
        latent, shared_key = (x[:, :1].expand_as(x) for x in (latent, shared_key))
    garbage = torch.where(keys[:, None] < starts, 100, 1)
    width = d.nope_dim + d.rope_dim
    return (
        d.normal(d.batch, d.tokens, d.heads, width, times=d.amplitude),
        latent * garbage,
        shared_key * garbage,
        d.matrix(d.heads * (d.nope_dim + d.value_dim), d.kv_rank),
        d.yarn_gain * width**-0.5,
        mask if d.padded or d.packed or d.sparse else None,
    )


def _rope(d: Draw) -> tuple[Any, ...]:
    positions = d.first_position + torch.arange(d.tokens) + torch.arange(d.batch)[:, None]
    x = d.normal(d.batch, d.tokens, d.heads, d.rope_dim, times=d.amplitude)
    return x, positions, RELEASES[d.release].config.text.mla.rope


def _with_rounded_angles(
    round_off: RoundOff, x: Tensor, positions: Tensor, config: RopeConfig
) -> Tensor:
    """An angle loses digits in its frequency and again in the product with the position."""
    exact = positions.to(x.dtype)
    return rope(x, exact + round_off(exact, upcast=True) + round_off(exact, upcast=True), config)


def _rms_norm(d: Draw) -> tuple[Any, ...]:
    return d.normal(d.tokens, d.width, times=d.amplitude), d.norm_weight(d.width), d.eps


MECHANISMS = {
    "mla": Mechanism(
        golden=mla,
        other_forms=(partial(mla, form=absorbed_mla),),
        build=_mla,
        choices={
            "tokens": TOKENS,
            "cached": (0, 0, 0, 1, 2, 15, 16, 17, 63, 64, 65),
            "batch": COUNTS,
            "heads": COUNTS,
            "kv_rank": WIDTHS,
            "nope_dim": WIDTHS,
            "rope_dim": (2, 4, 6, 16),
            "value_dim": WIDTHS,
            "padded": (False, *FLAG),
            "packed": (False, *FLAG),
            "sparse": (False, *FLAG),
            "repeated_key": (False, False, *FLAG),
            "yarn_gain": (1.0, 2.0),
            "amplitude": AMPLITUDES,
        },
    ),
    "rope": Mechanism(
        golden=rope,
        rounded=_with_rounded_angles,
        build=_rope,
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
    "rms_norm": Mechanism(
        golden=rms_norm,
        build=_rms_norm,
        choices={
            "tokens": FEW_TOKENS,
            "width": (*WIDTHS, 512),
            "eps": (1e-6, 1e-5, 2**-23),
            "amplitude": (*AMPLITUDES, 0.0, 300.0),
        },
    ),
}
