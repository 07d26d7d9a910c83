"""RoPE for MLA. At position p, pair i of the d rope channels turns by p * f_i, where

    f_i = theta^(-2i / d)

YaRN extends the context by `factor`. It keeps the fast frequencies, divides the slow ones by
`factor`, and blends those in between. It applies at every length, not only past the old window.
"""

import math

import torch
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.config import RopeConfig, YarnConfig


def yarn_magnitude(yarn: YarnConfig, mscale: float) -> float:
    """YaRN's correction to the size of queries and keys."""
    return 1 + 0.1 * mscale * math.log(yarn.factor) if yarn.factor > 1 else 1.0


def rope_frequencies(width: int, config: RopeConfig, dtype: torch.dtype = torch.float64) -> Tensor:
    """Radians per position for each pair of channels: [width / 2]."""
    pair = torch.arange(width // 2, dtype=dtype)
    frequencies = config.theta ** (-2 * pair / width)
    if (yarn := config.yarn) is None:
        return frequencies

    def pair_that_turns(times: float) -> float:
        """The i whose pair makes that many full turns within the original window."""
        return width * math.log(yarn.window / (2 * math.pi * times)) / (2 * math.log(config.theta))

    low = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(yarn.beta_slow)), width - 1)
    ramp = ((pair - low) / (high - low or 0.001)).clamp(0, 1)  # 0 on fast pairs, 1 on slow ones
    return frequencies * (1 - ramp) + frequencies * ramp / yarn.factor


def rope_table(
    positions: Tensor, width: int, config: RopeConfig, dtype: torch.dtype = torch.float64
) -> tuple[Tensor, Tensor]:
    """positions [B, T] -> cos, sin [B, T, width / 2], for `rotate_pairs`."""
    frequencies = rope_frequencies(width, config, wide(dtype)).to(positions.device)
    angles = positions[..., None] * frequencies
    gain = 1.0
    if yarn := config.yarn:
        gain = yarn_magnitude(yarn, yarn.mscale) / yarn_magnitude(yarn, yarn.mscale_all_dim)
    return (angles.cos() * gain).to(dtype), (angles.sin() * gain).to(dtype)
