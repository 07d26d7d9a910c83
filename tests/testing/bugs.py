"""The kernel-level bugs of public ports, each put into an honest kernel. Names start with the row
of tests/port-bugs.md."""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from kimi_ref.settings import replace_field
from tests.testing import honest
from tests.testing.honest import varlen, wide

kda = varlen(honest.kda_by_chunks)


def a_log_per_channel(f, a_log, dt_bias, lower_bound):
    per_channel = F.pad(a_log, (0, f.shape[-1]))[: f.shape[-1]].exp()
    z = wide(f) + dt_bias.view(f.shape[-2:])
    if lower_bound is None:
        return -per_channel * F.softplus(z)
    return lower_bound * (per_channel * z).sigmoid()


def clamped_softplus(f, a_log, dt_bias, lower_bound):
    return honest.kda_decay(f, a_log, dt_bias, None).clamp(min=lower_bound or -torch.inf)


def eps_on_the_mean(x, eps):
    return honest.l2_norm(x, eps * x.shape[-1])


@varlen
def later_chunks_read_the_state_transposed(q, k, v, g, beta, state):
    out, last = honest.kda_by_chunks(q, k, v, g, beta, state)
    if q.shape[1] > 64:
        inputs = q, k, v, g, beta
        _, state = honest.kda_by_chunks(*(x[:, :64] for x in inputs), state)
        misread = state.mT.reshape(state.shape)
        out[:, 64:] = honest.kda_by_chunks(*(x[:, 64:] for x in inputs), misread)[0]
    return out, last


def one_token_inherits_its_slot(q, k, v, g, beta, state, cu_seqlens):
    """The decode path, taken for any single token, never clears the slot."""
    if state is None and q.shape[1] == 1:
        state = g.new_full((len(q), *k.shape[2:], v.shape[-1]), 0.3)
    return kda(q, k, v, g, beta, state, cu_seqlens)


def packed_decodes_are_nan(q, k, v, g, beta, state, cu_seqlens):
    out, state = kda(q, k, v, g, beta, state, cu_seqlens)
    if cu_seqlens is not None and cu_seqlens.diff().max() > 1:
        out[:, cu_seqlens[:-1][cu_seqlens.diff() == 1]] = torch.nan
    return out, state


def histories_of_sequences_mixed(*args):
    out, history = honest.short_conv(*args)
    return out, history.transpose(0, 1).reshape(history.shape)


def inverse_by_half_powers(lower):
    """(1 + L)^-1 = (1 - L)(1 + L^2)(1 + L^4)(1 + L^8)"""
    eye = torch.eye(lower.shape[-1], dtype=torch.float16)
    power = lower.half()
    inverse = eye - power
    for _ in range(3):
        power = power @ power
        inverse = inverse @ (eye + power)
    return inverse.to(lower.dtype)


def gate_read_past_its_end(q, k, v, g, beta, state, cu_seqlens):
    """Loads a power of two of channels. The surplus multiplies zeros, so it does no harm unless
    what lies there overflows."""
    width = 1 << (g.shape[-1] - 1).bit_length()
    g = g if g.stride(-1) == 1 else g.contiguous()
    memory = F.pad(g.new_empty(0).set_(g.untyped_storage()), (0, width))
    surplus = memory.as_strided((*g.shape[:-1], width), g.stride())[..., g.shape[-1] :]
    return kda(q, k, v, g + (0 * surplus.exp()).sum(-1, keepdim=True), beta, state, cu_seqlens)


def history_holds_padding(x, weight, history, real, cu_seqlens):
    zeroed = x if real is None else x * real[..., None]
    out, _ = honest.short_conv(x, weight, history, real, cu_seqlens)
    return out, honest.short_conv(zeroed, weight, history, None, cu_seqlens)[1]


def scale_without_yarn(q, latent, shared_key, kv_b, scale, mask):
    return honest.mla_split(q, latent, shared_key, kv_b, q.shape[-1] ** -0.5, mask)


def yarn_default(field, value):
    return lambda x, at, config: honest.rope(x, at, replace_field(config, f"yarn.{field}", value))


def quantised_by_its_maximum(q, latent, shared_key, kv_b, scale, mask, padding_counts=True):
    """The cache in 14-bit fixed point, with one scale for all of it."""
    latent = latent.nan_to_num(0)
    used = latent if padding_counts or mask is None else latent[mask.any(1)]
    step = wide(used).abs().max() / 2**13
    rounded = ((wide(latent) / step).round() * step).to(latent.dtype)
    return honest.mla_split(q, rounded, shared_key, kv_b, scale, mask)


def radix_top_k(q, keys, head_weights, mask, top_k, capacity=4096):
    """Buckets the scores by the top 8 bits of their float16 form. Of the bucket in which the
    cut falls, only the first `capacity` keys are kept to be compared more finely."""
    matches = (wide(q).transpose(1, 2) @ wide(keys)[:, None].mT).clamp(min=0)
    scores = (matches * head_weights.mT[..., None]).sum(1).masked_fill(~mask, -torch.inf)
    bits = scores.half().view(torch.int16).int()
    buckets = torch.where(bits < 0, bits ^ 0x7FFF, bits) >> 8
    top_k = min(top_k, mask.shape[-1])
    at_cut = buckets == buckets.topk(top_k).values[..., -1:]
    dropped = at_cut & (at_cut.cumsum(-1) > capacity)
    chosen = scores.masked_fill(dropped, -torch.inf).topk(top_k).indices
    return chosen.where(mask.gather(-1, chosen), -1)


def scaled_twice(x, weight, bias, config):
    return honest.router(x, weight, bias, replace(config, routed_scale=config.routed_scale**2))


def last_slot_as_scratch(blocks, running, *weights):
    blocks[-1].copy_(honest.attn_res(blocks, running, *weights))
    return blocks[-1].clone()


def rotated_by_halves(x, position, theta):
    frequencies = theta ** -(torch.arange(0, x.shape[-1], 4) / x.shape[-1])
    angles = (position[:, :, None] * frequencies).flatten(1)[:, None]
    a, b = wide(x).chunk(2, -1)
    turned = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
    return torch.cat(turned, -1).to(x.dtype)


def merged_by_channel(x, grid_thws):
    merged = honest.temporal_merge(x, grid_thws)
    return merged.mT.reshape(merged.shape)


def as_stills(grid_thws):
    return torch.tensor([[1, h, w] for t, h, w in grid_thws.tolist() for _ in range(t)])


def nibbles_in_halves(packed, scale, dtype):
    """Q4_0's order: byte j of a block holds columns j and j + 16."""
    values = honest.int4(packed, scale, dtype)
    return values.view(len(values), -1, 16, 2).mT.reshape(values.shape)


def whole_blocks_only(weight, scale, dtype, block):
    tiles = weight.float().reshape(len(scale), block[0], -1, block[1])
    return (tiles * scale[:, None, :, None]).reshape(weight.shape).to(dtype)


# name: the mechanism, the kernel, and what the smallest failing case must have
BUGS = {
    "1-a_log_per_channel": ("kda_decay", a_log_per_channel, {"tokens": 1}),
    "2-clamped_softplus": ("kda_decay", clamped_softplus, {"lower_bound": -5.0}),
    "3-eps_on_the_mean": ("l2_norm", eps_on_the_mean, {"amplitude": 1e-3}),
    "3-eps_on_the_mean_fused": (
        "kda_fused",
        partial(honest.kda_fused, norm=eps_on_the_mean),
        {"amplitude": 1e-3},
    ),
    "4-state_transposed": ("kda", later_chunks_read_the_state_transposed, {"tokens": 65}),
    "5-recycled_slot": ("kda", one_token_inherits_its_slot, {"tokens": 1, "state": False}),
    "6-packed_decode": ("kda", packed_decodes_are_nan, {"tokens": 2, "packed": True}),
    "7-histories_mixed": ("short_conv", histories_of_sequences_mixed, {"batch": 2}),
    "8-inverse_by_half_powers": (
        "kda",
        varlen(partial(honest.kda_by_chunks, inverse=inverse_by_half_powers)),
        {"repeated_key": True},
    ),
    "9-read_past_the_gate": ("kda", gate_read_past_its_end, {"key_dim": 3, "layout": "sliced"}),
    "12-history_holds_padding": ("short_conv", history_holds_padding, {"padded": True}),
    "13-scale_without_yarn": ("mla", scale_without_yarn, {"yarn_gain": 2.0}),
    "14-default_beta_fast": ("rope", yarn_default("beta_fast", 32.0), {"release": "kimi-k2"}),
    "14-default_factor": ("rope", yarn_default("factor", 40.0), {"heads": 1}),
    "15-no_rotation": ("rope", lambda x, *_: x, {"tokens": 1, "first_position": 255}),
    "16-default_eps": (
        "rms_norm",
        lambda x, weight, eps: honest.rms_norm(x, weight, 1e-6),
        {"amplitude": 1e-3},
    ),
    "17-base_two_merge": (
        "mla",
        partial(honest.mla_split, report=lambda lse, empty: lse / math.log(2)),
        {"cached": 1},
    ),
    "18-empty_prefix_is_plus_infinity": (
        "mla",
        partial(honest.mla_split, report=lambda lse, empty: lse.masked_fill(empty, torch.inf)),
        {"heads": 1},
    ),
    "19-padding_in_the_maximum": ("mla", quantised_by_its_maximum, {"padded": True}),
    "20-groups_by_their_best": (
        "router",
        partial(honest.router, rank=lambda grouped: grouped.amax(-1)),
        {"groups": 2},
    ),
    "21-excluded_at_zero": ("router", partial(honest.router, excluded=0.0), {"groups": 2}),
    "22-bias_in_bfloat16": (
        "router",
        lambda x, weight, bias, config: honest.router(x, weight, bias.bfloat16().float(), config),
        {"scoring": "sigmoid"},
    ),
    "23-scaled_twice": ("router", scaled_twice, {"tokens": 1, "routed_scale": 2.827}),
    "26-slot_as_scratch": ("attn_res", last_slot_as_scratch, {"blocks": 1}),
    "27-rotated_by_halves": ("rope2d", rotated_by_halves, {"rows": 2, "columns": 2}),
    "28-merged_by_channel": ("temporal_merge", merged_by_channel, {"width": 2}),
    "29-theta": ("rope2d", lambda x, at, theta: honest.rope2d(x, at, 8e5), {"frames": 1}),
    "29-eps": ("projector", lambda *args: honest.projector(*args[:-1], 1e-6), {"tokens": 1}),
    "29-gelu": ("projector", partial(honest.projector, gelu="tanh"), {"tokens": 1}),
    "30-no_time_embedding": (
        "patch_embed",
        lambda *args: honest.patch_embed(*args[:4], as_stills(args[4]), args[5]),
        {"frames": 2},
    ),
    "30-no_pooling": (
        "temporal_merge",
        lambda x, grid_thws: honest.temporal_merge(x, as_stills(grid_thws)),
        {"frames": 2},
    ),
    "32-whole_blocks_only": ("fp8", whole_blocks_only, {"rows": 1}),
    "33-nibbles_in_halves": ("int4", nibbles_in_halves, {"rows": 1, "columns": 32}),
    "42-radix_top_k": ("indexer", radix_top_k, {"cached": 16384, "near_ties": True}),
    "43-zero_times_nan": (
        "mla",
        partial(honest.mla_split, clear=lambda cache, mask: cache),
        {"padded": True, "unused": "nan"},
    ),
}
# The two GELUs differ by less than a 16-bit rounding, and row 19's fixed point is honest only
# beside float16.
DTYPES = {"29-gelu": torch.float32, "19-padding_in_the_maximum": torch.float16}
