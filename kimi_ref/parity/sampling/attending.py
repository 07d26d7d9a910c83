"""A few queries against all their keys, which arrive a block at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.precision import upcast
from kimi_ref.fast.attention import query_blocks

PAGE = 64  # keys


class RunningAttention:
    """`attention`, rounded where that rounds. Blocks are merged by their log-sum-exps."""

    def __init__(self, q: Tensor, width: int, scale: float) -> None:
        self.dtype, self.scale, self.q = q.dtype, scale, upcast(q).transpose(1, 2)
        self.out = self.q.new_zeros(*self.q.shape[:3], width)  # [B, H, T, V]
        self.least = torch.finfo(self.q.dtype).min  # stands for a sum of nothing, without NaN
        self.total = torch.full_like(self.out[..., :1], self.least)

    def _rounded(self, x: Tensor) -> Tensor:
        return upcast(x.to(self.dtype))

    def add(self, k: Tensor, v: Tensor, mask: Tensor) -> None:
        """k [B, S, H or 1, K]; v [B, S, H or 1, V]; mask [B, T, S]"""
        k, v = (upcast(x).transpose(1, 2).contiguous() for x in (k, v))
        seeing = mask.any(2).any(0).nonzero().flatten()
        for part in query_blocks(len(seeing), self.q.shape[:2].numel() * k.shape[2]):
            rows = seeing[part]
            scores = self._rounded(self._rounded(self.q[:, :, rows] @ k.mT) * self.scale)
            scores.masked_fill_(~mask[:, None, rows], -torch.inf)
            own = scores.logsumexp(-1, keepdim=True).clamp(min=self.least)
            out = self._rounded(scores.sub_(own).exp_()) @ v
            before = self.total[:, :, rows]
            self.total[:, :, rows] = total = torch.logaddexp(before, own)
            kept = self.out[:, :, rows] * (before - total).exp()
            self.out[:, :, rows] = kept + out * (own - total).exp()

    def result(self) -> Tensor:
        """[B, T, H, V]"""
        return self.out.transpose(1, 2).to(self.dtype)


class Attended:
    """A finished attention of the last `count` queries, with MLA's `gate` [B, T, H * V] if any."""

    def __init__(
        self, attention: RunningAttention, mask: Tensor, gate: Tensor | None, count: int
    ) -> None:
        self.q, self.out, self.total = (
            x[:, :, -count:].float() for x in (attention.q, attention.out, attention.total)
        )
        self.scale, self.mask = attention.scale, mask[:, None, -count:]
        self.gate = 1.0 if gate is None else gate[:, -count:].flatten(0, 1).float()

    def shares(self, start: int, k: Tensor, v: Tensor) -> Tensor:
        """[pages, B * t, H * V] how the heads' results move as each page's weights grow.

        k [B, S, H, K] and v [B, S, H, V] are the keys from column `start` on.
        """
        scores = self.q @ k.float().permute(0, 2, 3, 1) * self.scale - self.total
        p = scores.masked_fill_(~self.mask[..., start : start + k.shape[1]], -torch.inf).exp_()
        spare = -k.shape[1] % PAGE
        p = F.pad(p, (0, spare)).unflatten(-1, (-1, PAGE))
        v = F.pad(v.float(), (0, 0, 0, 0, 0, spare)).unflatten(1, (-1, PAGE))
        added = torch.einsum("bhtps,bpshv->pbthv", p, v)
        displaced = torch.einsum("bhtp,bhtv->pbthv", p.sum(-1), self.out)
        return (added - displaced).flatten(3).flatten(1, 2) * self.gate
