"""RoPE for MLA, and YaRN, which stretches its slow frequencies at every length."""

import math

import torch
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.config import RopeConfig, YarnConfig


def yarn_magnitude(yarn: YarnConfig, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(yarn.factor) if yarn.factor > 1 else 1.0


def rope_frequencies(width: int, config: RopeConfig, dtype: torch.dtype = torch.float64) -> Tensor:
    """Radians per position for each pair of channels: [width / 2]."""
    pair = torch.arange(width // 2, dtype=dtype)
    frequencies = config.theta ** (-2 * pair / width)
    if (yarn := config.yarn) is None:
        return frequencies
    # The pairs that turn beta times within the original window bound the ramp.
    fast, slow = (
        width * math.log(yarn.window / (2 * math.pi * beta)) / (2 * math.log(config.theta))
        for beta in (yarn.beta_fast, yarn.beta_slow)
    )
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
    ramp = ((pair - low) / (high - low or 0.001)).clamp(0, 1)
    return frequencies * (1 - ramp) + frequencies * ramp / yarn.factor


def rope_table(
    positions: Tensor, width: int, config: RopeConfig, dtype: torch.dtype = torch.float64
) -> tuple[Tensor, Tensor]:
    """positions [B, T] -> cos, sin [B, T, width / 2], for `rotate_pairs`."""
    angles = positions[..., None] * rope_frequencies(width, config, wide(dtype)).to(
        positions.device
    )
    gain = 1.0
    if yarn := config.yarn:
        gain = yarn_magnitude(yarn, yarn.mscale) / yarn_magnitude(yarn, yarn.mscale_all_dim)
    return (angles.cos() * gain).to(dtype), (angles.sin() * gain).to(dtype)
