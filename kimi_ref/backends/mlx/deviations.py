"""Where mlx-vlm 0.8.6 and mlx-lm 0.32.2 depart from the releases, with repairs for the towers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from kimi_ref.backends.deviation import Deviation, embedded_pads
from kimi_ref.backends.mlx.taps import home_of, swap

_LAYERNORM_TOWERS = ("kimi-vl", "kimi-k2.5")

OF_MLX_LM = (
    Deviation(
        "latent-eps",
        ("kimi-linear",),
        "MLA's latent norm uses `rms_norm_eps`, not 1e-6",
        lambda config: {"latent_eps": config.text.norm_eps},
    ),
)
OF_MLX_VLM = (
    Deviation(
        "bicubic-edges",
        _LAYERNORM_TOWERS,
        "bicubic resampling drops the taps outside the table, where torch clamps them",
    ),
    Deviation("timed-stills", ("kimi-k2.5",), "a still beside a clip gets a time embedding"),
    Deviation(
        "layernorm-eps",
        _LAYERNORM_TOWERS,
        "the tower's norms use eps 1e-6, not 1e-5",
        lambda _: {"vision_eps": 1e-6},
    ),
    Deviation("exact-gelu", _LAYERNORM_TOWERS, "the tower's MLP uses the exact GELU, not tanh's"),
    Deviation(
        "rmsnorm-eps",
        ("kimi-k3",),
        "the tower's norms use eps 2^-7, not 2^-23",
        lambda _: {"vision_eps": 2**-7},
    ),
    embedded_pads("kimi-k2.5", "kimi-k3"),
    Deviation(
        "l2-eps",
        ("kimi-linear",),
        "KDA's L2 norm adds its eps to the mean of the squares, not to their sum",
        lambda config: {"l2_eps": 1e-6 * config.text.kda.head_dim} if config.text.kda else {},
    ),
    *OF_MLX_LM,
)


def _tanh_gelu(tower: Any, stack: ExitStack) -> None:
    from mlx import nn

    for block in tower.blocks:
        swap(stack, block.mlp, "activation_fn", nn.GELU("tanh"))


def _clamped_bicubic(tower: Any, stack: ExitStack) -> None:
    from mlx import nn

    def resample(table: Any, size: tuple[int, int]) -> Any:
        """table [1, D, H, W] -> [1, D, *size], by MLX's own layer, which clamps as torch does."""
        # The layer takes only a ratio, which it rounds down to a size.
        ratios = [new / old * (1 + 1e-12) for new, old in zip(size, table.shape[2:], strict=True)]
        resampled = nn.Upsample(tuple(ratios), "cubic")(table.transpose(0, 2, 3, 1))
        return resampled.transpose(0, 3, 1, 2)

    swap(stack, home_of(tower), "bicubic_interpolate", resample)


def _timeless_stills(tower: Any, stack: ExitStack) -> None:
    if embed := getattr(home_of(tower), "_temporal_sincos_emb", None):

        def in_clips_only(frames: int, width: int) -> Any:
            return embed(frames, width) * (frames > 1)

        swap(stack, home_of(tower), "_temporal_sincos_emb", in_clips_only)


REPAIRS: dict[str, Callable[[Any, ExitStack], None]] = {
    "exact-gelu": _tanh_gelu,
    "bicubic-edges": _clamped_bicubic,
    "timed-stills": _timeless_stills,
}
