"""A released `config.json` to a `Config`."""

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
    YarnConfig,
)
from kimi_ref.presets import RELEASES, Preset
from kimi_ref.weights.config.defaults import moonshot_defaults
from kimi_ref.weights.config.fields import REQUIRED, Fields
from kimi_ref.weights.config.transformers import released_keys
from kimi_ref.weights.config.vision import parse_vision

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


def is_tied(document: Mapping[str, Any]) -> bool:
    """Whether the embedding is also the head, unless a head is stored."""
    text = document.get("text_config")
    return bool(document.get("tie_word_embeddings")) or (isinstance(text, dict) and is_tied(text))


def count_draft_layers(document: Mapping[str, Any], where: str = "config.json") -> int:
    """Layers that predict further tokens, which a checkpoint stores after the model's own."""
    f = Fields(document, f"{where}: ")
    f, key = (
        f.section("text_config") if f.get("text_config", None) else f,
        "num_nextn_predict_layers",
    )
    return 0 if f.is_null(key, None) else f.count(key, of="layers", least=0)


def parse_config(document: Mapping[str, Any], where: str = "config.json") -> Config:
    return parse_with_defaults(document, where)[0]


def parse_with_defaults(document: Mapping[str, Any], where: str) -> tuple[Config, dict[str, Any]]:
    """The config, and each absent key for which Moonshot's default was taken."""
    released = release_of(document, where).config
    values = released_keys(Fields(document, f"{where}: "))
    top = Fields(values, f"{where}: ", moonshot_defaults(values, released))
    return _config(top, released), top.taken


def _config(top: Fields, released: Config) -> Config:
    if released.vision is None:
        return Config(text=_text(top, released.text))
    text = _text(top.section("text_config"), released.text)
    pads = released.zero_pad_embeddings and not top.is_null("pad_token_id")
    return Config(
        text=text,
        vision=parse_vision(top.section("vision_config"), released.vision),
        media_token_id=top.count("media_placeholder_token_id", of="vocabulary entries", least=0),
        pad_token_id=top.count("pad_token_id", of="vocabulary entries", least=0) if pads else None,
        zero_pad_embeddings=pads,
    )


def _text(f: Fields, released: TextConfig) -> TextConfig:
    layers, eps = f.count("num_hidden_layers", of="layers"), f.number("rms_norm_eps")
    kda, kda_layers = None, ()  # type: KDAConfig | None, tuple[int, ...]
    if released.kda and not f.is_null("linear_attn_config"):
        kda, kda_layers = _kda(f, layers, eps)
    mla = _mla(f, hybrid=released.kda is not None)
    indexer, sparse_layers = None, ()  # type: IndexerConfig | None, tuple[int, ...]
    if released.indexer or not f.is_null("dsa_config", None):
        indexer, sparse_layers = _indexer(f.section("dsa_config"), layers, kda_layers, eps)
    moe = _moe(f, "block_sparse_moe" if released.kda else "mlp", eps)
    moe_layers = _moe_layers(f, layers, moe) if moe else ()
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


def _moe_layers(f: Fields, layers: int, moe: MoEConfig) -> tuple[int, ...]:
    if f.is_null("mlp_layer_types", None):
        first, every = f.count("first_k_dense_replace", least=0), f.count("moe_layer_freq", 1)
        chosen = tuple(n for n in range(first, layers) if n % every == 0)
    else:
        kinds = f.kinds("mlp_layer_types", layers, "dense", "sparse")
        chosen = tuple(n for n, kind in enumerate(kinds) if kind == "sparse")
    f.limit(MOE_KEYS[moe.name][0], moe.experts * len(chosen), "experts in all layers")
    return chosen


def _gating(f: Fields) -> GatingConfig:
    if f.one_of("hidden_act", "silu", "situ") == "silu":
        return GatingConfig()
    gate, up = "activation_situ_beta", "activation_situ_linear_beta"
    return GatingConfig(
        kind="situ",
        gate_cap=1.0 if f.is_null(gate) else f.number(gate),
        up_cap=None if f.is_null(up) else f.number(up),
    )


def _mla(f: Fields, hybrid: bool) -> MLAConfig:
    heads, rope_dim = f.count("num_attention_heads"), f.count("qk_rope_head_dim", least=0)
    f.one_of("attention_bias", False, None, default=False)
    rope = None
    if not f.flag("mla_use_nope", REQUIRED if hybrid else False):
        if rope_dim % 2:
            f.refuse("qk_rope_head_dim", f"channels turn in pairs, so {rope_dim} must be even")
        f.one_of("rope_interleave", True, default=True)
        yarn = None if f.is_null("rope_scaling") else _yarn(f.section("rope_scaling"))
        rope = RopeConfig(theta=f.number("rope_theta", above=1), yarn=yarn)
    c = MLAConfig(
        heads=heads,
        q_rank=None if f.is_null("q_lora_rank") else f.count("q_lora_rank"),
        kv_rank=f.count("kv_lora_rank"),
        nope_dim=f.count("qk_nope_head_dim"),
        rope_dim=rope_dim,
        v_dim=f.count("v_head_dim"),
        rope=rope,
        output_gate=f.flag("mla_use_output_gate", False),
    )
    f.limit("num_attention_heads", heads * (c.nope_dim + c.rope_dim + c.v_dim))
    return c


def _yarn(f: Fields) -> YarnConfig | None:
    f.one_of("partial_rotary_factor", 1, default=1)
    kinds = [key for key in ("type", "rope_type") if key in f.values] or ["type"]
    if {f.one_of(key, "yarn", "default") for key in kinds} == {"default"}:
        return None
    f.one_of("attention_factor", None, default=None)
    f.one_of("truncate", True, default=True)
    return YarnConfig(
        factor=f.number("factor"),
        window=f.count("original_max_position_embeddings", of="tokens"),
        beta_fast=f.number("beta_fast"),
        beta_slow=f.number("beta_slow"),
        mscale=f.number("mscale", above=-math.inf),
        mscale_all_dim=f.number("mscale_all_dim", above=-math.inf),
    )


def _kda(text: Fields, layers: int, eps: float) -> tuple[KDAConfig, tuple[int, ...]]:
    f = text.section("linear_attn_config")
    linear, full = f.counts("kda_layers"), f.counts("full_attn_layers")
    # Entries past the end are what cutting `num_hidden_layers` down leaves behind.
    if sorted(n for n in linear + full if n <= layers) != list(range(1, layers + 1)):
        f.refuse("kda_layers", f"with full_attn_layers, must hold each of 1 to {layers} once")
    full_rank = f.flag("use_full_rank_gate", False)
    bound = None
    # Only beside K3's gate is an absent bound worth reporting as a default.
    if (full_rank or "gate_lower_bound" in f.values) and not f.is_null("gate_lower_bound"):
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
    f.limit("num_heads", config.heads * config.head_dim)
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
    f.limit("index_num_heads", config.heads * config.head_dim)
    return config, sparse


def _moe(f: Fields, name: Any, eps: float) -> MoEConfig | None:
    experts, chosen, shared, groups, renormalize, scoring = MOE_KEYS[name]
    if f.is_null(experts):
        return None
    if name == "mlp":  # Kimi-Linear's and K3's code has no other method, and never reads this
        f.one_of("topk_method", "noaux_tc", default="noaux_tc")
    group_count = 1 if f.is_null(groups) else f.count(groups)
    latent = not f.is_null("routed_expert_hidden_size", None)
    c = MoEConfig(
        experts=f.count(experts, of="experts"),
        top_k=f.count(chosen, of="experts"),
        expert_width=f.count("moe_intermediate_size"),
        shared_experts=0 if f.is_null(shared) else f.count(shared, of="experts", least=0),
        scoring=f.one_of(scoring, "sigmoid", "softmax"),
        renormalize=f.flag(renormalize),
        routed_scale=f.number("routed_scaling_factor"),
        groups=group_count,
        top_groups=f.count("topk_group") if group_count > 1 else 1,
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
    f.limit(shared, c.shared_experts * c.expert_width)
    return c
