"""KDA's chunkwise form: C steps of the recurrence in `kda` as a few matrix products.

Stack a chunk's vectors as the rows of Q, K and V, and let S be the state before it. Write
decay(j, i) = alpha_{j+1} * ... * alpha_i for what is left at token i of a write at token j, and
let row i of Gamma be the decay from the chunk's start to token i. Then

    A_kk[i, j] = k_i . (decay(j, i) * k_j)  for j < i,  else 0
    A_qk[i, j] = q_i . (decay(j, i) * k_j)  for j <= i, else 0

    M = (I + Diag(beta) A_kk)^-1 Diag(beta)
    W = M (Gamma * K)
    U = M V

    O      = ((Gamma * Q) S + A_qk (U - W S)) / sqrt(key width)
    S_next = Diag(Gamma_C) S + (decay(., C) * K)^T (U - W S)

Row i of U - W S is the correction that token i writes, beta_i (v_i - what S recalls for k_i by
then). Each correction depends on the earlier ones, and the triangular inverse in M untangles them.

This form is for reading. The model runs `kimi_ref.fast.kda.chunked_kda`, the same algebra, tuned.
"""

from functools import partial

import torch
from einops import einsum
from torch import Tensor

from kimi_ref.common import checks
from kimi_ref.common.sequences import each_sequence, initial_state


def kda_chunk(
    S: Tensor, Q: Tensor, K: Tensor, V: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk of C tokens. Any leading axes count batches and heads.

    S [..., K, V]; Q, K, log_decay [..., C, K]; V [..., C, V]; beta [..., C, 1]
    -> O [..., C, V] and the next S
    """
    C, key_width = K.shape[-2:]
    identity = torch.eye(C, dtype=S.dtype, device=S.device)
    log_Gamma = log_decay.cumsum(-2)
    Gamma = log_Gamma.exp()
    # decay[i, j] is Gamma_i / Gamma_j. Gamma can underflow to 0, so subtract the logarithms.
    log_ratio = log_Gamma[..., :, None, :] - log_Gamma[..., None, :, :]
    j_after_i = torch.ones_like(identity, dtype=torch.bool).triu(1)
    decay = log_ratio.masked_fill(j_after_i[..., None], -torch.inf).exp()  # [..., C, C, K]

    A_kk = einsum(K, decay, K, "... i k, ... i j k, ... j k -> ... i j").tril(-1)
    A_qk = einsum(Q, decay, K, "... i k, ... i j k, ... j k -> ... i j")

    M = torch.linalg.inv(identity + beta * A_kk) * beta.mT
    W, U = M @ (Gamma * K), M @ V
    corrections = U - W @ S

    out = ((Gamma * Q) @ S + A_qk @ corrections) * key_width**-0.5
    S = Gamma[..., -1:, :].mT * S + (decay[..., -1, :, :] * K).mT @ corrections
    return out, S


@checks.chunk_size
@checks.kda
def textbook_chunked_kda(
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
    """The arguments and results of `recurrent_kda`, from `kda_chunk` on one chunk after another."""
    if cu_seqlens is not None:
        one = partial(textbook_chunked_kda, chunk_size=chunk_size)
        return each_sequence(one, (q, k, v, log_decay, beta), state, cu_seqlens)
    S = initial_state(k, v, state)
    rows = [x.to(S.dtype).transpose(1, 2) for x in (q, k, v, log_decay, beta[..., None])]
    outputs = [v[:, :0]]  # empty: what a sequence of no tokens gives
    for start in range(0, q.shape[1], chunk_size):
        out, S = kda_chunk(S, *(x[:, :, start : start + chunk_size] for x in rows))
        outputs.append(out.transpose(1, 2).to(v.dtype))  # [B, C, H, V]
    return torch.cat(outputs, dim=1), S
