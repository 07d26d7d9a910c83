"""Kimi Delta Attention: a key-to-value memory that decays per channel and corrects itself."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.norm import rms_norm
from kimi_ref.common.op import Op
from kimi_ref.common.precision import KeepsFloat32, upcast
from kimi_ref.common.shapes import check_shapes
from kimi_ref.config import InputError, KDAConfig
from kimi_ref.text.cache import KDACache
from kimi_ref.text.layout import Layout, each_sequence


def recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The definition, one token at a time.

    q, k, log_decay [B, T, H, K]; v [B, T, H, V]; beta [B, T, H]; state [B, H, K, V]
    -> out [B, T, H, V] and the last state, which is at least float32.
    q and k arrive L2-normalised; K^-1/2 is applied here. With `cu_seqlens`, B is 1 and there
    is one state per packed sequence.
    """
    if cu_seqlens is not None:
        return each_sequence(recurrent_kda, (q, k, v, log_decay, beta), state, cu_seqlens)
    out, state = [v[:, :0]], _first_state(q, k, v, log_decay, beta, state)
    q, k, log_decay, beta = (x.to(state.dtype) for x in (q, k, log_decay, beta))
    for t in range(q.shape[1]):
        state = log_decay[:, t, :, :, None].exp() * state
        error = v[:, t, :, None] - k[:, t, :, None] @ state
        state = state + (beta[:, t, :, None] * k[:, t])[..., None] * error
        out.append((q[:, t, :, None] @ state * q.shape[-1] ** -0.5).transpose(1, 2).to(v.dtype))
    return torch.cat(out, dim=1), state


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
    """`recurrent_kda`, a chunk at a time: one triangular system gives all its corrections."""
    if chunk_size < 1:
        raise InputError(f"chunk_size: must be at least 1, got {chunk_size}")
    if cu_seqlens is not None:
        one = partial(chunked_kda, chunk_size=chunk_size)
        return each_sequence(one, (q, k, v, log_decay, beta), state, cu_seqlens)
    state = _first_state(q, k, v, log_decay, beta, state).flatten(0, 1).clone()
    out, scale = v.new_empty(v.shape), q.shape[-1] ** -0.5
    for start in range(0, q.shape[1], chunk_size):
        rows = slice(start, min(start + chunk_size, q.shape[1]))
        qc, kc, vc, gc, bc = (
            _chunk(x[:, rows]).to(state.dtype) for x in (q, k, v, log_decay, beta[..., None])
        )
        scores, q_and_k, k_out, total = _decayed_scores(qc, kc, gc.exp())
        (qk, kk), (read, recalled) = _unzip(scores), _unzip(_product(q_and_k, state))
        # (1 + beta kk) fix = beta (v - recalled), transposed into LAPACK's own memory order.
        fix = torch.linalg.solve_triangular(
            (bc * kk).mT, (bc * (vc - recalled)).mT, upper=True, left=False, unitriangular=True
        ).mT
        read = read.baddbmm(qk, fix, beta=scale, alpha=scale).unflatten(0, (len(v), -1))
        out[:, rows] = read[:, :, : rows.stop - start].transpose(1, 2)
        state.mul_(total.mT).baddbmm_(k_out.mT, fix)
    return out, state.unflatten(0, (len(v), -1))


def _first_state(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> Tensor:
    axes = "BTHK BTHK BTHV BTHK BTH BHKV"
    check_shapes(axes, q=q, k=k, v=v, log_decay=log_decay, beta=beta, state=state)
    zeros = upcast(v.new_zeros(k.shape[0], *k.shape[2:], v.shape[-1]))
    return zeros if state is None else state.to(zeros.dtype)


def _chunk(x: Tensor) -> Tensor:
    """[B, t, H, K] -> [B * H, C, K], filled to a power of two with tokens that change nothing."""
    x, fill = x.transpose(1, 2).flatten(0, 1), (1 << (x.shape[1] - 1).bit_length()) - x.shape[1]
    return F.pad(x, (0, 0, 0, fill)) if fill else x


def _decayed_scores(q: Tensor, k: Tensor, decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Within one chunk, from three of [N, C, K]. Rows for q and for k alternate in:

    scores [N, 2C, C]: q_i . k_j for j <= i, and k_i . k_j for j < i, decayed from j to i;
    q_and_k [N, 2C, K]: decayed from the chunk's start.
    k_out [N, C, K] is decayed to its end, and total [N, 1, K] is the decay across it.

    Blocks of 1, 2, 4... tokens are joined in pairs. Every factor is at most 1, so nothing
    overflows and no sum of large logarithms loses digits.
    """
    negligible = torch.finfo(decay.dtype).tiny ** 0.25  # smaller factors breed slow denormals
    total, size = F.threshold(decay, negligible, 0), 1
    scores = F.pad((q * k).sum(-1, keepdim=True), (0, 1)).view(-1, 2, 1)
    q_and_k = torch.stack([q, k], dim=2).contiguous().mul_(total[:, :, None]).flatten(1, 2)
    k_out = k.clone(memory_format=torch.contiguous_format)
    while size < k.shape[1]:
        (scores0, scores1), (total0, total1) = _pairs(scores, 2 * size), _pairs(total, 1)
        later, earlier = _pairs(q_and_k, 2 * size)[1], _pairs(k_out, size)[0]
        across = torch.cat([_product(later, earlier.mT), scores1], dim=2)
        scores = torch.cat([F.pad(scores0, (0, size)), across], dim=1)
        later.mul_(total0)
        earlier.mul_(total1)
        total, size = F.threshold(total0 * total1, negligible, 0), 2 * size
    return scores, q_and_k, k_out, total


def _pairs(x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The even and the odd blocks of `rows` rows. Of a contiguous tensor, these are views."""
    x = x.reshape(-1, 2, rows, x.shape[-1])
    return x[:, 0], x[:, 1]


def _unzip(x: Tensor) -> tuple[Tensor, Tensor]:
    return x[:, 0::2], x[:, 1::2]


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where either is about to be updated in place: autograd then needs copies."""
    return a.clone().bmm(b.clone()) if a.requires_grad or b.requires_grad else a.bmm(b)


def short_conv(
    x: Tensor,
    weight: Tensor,
    history: Tensor | None = None,
    real: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Causal depthwise convolution, before its SiLU. The last tap is on the current token.

    x [B, T, C]; weight [C, 1, W]; history [B, W - 1, C]; real [B, T] is false on padding,
    which is stepped over -> [B, T, C] and the new history.
    """
    check_shapes("BTC C1W BT", x=x, weight=weight, real=real)
    real = torch.ones_like(x[..., 0], dtype=torch.bool) if real is None else real
    if cu_seqlens is not None:
        return each_sequence(
            lambda x, real, past: short_conv(x, weight, past, real), (x, real), history, cu_seqlens
        )
    (batch, length, channels), past = x.shape, weight.shape[-1] - 1
    row = torch.arange(batch, device=x.device)[:, None]
    count = real.sum(1, keepdim=True)
    # Close the gaps: real tokens move to the front, in order, and padding goes behind them.
    slot = torch.where(real, real.cumsum(1), count + (~real).cumsum(1)) - 1
    history = x.new_zeros(batch, past, channels) if history is None else history
    if history.shape != (batch, past, channels):
        expected = [batch, past, channels]
        raise InputError(f"history: expected shape {expected}, got {list(history.shape)}")
    line = torch.cat([history, torch.zeros_like(x).index_put((row, slot), x)], dim=1)
    taps = upcast(weight[:, 0]).T.contiguous()
    out = line[:, past:] * taps[past]
    for tap in range(past):
        out = out + line[:, tap : tap + length] * taps[tap]
    return out.to(x.dtype)[row, slot], line[row, count + torch.arange(past, device=x.device)]


def l2_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """x / sqrt(sum(x^2) + eps), over the last axis: the sum, not the mean."""
    u = upcast(x)
    return (u * torch.rsqrt(u.square().sum(-1, keepdim=True) + eps)).to(x.dtype)


def kda_log_decay(
    f: Tensor, a_log: Tensor, dt_bias: Tensor, lower_bound: float | None = None
) -> Tensor:
    """-A softplus(z), or lower_bound * sigmoid(A z), with z = f + dt_bias and A = exp(a_log).

    f [B, T, H, K]; a_log [H]; dt_bias [H * K] -> [B, T, H, K], at least float32
    """
    check_shapes("*HK H", f=f, a_log=a_log)
    if dt_bias.numel() != f.shape[-2] * f.shape[-1]:
        raise InputError(f"dt_bias: expected one for each channel, got {list(dt_bias.shape)}")
    z, rate = upcast(f) + dt_bias.view(f.shape[-2:]), upcast(a_log).exp()[:, None]
    if lower_bound is None:
        return -rate * F.softplus(z, threshold=40)  # the default of 20 is not exact in float64
    return lower_bound * torch.sigmoid(rate * z)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x, gate [B, T, H, V]; weight [V] -> rms(x) * sigmoid(gate), rounded once"""
    return (rms_norm(upcast(x), weight, eps) * upcast(gate).sigmoid()).to(x.dtype)


class ShortConv(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels, 1, width), 1 / width))
        self.conv, self.activation = Op(short_conv), Op(F.silu)

    def forward(
        self, x: Tensor, history: Tensor | None, real: Tensor, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, history = self.conv(x, self.weight, history, real, cu_seqlens)
        return self.activation(out), history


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
        linear = partial(nn.Linear, bias=False)
        self.q_proj, self.k_proj, self.v_proj = (linear(width, inner) for _ in "qkv")
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            ShortConv(inner, c.conv_width) for _ in "qkv"
        )
        self.q_norm, self.k_norm = Op(l2_norm, eps=c.l2_eps), Op(l2_norm, eps=c.l2_eps)
        self.f_a_proj, self.f_b_proj = linear(width, c.head_dim), linear(c.head_dim, inner)
        self.A_log = nn.Parameter(torch.zeros(c.heads))
        self.dt_bias = nn.Parameter(torch.zeros(inner))
        self.decay = Op(kda_log_decay, lower_bound=c.gate_lower_bound)
        self.b_proj, self.beta = linear(width, c.heads), Op(torch.sigmoid)
        self.core = Op(chunked_kda)
        if c.full_rank_gate:
            self.g_proj = linear(width, inner)
        else:
            self.g_a_proj, self.g_b_proj = linear(width, c.head_dim), linear(c.head_dim, inner)
        self.o_norm = GatedRMSNorm(c.head_dim, c.norm_eps)
        self.o_proj = linear(inner, width)

    def forward(
        self, x: Tensor, layout: Layout | None = None, cache: KDACache | None = None
    ) -> tuple[Tensor, KDACache]:
        """x [B, T, D] -> [B, T, D]. Without a layout, every token is real."""
        heads = partial(torch.unflatten, dim=-1, sizes=(self.config.heads, -1))
        real = layout.real if layout else torch.ones_like(x[..., 0], dtype=torch.bool)
        packing = layout.cu_seqlens if layout else None
        state, q_past, k_past, v_past = cache or (None,) * 4

        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        q, q_past = self.q_conv1d(q, q_past, real, packing)
        k, k_past = self.k_conv1d(k, k_past, real, packing)
        v, v_past = self.v_conv1d(v, v_past, real, packing)
        q, k = self.q_norm(heads(q)), self.k_norm(heads(k))
        # Padding neither decays the state nor writes to it.
        log_decay = self.decay(heads(self.f_b_proj(self.f_a_proj(x))), self.A_log, self.dt_bias)
        log_decay = log_decay * real[..., None, None]
        beta = self.beta(upcast(self.b_proj(x))) * real[..., None]
        out, state = self.core(q, k, heads(v), log_decay, beta, state, packing)

        gate = self.g_proj(x) if self.config.full_rank_gate else self.g_b_proj(self.g_a_proj(x))
        out = self.o_proj(self.o_norm(out, heads(gate)).flatten(2))
        return out, KDACache(state, q_past, k_past, v_past)
