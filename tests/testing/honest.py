"""Correct kernels that share no code with the golden model, and do their sums in other orders."""

import math
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def varlen(kernel):
    """Gives a KDA kernel packed sequences, and a zero state where there is none."""

    def run(q, k, v, g, beta, state, cu_seqlens):
        count = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
        if state is None:
            state = g.new_zeros(count, *k.shape[2:], v.shape[-1])
        if cu_seqlens is None:
            return kernel(q, k, v, g, beta, state)
        parts = [
            kernel(*(x[:, a:b] for x in (q, k, v, g, beta)), state[n : n + 1])
            if a < b
            else (v[:, :0], state[n : n + 1])
            for n, (a, b) in enumerate(pairwise(cu_seqlens.tolist()))
        ]
        return torch.cat([out for out, _ in parts], 1), torch.cat([last for _, last in parts])

    return run


def kda_by_tokens(q, k, v, g, beta, state):
    """Keeps its state as [value, key]."""
    s, out = state.mT, []
    for qt, kt, vt, gt, bt in zip(*(wide(x).unbind(1) for x in (q, k, v, g, beta)), strict=True):
        s = s * gt.exp()[..., None, :]
        s = (
            s
            + ((vt - (s * kt[..., None, :]).sum(-1)) * bt[..., None])[..., None] * kt[..., None, :]
        )
        out.append((s * (qt / math.sqrt(q.shape[-1]))[..., None, :]).sum(-1))
    return torch.stack(out, 1).to(v.dtype), s.mT


def exact_inverse(lower):
    eye = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(eye + lower, eye.expand_as(lower), upper=False)


def kda_by_chunks(q, k, v, g, beta, state, size=16, inverse=exact_inverse):
    """The WY form over running sums of log-decays. As on tensor cores, each product with the
    inverse or the state takes operands in the input's precision."""

    def dot(a, b):
        return wide(a.to(v.dtype)) @ wide(b.to(v.dtype))

    out = []
    chunks = (wide(x).transpose(1, 2).split(size, 2) for x in (q, k, v, g, beta[..., None]))
    for qc, kc, vc, gc, bc in zip(*chunks, strict=True):
        total, steps = gc.cumsum(2), torch.arange(gc.shape[2], device=q.device)
        gaps = total[:, :, :, None] - total[:, :, None]
        decayed = gaps.masked_fill((steps[:, None] < steps)[..., None], -torch.inf).exp()
        qk, kk = ((x[:, :, :, None] * decayed * kc[:, :, None]).sum(-1) for x in (qc, kc))
        solved = inverse((bc * kk).tril(-1))
        new = dot(solved, bc * vc) - dot(dot(solved, bc * kc * total.exp()), state)
        out.append((dot(qc * total.exp(), state) + dot(qk, new)) / math.sqrt(q.shape[-1]))
        last = total[:, :, -1:]
        state = state * last.exp().mT + dot((kc * (last - total).exp()).mT, new)
    return torch.cat(out, 2).transpose(1, 2).to(v.dtype), state


def kda_decay(f, a_log, dt_bias, lower_bound):
    z, rate = (wide(f).flatten(-2) + dt_bias).view(f.shape), a_log.exp()[:, None]
    if lower_bound is None:
        return -rate * torch.where(z < 40, torch.log(1 + z.clamp(max=40).exp()), z)
    return lower_bound / 2 * (1 + torch.tanh(rate * z / 2))


def l2_norm(x, eps):
    return (wide(x) / (wide(x).flip(-1).pow(2).sum(-1, keepdim=True) + eps).sqrt()).to(x.dtype)


def rms_norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def short_conv(x, weight, history, real, cu_seqlens):
    """Drops each sequence's padding, and leaves NaN in its place."""
    edges = [0, x.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    real = torch.ones_like(x[..., 0], dtype=torch.bool) if real is None else real
    out, windows, past = torch.full_like(x, torch.nan), [], weight.shape[-1] - 1
    for row in range(len(x)):
        for a, b in pairwise(edges):
            tokens = a + real[row, a:b].nonzero()[:, 0]
            before = x.new_zeros(past, x.shape[-1]) if history is None else history[len(windows)]
            line = torch.cat([before, x[row, tokens]])
            if a < b:
                y = F.conv1d(wide(line).T[None], wide(weight), groups=len(weight))
                out[row, tokens] = y[0].T.to(x.dtype)
            windows.append(line[-past:])
    return out, torch.stack(windows)


def short_conv_silu(x, weight, history, real, cu_seqlens):
    """Rounds only after the activation."""
    past = None if history is None else wide(history)
    out, past = short_conv(wide(x), weight, past, real, cu_seqlens)
    defined = out.nan_to_num(0)
    return (defined / (1 + (-defined).exp())).to(x.dtype), past.to(x.dtype)


def kda_fused(q, k, v, f, beta, a_log, dt_bias, bound, state, cu_seqlens, norm=l2_norm):
    """Leaves the normalised q and k unrounded."""
    q, k, g = norm(wide(q), 1e-6), norm(wide(k), 1e-6), kda_decay(f, a_log, dt_bias, bound)
    return varlen(partial(kda_by_chunks, size=32))(q, k, v, g, beta, state, cu_seqlens)


def gated_norm(x, gate, weight, eps):
    return rms_norm(x, weight, eps) * gate.sigmoid()


def situ(gate, up, gate_cap, up_cap):
    """Rounds each of the two factors."""
    capped = up if up_cap is None else up_cap * (wide(up) / up_cap).tanh()
    opened = gate_cap * (wide(gate) / gate_cap).tanh() * F.logsigmoid(wide(gate)).exp()
    return capped.to(up.dtype) * opened.to(up.dtype)


def attn_res(blocks, running, norm_weight, query, eps):
    """An online softmax, with the norm's weight and the query folded into one vector."""
    folded, out, total = wide(norm_weight * query[0]), 0, None
    for entry in map(wide, [running, *blocks]):
        score = (entry @ folded / (entry.square().mean(-1) + eps).sqrt())[..., None]
        total = score if total is None else torch.logaddexp(total, score)
        out = out + (score - total).exp() * (entry - out)
    return out.to(running.dtype)


def vision_attention(q, k, v, cu_seqlens, scale):
    items = zip(
        *(x.transpose(0, 1)[None].split(cu_seqlens.diff().tolist(), 2) for x in (q, k, v)),
        strict=True,
    )
    outs = [F.scaled_dot_product_attention(*item, scale=scale) for item in items]
    return torch.cat(outs, 2)[0].transpose(0, 1)


def indexer(q, keys, head_weights, mask, top_k, hidden=-torch.inf):
    """Rounds each head's match, and gives a tie to the later key."""
    matches = wide(q.transpose(1, 2) @ keys[:, None].mT).clamp(min=0)
    scores = (matches * head_weights.mT[..., None]).sum(1).masked_fill(~mask, hidden)
    chosen = scores.argsort(stable=True)[..., -top_k:]
    return chosen.where(mask.gather(-1, chosen), -1).int()


def clear(cache, mask):
    """Masking a score is not enough: its weight of zero times NaN is NaN."""
    return cache if mask is None else cache.where(mask.sum(1)[..., None] > 0, 0)


def expand(q, latent, shared_key, kv_b, mask):
    """q, k, v as [B, H, T, width], and the mask."""
    (_, length, heads, width), keys = q.shape, latent.shape[1]
    nope = width - shared_key.shape[-1]
    kv = torch.einsum("bsr,hor->bhso", latent, kv_b.reshape(heads, -1, kv_b.shape[1]))
    k = torch.cat([kv[..., :nope], shared_key[:, None].expand(-1, heads, -1, -1)], -1)
    if mask is None:
        mask = q.new_ones(1, length, keys, dtype=torch.bool).tril(keys - length)
    return q.transpose(1, 2), k, kv[..., nope:], mask[:, None]


def mla_sdpa(q, latent, shared_key, kv_b, scale, mask):
    """Absorbed, with values as wide as keys so that the flash kernel is chosen."""
    latent, shared_key = clear(latent, mask), clear(shared_key, mask)
    heads, nope = q.shape[2], q.shape[3] - shared_key.shape[-1]
    up = kv_b.reshape(heads, -1, kv_b.shape[1])
    mask = expand(q, latent, shared_key, kv_b, mask)[-1]
    q = q.transpose(1, 2)
    query = torch.cat([q[..., :nope] @ up[:, :nope], q[..., nope:]], -1)
    key = torch.cat([latent, shared_key], -1)[:, None].expand(-1, heads, -1, -1)
    out = F.scaled_dot_product_attention(query, key, key, mask, scale=scale)
    return (out[..., : latent.shape[-1]] @ up[:, nope:].mT).transpose(1, 2)


def mla_split(q, latent, shared_key, kv_b, scale, mask, report=lambda lse, empty: lse, clear=clear):
    """Attends to the cached and to the new keys apart, and merges by log-sum-exp."""
    q, k, v, mask = expand(q, clear(latent, mask), clear(shared_key, mask), kv_b, mask)
    cached, outs, sums = k.shape[2] - q.shape[2], [], []
    for part in [slice(cached)] * (cached > 0) + [slice(cached, None)]:
        empty = ~mask[..., part].any(-1, keepdim=True)
        scores = wide(q) @ wide(k[:, :, part]).mT * scale
        scores = scores.masked_fill(~mask[..., part], -torch.inf).masked_fill(empty, 0)
        outs.append(wide(scores.softmax(-1).to(v.dtype) @ v[:, :, part]))
        sums.append(report(scores.logsumexp(-1, True).masked_fill(empty, -torch.inf), empty))
    return (torch.stack(sums).softmax(0) * torch.stack(outs)).sum(0).to(v.dtype).transpose(1, 2)


def merge_attention(prefix_out, prefix_lse, suffix_out, suffix_lse):
    """Divides once, after the weighted sum."""
    top = prefix_lse.maximum(suffix_lse).detach()
    a, b = (prefix_lse - top).exp()[..., None], (suffix_lse - top).exp()[..., None]
    out = (a * prefix_out + b * suffix_out) / (a + b)
    return out.to(prefix_out.dtype), top + (a + b)[..., 0].log()


def turn(x, angles):
    pairs = torch.view_as_complex(
        wide(x).unflatten(-1, (-1, 2)).clone(memory_format=torch.contiguous_format)
    )
    turned = pairs * torch.polar(torch.ones_like(angles), angles)[..., None, :]
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)


def rope(x, positions, config):
    width, yarn = x.shape[-1], config.yarn
    steps = torch.arange(0, width, 2).to(wide(x))
    frequencies = 1 / config.theta ** (steps / width)
    if yarn:
        low, high = (
            width / 2 * math.log(yarn.window / (2 * math.pi * turns), config.theta)
            for turns in (yarn.beta_fast, yarn.beta_slow)
        )
        low, high = max(math.floor(low), 0), min(math.ceil(high), width - 1)
        ramp = ((steps / 2 - low) / max(high - low, 0.001)).clamp(0, 1)
        frequencies = torch.lerp(frequencies, frequencies / yarn.factor, ramp)
    return turn(x, positions[..., None] * frequencies)


def two_best(grouped):
    return grouped.sort().values[..., -2:].sum(-1)


def router(x, weight, bias, c, rank=two_best, excluded=-torch.inf):
    """Rounds its logits to the input's precision, and gives a tie to the later expert."""
    logits = wide(x.flip(-1) @ weight.flip(-1).T)
    scores = logits.sigmoid() if c.scoring == "sigmoid" else logits.log_softmax(-1).exp()
    grouped = (scores + bias).reshape(len(x), c.groups, -1)
    place = rank(grouped).argsort(stable=True).argsort()
    biased = grouped.masked_fill((place < c.groups - c.top_groups)[..., None], excluded)
    chosen = biased.flatten(1).argsort(stable=True)[:, -c.top_k :]
    weights = scores.gather(1, chosen) * c.routed_scale
    if c.renormalize and c.top_k > 1:
        weights = weights / (scores.gather(1, chosen).sum(1, keepdim=True) + 1e-20)
    return chosen.int(), weights


def experts(x, chosen, weights, gate, up, down, gating):
    """Gathers each token's matrices, and applies the weights before the last of them."""
    # Gathered in float32, or autograd would add up each matrix's gradient in 16 bits.
    gate, up, down = (wide(w)[chosen].to(w.dtype) for w in (gate, up, down))
    a, u = (wide(torch.einsum("nd,nkid->nki", x, w)) for w in (gate, up))
    linear = a
    if gating.kind == "situ":
        linear = gating.gate_cap * (a / gating.gate_cap).tanh()
        u = gating.up_cap * (u / gating.up_cap).tanh()
    hidden = (linear * a.sigmoid() * u * weights[..., None]).to(x.dtype)
    return torch.einsum("nki,nkdi->nkd", hidden, down).sum(1)


def rope2d(x, position, theta):
    frequencies = 1 / theta ** (torch.arange(0, x.shape[-1], 4).to(wide(x)) / x.shape[-1])
    return turn(x, (position.flip(1)[:, None] * frequencies[:, None]).flatten(1))


def patch_embed(patches, weight, bias, table, grid_thws, interpolation):
    width, added = table.shape[-1], []
    for t, h, w in grid_thws.tolist():
        image = F.interpolate(wide(table).permute(2, 0, 1)[None], (h, w), mode=interpolation)
        space = image[0].flatten(1).T
        for frame in range(t):
            angles = frame / 10000 ** (torch.arange(width // 2).to(space) * 2 / width)
            added.append(space + torch.cat([angles.sin(), angles.cos()]) * (t > 1))
    out = F.conv2d(wide(patches), wide(weight), None if bias is None else wide(bias))
    return out.flatten(1).to(table.dtype) + torch.cat(added).to(table.dtype)


def temporal_merge(x, grid_thws):
    items = zip(x.split(grid_thws.prod(1).tolist()), grid_thws.tolist(), strict=True)
    means = [item.reshape(t, h // 2, 2, w // 2, 2, -1).mean(0) for item, (t, h, w) in items]
    return torch.cat([mean.transpose(1, 2).reshape(-1, 4, x.shape[-1]) for mean in means])


def projector(x, w0, b0, w1, b1, pre_norm, post_norm, eps, gelu="none"):
    """Sums the first product patch by patch."""
    if pre_norm:
        variance, mean = torch.var_mean(wide(x), -1, correction=0, keepdim=True)
        x = ((wide(x) - mean) / (variance + eps).sqrt() * pre_norm[0] + pre_norm[1]).to(x.dtype)
    hidden = sum(wide(x[:, n] @ part.T) for n, part in enumerate(w0.chunk(4, 1)))
    y = F.gelu(hidden if b0 is None else hidden + b0, approximate=gelu).to(x.dtype) @ w1.T
    if pre_norm:
        return y + b1
    return (wide(y) / (wide(y).square().mean(-1, True) + eps).sqrt()).to(x.dtype) * post_norm


def mxfp4(packed, scale, dtype):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
    exponent, mantissa = (codes >> 1) & 3, (codes & 1).double()
    size = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
    powers = 2 ** (scale.double() - 127).repeat_interleave(32, 1)
    return (torch.where(codes > 7, -size, size) * powers).to(dtype)


def int4(packed, scale, dtype):
    octets = packed.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    levels = torch.stack([octets & 15, octets >> 4], -1).view(len(packed), -1).to(dtype) - 8
    return levels * scale.to(dtype).repeat_interleave(32, 1)


def fp8(weight, scale, dtype, block):
    factors = scale.double().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return (weight.double() * factors[: len(weight), : weight.shape[1]]).to(dtype)


def fields(words, bits):
    """Each row of words as one long number, cut into fields."""
    rows = [int.from_bytes(row.tobytes(), "little") for row in words.contiguous().numpy()]
    starts = range(0, 32 * words.shape[1], bits)
    return torch.tensor([[(row >> start) % 2**bits for start in starts] for row in rows])


def spread(grid, like):
    return grid.repeat_interleave(like.shape[1] // grid.shape[1], 1)


def mxfp8(weight, scale, dtype):
    return weight.to(dtype) * spread(2 ** (scale.double() - 127), weight).to(dtype)


def nvfp4(packed, scale, global_scale, dtype):
    ones = torch.full((len(packed), packed.shape[1]), 127)
    levels = mxfp4(packed.repeat(1, 16), ones, dtype)[:, : 2 * packed.shape[1]]
    return levels * spread(scale.to(dtype), levels) * global_scale.to(dtype)


def int8(weight, scale, zero_point, dtype):
    levels = weight if zero_point is None else weight.long() - spread(zero_point, weight)
    return levels.to(dtype) * spread(scale, weight).to(dtype)


def int4_asymmetric(packed, scale, zero_point, dtype):
    return int8(fields(packed, 4), scale, fields(zero_point.T, 4).T[: len(packed)], dtype)


def awq(qweight, qzeros, scales, dtype):
    channel = torch.arange(scales.shape[1])
    place = channel // 8 * 8 + channel % 8 // 2 + channel % 2 * 4
    return int8(fields(qweight, 4).T[place], scales.T, fields(qzeros, 4).T[place], dtype)


def gptq(qweight, qzeros, scales, g_idx, dtype, bits):
    return int8(fields(qweight.T, bits), scales[g_idx].T, fields(qzeros, bits)[g_idx].T + 1, dtype)


def mlx_affine(weight, scales, biases, dtype, bits):
    codes = fields(weight, bits).to(dtype)
    return codes * spread(scales, codes) + spread(biases, codes)


KERNELS = {
    "kda-tokens": varlen(kda_by_tokens),
    "kda-chunks16": varlen(kda_by_chunks),
    "kda-chunks64": varlen(partial(kda_by_chunks, size=64)),
    "kda_fused": kda_fused,
    "kda_decay": kda_decay,
    "l2_norm": l2_norm,
    "short_conv": short_conv,
    "short_conv_silu": short_conv_silu,
    "gated_norm": gated_norm,
    "situ": situ,
    "attn_res": attn_res,
    "vision_attention": vision_attention,
    "indexer": indexer,
    "mla-sdpa": mla_sdpa,
    "mla-split": mla_split,
    "merge_attention": merge_attention,
    "rope": rope,
    "rms_norm": rms_norm,
    "router": router,
    "experts": experts,
    "rope2d": rope2d,
    "patch_embed": patch_embed,
    "temporal_merge": temporal_merge,
    "projector": projector,
    "mxfp4": mxfp4,
    "int4": int4,
    "fp8": fp8,
    "mxfp8": mxfp8,
    "nvfp4": nvfp4,
    "int4_asymmetric": int4_asymmetric,
    "int8": int8,
    "awq": awq,
    "gptq": gptq,
    "mlx_affine": mlx_affine,
}
