"""The family's maths once more, in loops over tokens and heads, with none of the model's code.

It covers what no recording does: Kimi-VL, K3.1, grouped and softmax routing, no query latent.
`w` maps each parameter's name to its value, and one sequence is [T, D].
"""

import math

import torch
import torch.nn.functional as F


def under(w, prefix):
    return {name.removeprefix(prefix): x for name, x in w.items() if name.startswith(prefix)}


def linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def norm(w, name, x, eps):
    """A LayerNorm where there is a bias, otherwise an RMS norm."""
    if f"{name}.bias" in w:
        x = x - x.mean(-1, keepdim=True)
    scaled = x / ((x * x).mean(-1, keepdim=True) + eps).sqrt()
    return scaled * w[f"{name}.weight"] + w.get(f"{name}.bias", 0)


def turn(x, angles):
    pairs = torch.complex(x[..., 0::2], x[..., 1::2])
    return torch.view_as_real(pairs * torch.exp(1j * x.new_tensor(angles))).flatten(-2)


def item_features(w, c, patches, t, h, width):
    """One image or clip, through the tower and the projector."""
    tower, d = under(w, "vision_tower."), c.attention_width // c.heads
    x = F.conv2d(patches, tower["patch_embed.proj.weight"], tower.get("patch_embed.proj.bias"))
    table = tower["patch_embed.pos_emb.weight"].permute(2, 0, 1)[None]
    x = x.view(t, h * width, -1)
    x = x + F.interpolate(table, (h, width), mode=c.interpolation)[0].flatten(1).T
    for frame in range(t if t > 1 else 0):
        angles = x.new_tensor([frame * 1e4 ** (-2 * i / c.width) for i in range(c.width // 2)])
        x[frame] += torch.cat([angles.sin(), angles.cos()])
    x = x.flatten(0, 1)
    angles = [
        [[along * 1e4 ** (-4 * i / d) for i in range(d // 4) for along in (column, row)]]
        for row in range(h)
        for column in range(width)
    ] * t
    for n in range(c.layers):
        b = under(tower, f"encoder.blocks.{n}.")
        qkv = linear(b, "wqkv", norm(b, "norm0", x, c.norm_eps)).view(len(x), 3, c.heads, d)
        q, k, v = turn(qkv[:, 0], angles), turn(qkv[:, 1], angles), qkv[:, 2]
        heads = [(q[:, i] @ k[:, i].T / d**0.5).softmax(1) @ v[:, i] for i in range(c.heads)]
        x = x + linear(b, "wo", torch.cat(heads, 1))
        hidden = linear(b, "mlp.fc0", norm(b, "norm1", x, c.norm_eps))
        x = x + linear(b, "mlp.fc1", F.gelu(hidden, approximate="tanh"))
    x = norm(tower, "encoder.final_layernorm", x, c.norm_eps).view(t, h, width, -1).mean(0)
    p = under(w, f"{c.projector_name}.")
    if "pre_norm.weight" in p:
        x = norm(p, "pre_norm", x, c.projector_eps)
    blocks = [x[r : r + 2, s : s + 2].flatten() for r in range(0, h, 2) for s in range(0, width, 2)]
    first, second = ("proj.0", "proj.2") if "proj.0.weight" in p else ("linear_1", "linear_2")
    x = linear(p, second, F.gelu(linear(p, first, torch.stack(blocks))))
    return norm(p, "post_norm", x, c.projector_eps) if "post_norm.weight" in p else x


def yarn(rope, r):
    """The frequencies, the factor on cos and sin, and the factor on the softmax scale."""
    plain = [rope.theta ** (-2 * i / r) for i in range(r // 2)]
    if (y := rope.yarn) is None:
        return plain, 1, 1

    def pair(turns):
        return r * math.log(y.window / (2 * math.pi * turns)) / (2 * math.log(rope.theta))

    def m(u):
        return 1 + 0.1 * u * math.log(y.factor) if y.factor > 1 else 1

    lo, hi = max(math.floor(pair(y.beta_fast)), 0), min(math.ceil(pair(y.beta_slow)), r - 1)
    hi += 0.001 * (lo == hi)
    ramp = [min(max((i - lo) / (hi - lo), 0), 1) for i in range(r // 2)]
    stretched = [f * (1 - a + a / y.factor) for f, a in zip(plain, ramp, strict=True)]
    return stretched, m(y.mscale) / m(y.mscale_all_dim), m(y.mscale_all_dim) ** 2


def indexed_keys(w, c, x, q_latent):
    """For each query, the keys that K3.1 keeps."""
    q = linear(w, "wq_b", q_latent).view(len(x), c.heads, c.head_dim)
    k, shares = norm(w, "k_norm", linear(w, "wk", x), c.norm_eps), linear(w, "weights_proj", x)
    for t in range(len(x)):
        scores = (shares[t] @ (q[t] @ k[: t + 1].T).clamp(min=0)).tolist()
        yield sorted(range(t + 1), key=scores.__getitem__, reverse=True)[: c.top_k]


def mla(w, c, x, indexer=None):
    if c.q_rank is None:
        q = linear(w, "q_proj", x)
    else:
        q_latent = norm(w, "q_a_layernorm", linear(w, "q_a_proj", x), c.latent_eps)
        q = linear(w, "q_b_proj", q_latent)
    q_nope, q_rope = q.view(len(x), c.heads, -1).split([c.nope_dim, c.rope_dim], -1)
    latent, shared = linear(w, "kv_a_proj_with_mqa", x).split([c.kv_rank, c.rope_dim], -1)
    kv = linear(w, "kv_b_proj", norm(w, "kv_a_layernorm", latent, c.latent_eps))
    k, v = kv.view(len(x), c.heads, -1).split([c.nope_dim, c.v_dim], -1)
    scale = (c.nope_dim + c.rope_dim) ** -0.5
    if c.rope:
        frequencies, gain, sharper = yarn(c.rope, c.rope_dim)
        angles = [[t * f for f in frequencies] for t in range(len(x))]
        q_rope = gain * turn(q_rope.transpose(0, 1), angles).transpose(0, 1)
        shared, scale = gain * turn(shared, angles), scale * sharper
    seen = [list(range(t + 1)) for t in range(len(x))]
    if indexer:
        seen = indexed_keys(under(w, "indexer."), indexer, x, q_latent)
    rows = []
    for t, keys in enumerate(seen):
        scores = (k[keys] * q_nope[t]).sum(-1) + shared[keys] @ q_rope[t].T  # [keys, heads]
        rows.append(((scores * scale).softmax(0)[..., None] * v[keys]).sum(0).flatten())
    out = torch.stack(rows)
    return linear(w, "o_proj", out * linear(w, "g_proj", x).sigmoid() if c.output_gate else out)


def kda(w, c, x):
    def convolved(name):
        line = F.pad(linear(w, f"{name}_proj", x).T, (c.conv_width - 1, 0))
        out = F.conv1d(line, w[f"{name}_conv1d.weight"], groups=len(line))
        return F.silu(out).T.reshape(len(x), c.heads, -1)

    q, k, v = map(convolved, "qkv")
    q, k = (u / ((u * u).sum(-1, keepdim=True) + c.l2_eps).sqrt() for u in (q, k))
    beta, rate = linear(w, "b_proj", x).sigmoid(), w["A_log"].exp()[:, None]
    z = (linear(w, "f_b_proj", linear(w, "f_a_proj", x)) + w["dt_bias"]).view(q.shape)
    bound = c.gate_lower_bound
    g = -rate * z.exp().log1p() if bound is None else bound * (rate * z).sigmoid()
    out = torch.zeros_like(v)
    for h in range(c.heads):
        state = x.new_zeros(c.head_dim, c.head_dim)
        for t in range(len(x)):
            state = g[t, h].exp().diag() @ state
            state = state + beta[t, h] * k[t, h].outer(v[t, h] - state.T @ k[t, h])
            out[t, h] = state.T @ q[t, h] / c.head_dim**0.5
    if c.full_rank_gate:
        gate = linear(w, "g_proj", x)
    else:
        gate = linear(w, "g_b_proj", linear(w, "g_a_proj", x))
    return linear(w, "o_proj", norm(w, "o_norm", out, c.norm_eps).flatten(1) * gate.sigmoid())


def gated(c, x, gate, up, down):
    a, u = x @ gate.T, x @ up.T
    if c.kind == "silu":
        return (a * a.sigmoid() * u) @ down.T
    capped = u if c.up_cap is None else c.up_cap * (u / c.up_cap).tanh()
    return (c.gate_cap * (a / c.gate_cap).tanh() * a.sigmoid() * capped) @ down.T


def mlp(w, c, x):
    return gated(c, x, *(w[f"{name}_proj.weight"] for name in ("gate", "up", "down")))


def moe_token(w, c, gating, x):
    logits = linear(w, "gate", x)
    scores = logits.sigmoid() if c.scoring == "sigmoid" else logits.softmax(0)
    biased, size = (scores + w["gate.e_score_correction_bias"]).tolist(), c.experts // c.groups
    groups = [range(first, first + size) for first in range(0, c.experts, size)]
    groups.sort(key=lambda group: -sum(sorted(biased[e] for e in group)[-2:]))
    eligible = [e for group in groups[: c.top_groups] for e in group]
    chosen = sorted(eligible, key=lambda e: -biased[e])[: c.top_k]
    total = scores[chosen].sum() + 1e-20 if c.renormalize and c.top_k > 1 else 1
    inner, out = linear(w, "routed_expert_down_proj", x) if c.latent_width else x, 0
    for e in chosen:
        matrices = (w[f"experts.{name}_proj"][e] for name in ("gate", "up", "down"))
        out = out + c.routed_scale * scores[e] / total * gated(gating, inner, *matrices)
    if c.latent_width:
        out = norm(w, "routed_expert_norm", out, c.norm_eps) if c.latent_norm else out
        out = linear(w, "routed_expert_up_proj", out)
    return out + mlp(under(w, "shared_experts."), gating, x) if c.shared_experts else out


def text_logits(w, c, x):
    stack = []

    def mix(w, name):
        if c.block_size is None:
            return x
        entries = torch.stack([*stack, x])
        scores = linear(w, f"{name}_res_proj", norm(w, f"{name}_res_norm", entries, c.norm_eps))
        return (scores.softmax(0) * entries).sum(0)

    for n in range(c.layers):
        layer = under(w, f"model.layers.{n}.")
        h = norm(layer, "input_layernorm", mix(layer, "self_attention"), c.norm_eps)
        if c.block_size and n % c.block_size == 0:
            stack.append(x)
            x = 0
        attention, indexer = under(layer, "self_attn."), n in c.sparse_layers and c.indexer
        x = x + (
            kda(attention, c.kda, h) if n in c.kda_layers else mla(attention, c.mla, h, indexer)
        )
        h = norm(layer, "post_attention_layernorm", mix(layer, "mlp"), c.norm_eps)
        if n in c.moe_layers:
            experts = under(layer, f"{c.moe.name}.")
            x = x + torch.stack([moe_token(experts, c.moe, c.gating, token) for token in h])
        else:
            x = x + mlp(under(layer, "mlp."), c.gating, h)
    last = under(w, "model.")
    return linear(w, "lm_head", norm(last, "norm", mix(last, "output_attn"), c.norm_eps))


def logits(model, ids, pixel_values=None, grid_thws=None):
    """ids [T], with one placeholder for each item."""
    w, c, items = model.state_dict(), model.config, []
    if grid_thws is not None:
        pixels = pixel_values.split(grid_thws.prod(1).tolist())
        pairs = zip(pixels, grid_thws.tolist(), strict=True)
        items = [item_features(w, c.vision, patches, *grid) for patches, grid in pairs]
    text = under(w, "language_model.") or w
    table = text["model.embed_tokens.weight"]
    rows = [items.pop(0) if i == c.media_token_id else table[i][None] for i in ids.tolist()]
    return text_logits(text, c.text, torch.cat(rows))
