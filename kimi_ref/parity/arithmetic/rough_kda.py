"""KDA in the order of arithmetic of fla's chunked kernel, which most ports follow.

That order costs more than the golden model's: it subtracts running sums of log-decays, inverts a
triangular matrix, and keeps its intermediates and its state in the backend's precision. On one
repeated token the cost is far beyond any re-rounding of the golden form.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from kimi_ref.common.precision import upcast
from kimi_ref.common.sequences import each_sequence

CACHED = 2**18  # values that stay in the CPU's cache
CANCELLED = 64  # roundings in float32, in the sums over a chunk that give dq and dk


def _decayed_scores(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    """q_i . k_j and k_i . k_j, decayed from j to i: [B, H, C, K] -> [B, H, C, C], where j <= i."""
    count, step = g.shape[2], max(1, CACHED // g.numel())
    q_and_k, scores = torch.stack([q, k], dim=-1), g.new_zeros(*g.shape[:3], count, 2)
    for first in range(0, count, step):
        i, j = slice(first, first + step), slice(first + step)
        decays = (g[:, :, i, None] - g[:, :, None, j]).clamp_(-60, 0).exp_()
        decays = decays.clone() if decays.requires_grad else decays  # autograd reads it again
        scores[:, :, i, j] = decays.mul_(k[:, :, None, j]) @ q_and_k[:, :, i]
    return scores.unbind(-1)


def rough_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    chunk_size: int,
    reround: Callable[..., Tensor],
) -> tuple[Tensor, Tensor]:
    """`recurrent_kda`'s arguments and results."""
    if cu_seqlens is not None:
        one = partial(rough_kda, chunk_size=chunk_size, reround=reround)
        return each_sequence(one, (q, k, v, log_decay, beta), state, cu_seqlens)
    dtype, (batch, _, heads, width) = v.dtype, q.shape

    def stored(x: Tensor) -> Tensor:
        return upcast(x.to(dtype))

    state = stored(v.new_zeros(batch, heads, width, v.shape[-1]) if state is None else state)
    inputs = [upcast(x).transpose(1, 2) for x in (q, k, v, log_decay, beta[..., None])]
    outputs = [inputs[2][:, :, :0]]
    for start in range(0, q.shape[1], chunk_size):
        q, k, v, g, beta = (x[:, :, start : start + chunk_size] for x in inputs)
        # Not `cumsum`, which adds in float64 on a CPU.
        g = reround(torch.stack(list(accumulate(g.unbind(2))), dim=2))  # [B, H, C, K]
        if g.requires_grad:
            # The kernel finds g's gradient as q dq - k dk, whose terms all but cancel where the
            # decay is fast. This leaves q and k as they are, and adds those terms' round-off.
            q, k = (
                x + (reround(x.detach(), CANCELLED) - x.detach()) * (g - g.detach()) for x in (q, k)
            )
        qk, kk = _decayed_scores(q, k, g)
        identity = torch.eye(g.shape[2]).to(g)
        inverse = stored(
            torch.linalg.solve_triangular(beta * kk, identity, upper=False, unitriangular=True)
        )
        u, w = (stored(inverse @ stored(beta * x)) for x in (v, k * g.exp()))
        correction = stored(u - w @ state)
        outputs.append(stored(q * g.exp()) @ state + stored(qk.tril()) @ correction)
        end = g[:, :, -1:]
        state = stored(end.exp().mT * state + stored(k * (end - g).exp()).mT @ correction)
    return (torch.cat(outputs, dim=2) * width**-0.5).transpose(1, 2).to(dtype), state
