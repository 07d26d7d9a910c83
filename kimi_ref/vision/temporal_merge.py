"""From patches to tokens: average an item's frames, then group each 2x2 block of patches."""

import torch
from einops import reduce
from torch import Tensor

from kimi_ref.common.precision import upcast
from kimi_ref.fast.tables import temporal_merge
from kimi_ref.vision.geometry import Geometry


def merge_patches(x: Tensor, geometry: Geometry, block: tuple[int, int] = (2, 2)) -> Tensor:
    """x [N, D] -> [M, 4, D]"""
    (a, b), items = block, []
    for n, (t, _, w) in enumerate(geometry.grids):
        patches, blocks = upcast(x[geometry.item == n]), "(t h a w b) d -> (h w) (a b) d"
        items.append(reduce(patches, blocks, "mean", t=t, a=a, w=w // b, b=b))
    return torch.cat(items).to(x.dtype)


def merge_patches_by_lookup(x: Tensor, geometry: Geometry, block: tuple[int, int]) -> Tensor:
    """The tuned form of `merge_patches`."""
    return temporal_merge(x, geometry.merge_index, geometry.merge_weight)
