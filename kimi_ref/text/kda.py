"""Kimi Delta Attention (KDA), in the notation of the Kimi Linear paper, arXiv:2510.26692.

Each head has a memory S [K, V] that maps keys to values. At every token it forgets a little in
each key channel, corrects what it holds for the token's key, and is read with the query:

    S_t = (I - beta_t k_t k_t^T) Diag(alpha_t) S_{t-1} + beta_t k_t v_t^T
    o_t = S_t^T q_t / sqrt(K)

The layer makes all of these from its input x, and gates what comes out:

    q, k  = L2Norm(SiLU(ShortConv(W_q x))), L2Norm(SiLU(ShortConv(W_k x)))
    v     = SiLU(ShortConv(W_v x))
    alpha = exp(kda_log_decay(W_fb W_fa x))        in (0, 1), for each key channel
    beta  = sigmoid(W_b x)                         in (0, 1), for each head
    y     = W_o (RMSNorm(o) * sigmoid(W_gb W_ga x))

`kda_chunks` gives the paper's chunkwise form of the recurrence.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common import checks
from kimi_ref.common.norm import rms_norm
from kimi_ref.common.op import Op
from kimi_ref.common.precision import KeepsFloat32, upcast
from kimi_ref.common.sequences import each_sequence, initial_state
from kimi_ref.config import KDAConfig
from kimi_ref.fast.kda import chunked_kda
from kimi_ref.text.cache import KDACache
from kimi_ref.text.conv import short_conv
from kimi_ref.text.layout import Layout, unpadded_layout


def kda_step(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """One token. The vectors come as columns, so that k * v.mT is the outer product k v^T.

    S [..., K, V]; q, k, alpha [..., K, 1]; v [..., V, 1]; beta [..., 1, 1]
    -> o [..., 1, V] and the next S. The leading axes count batches and heads.
    """
    K = q.shape[-2]
    S = alpha * S  # forget: Diag(alpha) S
    S = S + beta * k * (v.mT - k.mT @ S)  # correct: (I - beta k k^T) S + beta k v^T
    o = q.mT @ S * K**-0.5  # read: S^T q / sqrt(K), as a row
    return o, S


@checks.kda
def recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The definition of KDA: `kda_step` on one token after another, in at least float32.

    Args:
        q, k: [B, T, H, K], already L2-normalised.
        v: [B, T, H, V].
        log_decay: [B, T, H, K], log(alpha).
        beta: [B, T, H], already through its sigmoid.
        state: [B, H, K, V], S before the first token. By default it is zero.
        cu_seqlens: the bounds of the sequences that are packed in a batch of 1. Each has a state.

    Returns:
        o [B, T, H, V] in v's dtype, and S after the last token.
    """
    if cu_seqlens is not None:
        return each_sequence(recurrent_kda, (q, k, v, log_decay, beta), state, cu_seqlens)
    S = initial_state(k, v, state)
    alpha = log_decay.to(S.dtype).exp()
    columns = [x.to(S.dtype)[..., None] for x in (q, k, v, alpha, beta[..., None])]
    outputs = [v[:, :0]]  # empty: what a sequence of no tokens gives
    for t in range(q.shape[1]):
        o, S = kda_step(S, *(x[:, t] for x in columns))
        outputs.append(o.transpose(1, 2).to(v.dtype))  # [B, 1, H, V]
    return torch.cat(outputs, dim=1), S


def l2_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """x / sqrt(sum(x^2) + eps), over the last axis. Unlike an RMS norm, it takes the sum."""
    u = upcast(x)
    return (u * torch.rsqrt(u.square().sum(-1, keepdim=True) + eps)).to(x.dtype)


@checks.kda_log_decay
def kda_log_decay(
    f: Tensor, a_log: Tensor, dt_bias: Tensor, lower_bound: float | None = None
) -> Tensor:
    """log(alpha). With z = f + dt_bias and A = exp(a_log), it is

        -A softplus(z)                  in Kimi Linear, where it has no lower bound
        lower_bound * sigmoid(A z)      in K3, whose bound is -5

    f [B, T, H, K]; a_log [H]; dt_bias [H * K] -> [B, T, H, K], in at least float32
    """
    z = upcast(f) + dt_bias.view(f.shape[-2:])
    A = upcast(a_log).exp()[:, None]
    if lower_bound is None:
        return -A * F.softplus(z, threshold=40)  # the default of 20 is not exact in float64
    return lower_bound * torch.sigmoid(A * z)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm(x) * sigmoid(gate), for each head. In 16 bits, only the product is rounded.

    x, gate [B, T, H, V]; weight [V] -> [B, T, H, V]
    """
    return (rms_norm(upcast(x), weight, eps) * upcast(gate).sigmoid()).to(x.dtype)


class ShortConv(nn.Module):
    """SiLU(short_conv(x)), and the last inputs, which the next call needs."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels, 1, width), 1 / width))
        self.conv, self.activation = Op(short_conv), Op(F.silu)

    def forward(
        self, x: Tensor, history: Tensor | None, real: Tensor, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        y, history = self.conv(x, self.weight, history, real, cu_seqlens)
        return self.activation(y), history


class GatedRMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, self.weight, self.eps)


class KDA(KeepsFloat32):
    float32 = ("A_log", "dt_bias")

    def __init__(self, width: int, config: KDAConfig) -> None:
        super().__init__()
        self.config = c = config
        inner = c.heads * c.head_dim
        self.q_proj = nn.Linear(width, inner, bias=False)
        self.k_proj = nn.Linear(width, inner, bias=False)
        self.v_proj = nn.Linear(width, inner, bias=False)
        self.q_conv1d = ShortConv(inner, c.conv_width)
        self.k_conv1d = ShortConv(inner, c.conv_width)
        self.v_conv1d = ShortConv(inner, c.conv_width)
        self.q_norm = Op(l2_norm, eps=c.l2_eps)
        self.k_norm = Op(l2_norm, eps=c.l2_eps)

        self.f_a_proj = nn.Linear(width, c.head_dim, bias=False)
        self.f_b_proj = nn.Linear(c.head_dim, inner, bias=False)
        self.A_log = nn.Parameter(torch.zeros(c.heads))
        self.dt_bias = nn.Parameter(torch.zeros(inner))
        self.decay = Op(kda_log_decay, lower_bound=c.gate_lower_bound)
        self.b_proj = nn.Linear(width, c.heads, bias=False)
        self.beta = Op(torch.sigmoid)

        self.core = Op(recurrent_kda, tuned=chunked_kda)

        if c.full_rank_gate:  # K3: one matrix in place of W_gb W_ga
            self.g_proj = nn.Linear(width, inner, bias=False)
        else:
            self.g_a_proj = nn.Linear(width, c.head_dim, bias=False)
            self.g_b_proj = nn.Linear(c.head_dim, inner, bias=False)
        self.o_norm = GatedRMSNorm(c.head_dim, c.norm_eps)
        self.o_proj = nn.Linear(inner, width, bias=False)

    def forward(
        self, x: Tensor, layout: Layout | None = None, cache: KDACache | None = None
    ) -> tuple[Tensor, KDACache]:
        """x [B, T, D] -> y [B, T, D], and the cache for the next call."""
        layout = layout or unpadded_layout(x)
        real, cu_seqlens = layout.real, layout.cu_seqlens
        state, q_history, k_history, v_history = cache or (None, None, None, None)

        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        q, q_history = self.q_conv1d(q, q_history, real, cu_seqlens)
        k, k_history = self.k_conv1d(k, k_history, real, cu_seqlens)
        v, v_history = self.v_conv1d(v, v_history, real, cu_seqlens)
        q, k, v = self.q_norm(self.by_head(q)), self.k_norm(self.by_head(k)), self.by_head(v)

        f = self.by_head(self.f_b_proj(self.f_a_proj(x)))
        log_decay = self.decay(f, self.A_log, self.dt_bias)
        beta = self.beta(upcast(self.b_proj(x)))
        # Padding gets alpha = 1 and beta = 0, which leave S as it is.
        log_decay, beta = log_decay * real[..., None, None], beta * real[..., None]

        o, state = self.core(q, k, v, log_decay, beta, state, cu_seqlens)

        gate = self.g_proj(x) if self.config.full_rank_gate else self.g_b_proj(self.g_a_proj(x))
        y = self.o_proj(self.o_norm(o, self.by_head(gate)).flatten(2))
        return y, KDACache(state, q_history, k_history, v_history)

    def by_head(self, x: Tensor) -> Tensor:
        """[B, T, H * K] -> [B, T, H, K]"""
        return x.unflatten(-1, (self.config.heads, -1))
