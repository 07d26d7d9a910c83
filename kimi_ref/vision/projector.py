"""The projector takes a token's four patches, side by side, to the language model's width:

    y = W1 gelu(W0 x + b0) + b1

Its GELU is the exact one, unlike the tower's. It has one norm: a LayerNorm on each patch before,
or an RMS norm on y after.
"""

import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common import checks
from kimi_ref.common.op import LinearMap, Op, apply_linear
from kimi_ref.config import VisionConfig


@checks.project
def project(
    x: Tensor,
    w0: LinearMap,
    w1: LinearMap,
    b0: Tensor | None = None,
    b1: Tensor | None = None,
    *,
    gelu: Callable[[Tensor], Tensor] = F.gelu,
) -> Tensor:
    """x [M, 4, D] or [M, 4D]; w0 [4D, 4D]; w1 [text width, 4D] -> [M, text width]"""
    hidden = gelu(apply_linear(x.flatten(1), w0, b0))
    return apply_linear(hidden, w1, b1)


class ProjectorMLP(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        first, gelu, second = self
        return project(input, first, second, gelu=gelu)


class Projector(nn.Module):
    """The releases name its two layers either `proj.0` and `proj.2`, or `linear_1` and `_2`."""

    def __init__(self, config: VisionConfig, text_width: int) -> None:
        super().__init__()
        self.config = c = config
        joined = c.width * math.prod(c.merge_size)
        first = nn.Linear(joined, joined, c.projector_bias)
        second = nn.Linear(joined, text_width, c.projector_bias)
        if c.projector_norm == "pre":
            self.pre_norm = nn.LayerNorm(c.width, c.projector_eps)
        self.join = Op(Tensor.flatten, start_dim=1)
        if c.projector_name == "mm_projector":
            self.proj = ProjectorMLP(first, nn.GELU(), second)
        else:
            self.linear_1, self.act, self.linear_2 = first, nn.GELU(), second
        if c.projector_norm == "post":
            self.post_norm = nn.RMSNorm(text_width, c.projector_eps)

    def forward(self, x: Tensor) -> Tensor:
        """x [M, 4, D] -> [M, text width]"""
        c = self.config
        x = self.join(self.pre_norm(x) if c.projector_norm == "pre" else x)
        if c.projector_name == "mm_projector":
            y = self.proj(x)
        else:
            y = project(x, self.linear_1, self.linear_2, gelu=self.act)
        return self.post_norm(y) if c.projector_norm == "post" else y
