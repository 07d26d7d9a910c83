"""From the tower's width to the language model's: linear, exact GELU, linear, and one norm."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.op import Op
from kimi_ref.common.shapes import check_shapes
from kimi_ref.config import VisionConfig


def project(
    x: Tensor, w0: Tensor, w1: Tensor, b0: Tensor | None = None, b1: Tensor | None = None
) -> Tensor:
    """The projector between its norms.

    x [M, 4, D]; w0 [4D, 4D]; w1 [text width, 4D] -> [M, text width]
    """
    x = x.flatten(1)
    check_shapes("MJ IJ OI I O", x=x, w0=w0, w1=w1, b0=b0, b1=b1)
    return F.linear(F.gelu(F.linear(x, w0, b0)), w1, b1)


class Projector(nn.Module):
    """Its children run in order. They carry the names that the releases give them."""

    def __init__(self, config: VisionConfig, text_width: int) -> None:
        super().__init__()
        joined = config.width * math.prod(config.merge_size)
        first = nn.Linear(joined, joined, config.projector_bias)
        second = nn.Linear(joined, text_width, config.projector_bias)
        if config.projector_norm == "pre":  # on each patch, before the four are joined
            self.pre_norm = nn.LayerNorm(config.width, config.projector_eps)
        self.join = Op(Tensor.flatten, start_dim=1)
        if config.projector_name == "mm_projector":
            self.proj = nn.Sequential(first, nn.GELU(), second)
        else:
            self.linear_1, self.act, self.linear_2 = first, nn.GELU(), second
        if config.projector_norm == "post":
            self.post_norm = nn.RMSNorm(text_width, config.projector_eps)

    def forward(self, x: Tensor) -> Tensor:
        """x [M, 4, D] -> [M, text width]"""
        for step in self.children():
            x = step(x)
        return x
