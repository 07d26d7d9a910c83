"""Inputs for the tower's steps and the projector. Grids are given as they are, not planned."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.config import VisionConfig
from kimi_ref.testing.mechanisms.base import (
    AMPLITUDES,
    COUNTS,
    FEW_TOKENS,
    FLAG,
    GRIDS,
    TOWER_HEADS,
    WIDTHS,
    Draw,
    Mechanism,
    RoundOff,
    released,
)
from kimi_ref.vision import temporal_merge as merging
from kimi_ref.vision.geometry import Geometry, plan_geometry
from kimi_ref.vision.patch_embed import project_patches, resample_table, time_embedding
from kimi_ref.vision.projector import project
from kimi_ref.vision.rope2d import rope2d


def _plan(grid_thws: Tensor, dtype: torch.dtype, **settings: Any) -> Geometry:
    config = VisionConfig(width=0, attention_width=0, heads=0, layers=0, mlp_width=0, **settings)
    return plan_geometry(grid_thws, config, dtype)


def patch_embed(
    patches: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    grid_thws: Tensor,
    interpolation: Literal["bicubic", "bilinear"],
) -> Tensor:
    """patches [N, 3, P, P]; weight [D, 3, P, P]; bias [D]; table [H0, W0, D] -> [N, D]"""
    plan = _plan(grid_thws, table.dtype, table_size=table.shape[:2], interpolation=interpolation)
    space = resample_table(table, plan.table_index, plan.table_weight)
    time = time_embedding(plan.time, table.shape[-1], plan.table_weight.dtype)
    return project_patches(patches, weight, bias) + (space + time.to(space.dtype))


def temporal_merge(x: Tensor, grid_thws: Tensor) -> Tensor:
    """x [N, D] -> [M, 4, D]"""
    plan = _plan(grid_thws, x.dtype)
    return merging.temporal_merge(x, plan.merge_index, plan.merge_weight)


def projector(
    x: Tensor,
    w0: Tensor,
    b0: Tensor | None,
    w1: Tensor,
    b1: Tensor | None,
    pre_norm: tuple[Tensor, Tensor] | None,
    post_norm: Tensor | None,
    eps: float,
) -> Tensor:
    """x [M, 4, D]; a LayerNorm's weight and bias, or an RMS norm's weight -> [M, text width]"""
    if pre_norm is not None:
        x = F.layer_norm(x, x.shape[-1:], *pre_norm, eps)
    x = project(x, w0, w1, b0, b1)
    return x if post_norm is None else F.rms_norm(x, x.shape[-1:], post_norm, eps)


def _rope2d(d: Draw) -> tuple[Any, ...]:
    grids, patches = d.grids()
    position = _plan(grids, d.dtype).position
    if d.far_corner:  # of the largest grid there can be
        position = position + VisionConfig.max_side - grids[0, 1:]
    return d.normal(patches, d.heads, d.head_dim, times=d.amplitude), position, d.theta


def _with_rounded_angles(
    round_off: RoundOff, x: Tensor, position: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    exact = position.to(x.dtype)
    return rope2d(x, exact + round_off(exact, upcast=True), *args, **kwargs)


def _patch_embed(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(2, "width")
    grids, patches = d.grids()
    shape = (3, d.patch_size, d.patch_size)
    return (
        d.normal(patches, *shape, times=d.amplitude),
        d.matrix(d.width, 3 * d.patch_size**2).unflatten(1, shape),
        d.normal(d.width) if d.bias else None,
        d.normal(d.table_rows, d.table_columns, d.width),
        grids,
        d.interpolation,
    )


def _temporal_merge(d: Draw) -> tuple[Any, ...]:
    grids, patches = d.grids()
    return d.normal(patches, d.width, times=d.amplitude), grids


def _projector(d: Draw) -> tuple[Any, ...]:
    joined, pre = 4 * d.width, d.norm == "pre"
    return (
        d.normal(d.tokens, 4, d.width, times=d.amplitude),
        d.matrix(joined, joined),
        d.normal(joined, times=0.3) if pre else None,
        d.matrix(d.text_width, joined),
        d.normal(d.text_width, times=0.3) if pre else None,
        (d.norm_weight(d.width), d.normal(d.width, times=0.3)) if pre else None,
        None if pre else d.norm_weight(d.text_width),
        d.eps,
    )


_WIDTHS = released(lambda c: {"width": c.width}, part="vision")

MECHANISMS = {
    "rope2d": Mechanism(
        golden=rope2d,
        with_round_off=_with_rounded_angles,
        build=_rope2d,
        real=TOWER_HEADS,
        choices={
            **GRIDS,
            "heads": COUNTS,
            "head_dim": (4, 8, 12, 16, 72, 128),
            "theta": (10000.0,),
            "far_corner": FLAG,
        },
    ),
    "patch_embed": Mechanism(
        golden=patch_embed,
        build=_patch_embed,
        real=released(
            lambda c: {
                "width": c.width,
                "table_rows": c.table_size[0],
                "table_columns": c.table_size[1],
            },
            part="vision",
        ),
        choices={
            **GRIDS,
            "width": (2, 4, 6, 16, 34),
            "patch_size": (14,),
            "table_rows": (2, 3, 4, 7, 64),
            "table_columns": (2, 3, 4, 7, 64),
            "interpolation": ("bilinear", "bicubic"),
            "bias": FLAG,
        },
    ),
    "temporal_merge": Mechanism(
        golden=temporal_merge,
        build=_temporal_merge,
        real=_WIDTHS,
        choices={**GRIDS, "width": WIDTHS},
    ),
    "projector": Mechanism(
        golden=projector,
        build=_projector,
        real=[*_WIDTHS, *released(lambda c: {"width": 8, "text_width": c.width})],
        choices={
            "tokens": FEW_TOKENS,
            "width": WIDTHS[2:],
            "text_width": WIDTHS[2:],
            "norm": ("pre", "post"),
            "eps": (1e-5,),
            "amplitude": AMPLITUDES,
        },
    ),
}
