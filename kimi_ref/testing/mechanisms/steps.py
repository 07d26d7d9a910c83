"""Inputs for the steps that treat each token on its own: norms, SiTU and the residual mix."""

from typing import Any

from kimi_ref.common.norm import rms_norm
from kimi_ref.testing.mechanisms.base import (
    AMPLITUDES,
    COUNTS,
    FEW_TOKENS,
    WIDTHS,
    Draw,
    Mechanism,
    released,
)
from kimi_ref.text.attn_res import mix_residuals
from kimi_ref.text.kda import gated_rms_norm, l2_norm
from kimi_ref.text.mlp import situ

# Zero shows a missing eps, and 300 a square that overflows float16.
_NORM_AMPLITUDES = (*AMPLITUDES, 0.0, 300.0)
_ROWS = {"tokens": FEW_TOKENS, "width": (*WIDTHS, 512)}
_HEADS = {"tokens": FEW_TOKENS, "batch": COUNTS, "heads": COUNTS}


def _rms_norm(d: Draw) -> tuple[Any, ...]:
    return d.normal(d.tokens, d.width, times=d.amplitude), d.norm_weight(d.width), d.eps


def _l2_norm(d: Draw) -> tuple[Any, ...]:
    return d.normal(d.batch, d.tokens, d.heads, d.key_dim, times=d.amplitude), d.eps


def _gated_norm(d: Draw) -> tuple[Any, ...]:
    shape = (d.batch, d.tokens, d.heads, d.value_dim)
    x, gate = d.normal(*shape, times=d.amplitude), d.normal(*shape, times=2)
    return x, gate, d.norm_weight(d.value_dim), d.eps


def _situ(d: Draw) -> tuple[Any, ...]:
    gate, up = (d.normal(d.tokens, d.width, times=gain * d.amplitude) for gain in (3, 12))
    return gate, up, d.gate_cap, d.up_cap


def _attn_res(d: Draw) -> tuple[Any, ...]:
    # Entries of unlike sizes tell the normalised ones, which score, from those that are averaged.
    sizes = [d.amplitude * 2 ** d.random.uniform(-2, 2) for _ in range(d.blocks + 1)]
    *blocks, running = (d.normal(d.batch, d.tokens, d.width, times=size) for size in sizes)
    return tuple(blocks), running, d.norm_weight(d.width), d.matrix(1, d.width), d.eps


MECHANISMS = {
    "l2_norm": Mechanism(
        golden=l2_norm,
        build=_l2_norm,
        real=released(lambda c: {"heads": c.heads, "key_dim": c.head_dim}, part="text.kda"),
        choices={**_HEADS, "key_dim": WIDTHS, "eps": (1e-6,), "amplitude": _NORM_AMPLITUDES},
    ),
    "rms_norm": Mechanism(
        golden=rms_norm,
        build=_rms_norm,
        real=[
            *released(
                lambda c: {"width": c.width},
                lambda c: {"width": c.mla.q_rank},
                lambda c: {"width": c.mla.kv_rank},
                lambda c: {"width": c.moe.latent_width},
            ),
            *released(lambda c: {"width": c.width}, part="vision"),
        ],
        choices={**_ROWS, "eps": (1e-6, 1e-5, 2**-23), "amplitude": _NORM_AMPLITUDES},
    ),
    "gated_norm": Mechanism(
        golden=gated_rms_norm,
        build=_gated_norm,
        real=released(lambda c: {"heads": c.heads, "value_dim": c.head_dim}, part="text.kda"),
        choices={**_HEADS, "value_dim": WIDTHS, "eps": (1e-5,), "amplitude": _NORM_AMPLITUDES},
    ),
    "situ": Mechanism(
        golden=situ,
        build=_situ,
        real=released(
            lambda c: {"width": c.gating.up_cap and c.moe.expert_width},
            lambda c: {"width": c.gating.up_cap and c.moe.expert_width * c.moe.shared_experts},
            lambda c: {"width": c.gating.up_cap and c.dense_width},
        ),
        choices={
            **_ROWS,
            "gate_cap": (4.0,),
            "up_cap": (25.0, 25.0, None),
            "amplitude": AMPLITUDES,
        },
    ),
    "attn_res": Mechanism(
        golden=mix_residuals,
        build=_attn_res,
        real=released(
            lambda c: {"width": c.width, "blocks": c.block_size and -(-c.layers // c.block_size)}
        ),
        choices={
            **_ROWS,
            "batch": COUNTS,
            "blocks": (1, 2, 3, 8),
            "eps": (1e-5,),
            "amplitude": AMPLITUDES,
        },
    ),
}
