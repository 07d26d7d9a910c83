"""A released `config.json` to a `Config`. No library default stands in for a missing number."""

import math
from collections.abc import Mapping
from typing import Any

from kimi_ref.config import (
    Config,
    GatingConfig,
    IndexerConfig,
    KDAConfig,
    MLAConfig,
    MoEConfig,
    RopeConfig,
    TextConfig,
    VisionConfig,
    YarnConfig,
)
from kimi_ref.limits import check_limit
from kimi_ref.presets import RELEASES, Preset
from kimi_ref.weights.fields import REQUIRED, Fields

# Experts, chosen, shared, groups, renormalising and scoring, by the name of the MoE module.
MOE_KEYS = {
    "mlp": (
        "n_routed_experts",
        "num_experts_per_tok",
        "n_shared_experts",
        "n_group",
        "norm_topk_prob",
        "scoring_func",
    ),
    "block_sparse_moe": (
        "num_experts",
        "num_experts_per_token",
        "num_shared_experts",
        "num_expert_group",
        "moe_renormalize",
        "moe_router_activation_func",
    ),
}


def release_of(document: Mapping[str, Any], where: str = "config.json") -> Preset:
    by_type = {preset.model_type: preset for preset in RELEASES.values()}
    by_type["deepseek_v3"] = RELEASES["kimi-k2"]
    return by_type[Fields(document, f"{where}: ").one_of("model_type", *by_type)]


def parse_config(document: Mapping[str, Any], where: str = "config.json") -> Config:
    released, top = release_of(document, where).config, Fields(document, f"{where}: ")
    top.one_of("tie_word_embeddings", False, default=False)
    if released.vision is None:
        return Config(text=_text(top, released.text))
    text = _text(top.section("text_config"), released.text)
    pads = released.zero_pad_embeddings and not top.is_null("pad_token_id")
    return Config(
        text=text,
        vision=_vision(top.section("vision_config"), released.vision, text.width),
        media_token_id=top.count("media_placeholder_token_id", of="vocabulary entries", least=0),
        pad_token_id=top.count("pad_token_id", of="vocabulary entries", least=0) if pads else None,
        zero_pad_embeddings=pads,
    )


def _text(f: Fields, released: TextConfig) -> TextConfig:
    f.one_of("tie_word_embeddings", False, default=False)
    layers, eps = f.count("num_hidden_layers", of="layers"), f.number("rms_norm_eps")
    kda, kda_layers = _kda(f, layers, eps, released.kda) if released.kda else (None, ())
    mla = _mla(
        f,
        hybrid=released.kda is not None,
        yarn_expected=bool(released.mla.rope and released.mla.rope.yarn),
    )
    indexer, sparse_layers = None, ()  # type: IndexerConfig | None, tuple[int, ...]
    if released.indexer or not f.is_null("dsa_config", None):
        indexer, sparse_layers = _indexer(f.section("dsa_config"), layers, kda_layers, eps)
    moe = _moe(f, "block_sparse_moe" if released.kda else "mlp", eps)
    moe_layers: tuple[int, ...] = ()
    if moe:
        first, every = f.count("first_k_dense_replace", least=0), f.count("moe_layer_freq", 1)
        moe_layers = tuple(n for n in range(first, layers) if n % every == 0)
        check_limit(f.where.rstrip(":. "), moe.experts * len(moe_layers), "experts in all layers")
    plain = f.is_null("attn_res_block_size", None)
    return TextConfig(
        vocab_size=f.count("vocab_size", of="vocabulary entries"),
        width=f.count("hidden_size"),
        layers=layers,
        dense_width=f.count("intermediate_size"),
        norm_eps=eps,
        gating=_gating(f),
        mla=mla,
        kda=kda,
        kda_layers=kda_layers,
        indexer=indexer,
        sparse_layers=sparse_layers,
        moe=moe,
        moe_layers=moe_layers,
        block_size=None if plain else f.count("attn_res_block_size"),
    )


def _gating(f: Fields) -> GatingConfig:
    if f.one_of("hidden_act", "silu", "situ") == "silu":
        return GatingConfig()
    gate, up = "activation_situ_beta", "activation_situ_linear_beta"
    return GatingConfig(
        kind="situ",
        gate_cap=1.0 if f.is_null(gate) else f.number(gate),
        up_cap=None if f.is_null(up) else f.number(up),
    )


def _mla(f: Fields, hybrid: bool, yarn_expected: bool) -> MLAConfig:
    heads, rope_dim = f.count("num_attention_heads"), f.count("qk_rope_head_dim", least=0)
    f.one_of("num_key_value_heads", heads, None, default=None)
    f.one_of("attention_bias", False, default=False)
    rope = None
    if not f.flag("mla_use_nope", REQUIRED if hybrid else False):
        if rope_dim % 2:
            f.refuse("qk_rope_head_dim", f"channels turn in pairs, so {rope_dim} must be even")
        scaled = not f.is_null("rope_scaling", REQUIRED if yarn_expected else None)
        yarn = _yarn(f.section("rope_scaling")) if scaled else None
        rope = RopeConfig(theta=f.number("rope_theta", above=1), yarn=yarn)
    return MLAConfig(
        heads=heads,
        q_rank=None if f.is_null("q_lora_rank") else f.count("q_lora_rank"),
        kv_rank=f.count("kv_lora_rank"),
        nope_dim=f.count("qk_nope_head_dim"),
        rope_dim=rope_dim,
        v_dim=f.count("v_head_dim"),
        rope=rope,
        output_gate=f.flag("mla_use_output_gate", False),
    )


def _yarn(f: Fields) -> YarnConfig:
    f.one_of("rope_type" if "rope_type" in f.values else "type", "yarn")
    return YarnConfig(
        factor=f.number("factor"),
        window=f.count("original_max_position_embeddings", of="tokens"),
        beta_fast=f.number("beta_fast", YarnConfig.beta_fast),
        beta_slow=f.number("beta_slow", YarnConfig.beta_slow),
        mscale=f.number("mscale", YarnConfig.mscale, above=-math.inf),
        mscale_all_dim=f.number("mscale_all_dim", YarnConfig.mscale_all_dim, above=-math.inf),
    )


def _kda(
    text: Fields, layers: int, eps: float, released: KDAConfig
) -> tuple[KDAConfig, tuple[int, ...]]:
    f = text.section("linear_attn_config")
    linear, full = f.counts("kda_layers"), f.counts("full_attn_layers")
    # Entries past the end are what cutting `num_hidden_layers` down leaves behind.
    if sorted(n for n in linear + full if n <= layers) != list(range(1, layers + 1)):
        f.refuse("kda_layers", f"with full_attn_layers, must hold each of 1 to {layers} once")
    full_rank = f.flag("use_full_rank_gate", False)
    # No tensor shows which decay is meant, so K3's kind of KDA must say: a bound, or null.
    must_say = full_rank and released.gate_lower_bound is not None
    bound = None
    if not f.is_null("gate_lower_bound", REQUIRED if must_say else None):
        bound = f.number("gate_lower_bound", above=-math.inf)
        if bound >= 0:
            f.refuse("gate_lower_bound", f"a bound on a log-decay is negative, not {bound}")
    config = KDAConfig(
        heads=f.count("num_heads"),
        head_dim=f.count("head_dim"),
        conv_width=f.count("short_conv_kernel_size"),
        gate_lower_bound=bound,
        full_rank_gate=full_rank,
        norm_eps=eps,
    )
    return config, tuple(sorted(n - 1 for n in linear if n <= layers))


def _indexer(
    f: Fields, layers: int, kda_layers: tuple[int, ...], eps: float
) -> tuple[IndexerConfig, tuple[int, ...]]:
    f.one_of("index_rope_dim", 0)
    f.one_of("index_topk_freq", 1)
    f.count("index_skip_topk_offset", least=0)
    sparse = tuple(sorted({n - 1 for n in f.counts("dsa_layers") if n <= layers}))
    if set(sparse) & set(kda_layers):
        f.refuse("dsa_layers", "names a KDA layer; these numbers count from 1")
    config = IndexerConfig(
        heads=f.count("index_num_heads"),
        head_dim=f.count("index_head_dim"),
        top_k=f.count("index_topk", of="tokens"),
        norm=f.one_of("index_k_norm_type", "layernorm", "rmsnorm"),
        norm_eps=eps,
    )
    return config, sparse


def _moe(f: Fields, name: Any, eps: float) -> MoEConfig | None:
    experts, chosen, shared, groups, renormalize, scoring = MOE_KEYS[name]
    if f.is_null(experts):
        return None
    f.one_of("topk_method", "noaux_tc", default="noaux_tc")
    latent = not f.is_null("routed_expert_hidden_size", None)
    c = MoEConfig(
        experts=f.count(experts, of="experts"),
        top_k=f.count(chosen, of="experts"),
        expert_width=f.count("moe_intermediate_size"),
        shared_experts=0 if f.is_null(shared) else f.count(shared, of="experts", least=0),
        scoring=f.one_of(scoring, "sigmoid", "softmax"),
        renormalize=f.flag(renormalize),
        routed_scale=f.number("routed_scaling_factor"),
        groups=1 if f.is_null(groups) else f.count(groups),
        top_groups=1 if f.is_null("topk_group") else f.count("topk_group"),
        latent_width=f.count("routed_expert_hidden_size") if latent else None,
        latent_norm=latent and f.flag("latent_moe_use_norm", False),
        norm_eps=eps,
        name=name,
    )
    if c.experts % c.groups or c.top_groups > c.groups:
        f.refuse(
            groups, f"cannot choose {c.top_groups} of {c.groups} groups of {c.experts} experts"
        )
    if c.top_k > (eligible := c.experts // c.groups * c.top_groups):
        f.refuse(chosen, f"cannot choose {c.top_k} of {eligible} eligible experts")
    return c


def _vision(f: Fields, released: VisionConfig, text_width: int) -> VisionConfig:
    clips = released.max_frames > 1
    prefix = "vt_" if clips else ""
    width, heads = f.count(f"{prefix}hidden_size"), f.count(f"{prefix}num_attention_heads")
    attention_width = width if f.is_null("qkv_hidden_size", None) else f.count("qkv_hidden_size")
    if attention_width % (4 * heads) or width % 2:
        f.refuse(
            f"{prefix}num_attention_heads",
            f"2D RoPE needs a head width that is a multiple of 4, not {attention_width} / {heads}",
        )
    for key, only in {
        "merge_type": "sd2_tpool",
        "pos_emb_type": "divided_fixed",
        "video_attn_type": "spatial_temporal",
        "mlp_type": "mlp2",
        "activation_func": "gelu_pytorch_tanh",
        "projector_hidden_act": "gelu",
        "mm_hidden_size": width,
        "text_hidden_size": text_width,
    }.items():
        f.one_of(key, only, None, default=only)
    if len(merge := f.counts("merge_kernel_size")) != 2:
        f.refuse("merge_kernel_size", f"expected two numbers, got {list(merge)}")
    rms = f.one_of("norm_type", "layernorm", "rmsnorm", default="layernorm") == "rmsnorm"
    projector = f.one_of(
        "mm_projector_type",
        "patchmerger",
        "patchmergerv2",
        default=REQUIRED if clips else "patchmerger",
    )
    # No tensor shows how the table is resampled, so K3's kind of tower must say.
    resampling = REQUIRED if rms and released.norm == "rmsnorm" else "bicubic"
    return VisionConfig(
        width=width,
        attention_width=attention_width,
        heads=heads,
        layers=f.count(f"{prefix}num_hidden_layers", of="layers"),
        mlp_width=f.count(f"{prefix}intermediate_size"),
        table_size=(f.count("init_pos_emb_height"), f.count("init_pos_emb_width")),
        interpolation=f.one_of(
            "pos_emb_interpolation_mode", "bicubic", "bilinear", default=resampling
        ),
        patch_size=f.count("patch_size"),
        max_frames=f.count("init_pos_emb_time", of="layers") if clips else 1,
        merge_size=(merge[0], merge[1]),
        norm="rmsnorm" if rms else "layernorm",
        norm_eps=2**-23 if rms else 1e-5,
        patch_bias=f.flag("patch_embed_proj_bias", True),
        attention_bias=f.flag("attn_bias", True),
        mlp_bias=f.flag("linear_bias", True),
        projector_name=released.projector_name,
        projector_norm="pre" if projector == "patchmerger" else "post",
        projector_bias=projector == "patchmerger",
        projector_eps=f.number("projector_ln_eps", REQUIRED if clips else 1e-5),
    )
