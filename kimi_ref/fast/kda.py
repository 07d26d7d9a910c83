"""KDA a chunk at a time, tuned. Read `kimi_ref.text.kda_chunks` first: this is the same algebra.

It differs in three ways. The decay between two tokens is never held for each channel, which
would take C * C * K numbers. The triangular system is solved once, for the corrections
themselves. And the state is updated in place.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common import checks
from kimi_ref.common.sequences import each_sequence, initial_state


@checks.chunk_size
@checks.kda
def chunked_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    chunk_size: int = 32,
) -> tuple[Tensor, Tensor]:
    """The arguments and results of `recurrent_kda`, computed `chunk_size` tokens at a time."""
    if cu_seqlens is not None:
        one = partial(chunked_kda, chunk_size=chunk_size)
        return each_sequence(one, (q, k, v, log_decay, beta), state, cu_seqlens)
    state = initial_state(k, v, state).flatten(0, 1).clone()
    out, scale = v.new_empty(v.shape), q.shape[-1] ** -0.5
    for start in range(0, q.shape[1], chunk_size):
        rows = slice(start, min(start + chunk_size, q.shape[1]))
        qc, kc, vc, gc, bc = (
            _chunk(x[:, rows]).to(state.dtype) for x in (q, k, v, log_decay, beta[..., None])
        )
        scores, q_and_k, k_out, total = _decayed_scores(qc, kc, gc.exp())
        (qk, kk), (read, recalled) = _unzip(scores), _unzip(_product(q_and_k, state))
        # (I + beta kk) correction = beta (v - recalled), transposed into LAPACK's memory order.
        correction = torch.linalg.solve_triangular(
            (bc * kk).mT, (bc * (vc - recalled)).mT, upper=True, left=False, unitriangular=True
        ).mT
        read = read.baddbmm(qk, correction, beta=scale, alpha=scale).unflatten(0, (len(v), -1))
        out[:, rows] = read[:, :, : rows.stop - start].transpose(1, 2)
        state.mul_(total.mT).baddbmm_(k_out.mT, correction)
    return out, state.unflatten(0, (len(v), -1))


def _chunk(x: Tensor) -> Tensor:
    """[B, t, H, K] -> [B * H, C, K], filled to a power of two with tokens that change nothing."""
    x, fill = x.transpose(1, 2).flatten(0, 1), (1 << (x.shape[1] - 1).bit_length()) - x.shape[1]
    return F.pad(x, (0, 0, 0, fill)) if fill else x


def _decayed_scores(q: Tensor, k: Tensor, decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The decayed products within one chunk. q, k and decay are [N, C, K], with N = B * H.

    Returns, where a row for q and a row for k alternate along an axis of 2C:
        scores [N, 2C, C]: q_i . k_j for j <= i, and k_i . k_j for j < i, decayed from j to i
        q_and_k [N, 2C, K]: q and k, decayed from the chunk's start
        k_out [N, C, K]: k, decayed to the chunk's end
        total [N, 1, K]: the decay across the whole chunk

    It starts with these for blocks of one token, then joins neighbouring blocks until one is left.
    Every factor is at most 1, so nothing overflows, and no sum of large logarithms loses digits.
    """
    # Smaller factors are dropped, since their products would be denormal, and slow.
    negligible = torch.finfo(decay.dtype).tiny ** 0.25
    total, size = F.threshold(decay.contiguous(), negligible, 0), 1
    k_out = k.clone(memory_format=torch.contiguous_format)
    q_and_k = torch.stack([q, k], dim=2).contiguous().mul_(total[:, :, None]).flatten(1, 2)
    scores = k.new_zeros(*q_and_k.shape[:2], k.shape[1])
    _unzip(scores)[0].diagonal(0, 1, 2).copy_((q * k).sum(-1))
    while size < k.shape[1]:
        later, earlier = _half(q_and_k, 2 * size, 1), _half(k_out, size, 0)
        total0, total1 = total.view(-1, 2, 1, k.shape[2]).unbind(1)
        corners = _corners(scores, size)
        corners.copy_(_product(later, earlier.mT).view_as(corners))
        later.mul_(total0)
        earlier.mul_(total1)
        total, size = F.threshold(total0 * total1, negligible, 0), 2 * size
    return scores, q_and_k, k_out, total


def _half(x: Tensor, rows: int, which: int) -> Tensor:
    """A view of the even (0) or the odd (1) blocks of `rows` rows."""
    return x.view(-1, 2, rows, x.shape[-1]).select(1, which)


def _corners(scores: Tensor, size: int) -> Tensor:
    """A view of where each odd block of tokens meets the one before: [N, pairs, 2 * size, size]"""
    (count, _, chunk), rows = scores.shape, 2 * size
    strides = (2 * chunk * chunk, 2 * rows * chunk + rows, chunk, 1)
    return scores.as_strided((count, chunk // rows, rows, size), strides, rows * chunk)


def _unzip(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows for q, and those for k."""
    return x[:, 0::2], x[:, 1::2]


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where either will later be updated in place, so that autograd needs copies."""
    return a.clone().bmm(b.clone()) if a.requires_grad or b.requires_grad else a.bmm(b)
