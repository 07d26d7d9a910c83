"""From patches to tokens: average an item's frames, then group each 2x2 block."""

from torch import Tensor

from kimi_ref.common.shapes import check_shapes


def temporal_merge(x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """x [N, D]; index [M, 4, frames] and weight [M, frames] from the geometry -> [M, 4, D]"""
    check_shapes("ND MJF MF", x=x, index=index, weight=weight)
    out = x[index[..., 0]] * weight[:, 0, None, None]
    for frame in range(1, index.shape[-1]):
        out = out + x[index[..., frame]] * weight[:, frame, None, None]
    return out.to(x.dtype)
