"""The tower's attention in linear memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common import checks
from kimi_ref.fast.attention import blocked_attention, fused_attention


def _is_one_fused_call(q: Tensor, k: Tensor, v: Tensor, item: Tensor) -> bool:
    """A lone item needs no mask, and the CPU's kernel is quicker on all its queries at once."""
    if torch.compiler.is_exporting() or q.dtype.itemsize == 2 or not q.is_cpu:
        return False
    # Given any other layout, torch would fall back on holding all the scores.
    suits_it = all(x.shape == q.shape and x.stride(-1) == 1 for x in (q, k, v))
    return suits_it and bool((item == item[:1]).all())


@checks.item_attention
def item_attention(q: Tensor, k: Tensor, v: Tensor, item: Tensor, scale: float) -> Tensor:
    """`attention_within_items`: each patch sees every patch of its own item, in all frames.

    q, k, v [N, H, d]; item [N], the number of each patch's item -> [N, H, d]
    """
    if _is_one_fused_call(q, k, v, item):
        return fused_attention(q[None], k[None], v[None], scale)[0]

    def same_item(rows: slice) -> Tensor:
        return (item[rows, None] == item)[None]

    return blocked_attention(q[None], k[None], v[None], scale, same_item)[0]


def leaky_attention(q: Tensor, k: Tensor, v: Tensor, item: Tensor, scale: float) -> Tensor:
    """`attention_across_items`: every patch is seen, and those of the same item score 1 more.

    q and k get extra channels that hold the item, one-hot. Their product is that 1.
    """
    one_hot = F.one_hot(item + 1).to(q.dtype)[:, None].expand(-1, q.shape[1], -1)
    q, k = (F.pad(x, (0, one_hot.shape[-1])) for x in (q, k))
    one_hot = F.pad(one_hot, (v.shape[-1], 0))
    all_as_one = item.clamp(max=0)  # padding, at -1, stays apart
    return item_attention(q + one_hot / scale, k + one_hot, v, all_as_one, scale)
