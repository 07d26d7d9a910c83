"""A `Config` as the `config.json` that Moonshot would write for it."""

from collections.abc import Iterator
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from kimi_ref.config import Config, MLAConfig, TextConfig, VisionConfig
from kimi_ref.errors import InputError
from kimi_ref.presets import RELEASES, Preset
from kimi_ref.settings import SETTINGS
from kimi_ref.weights.config.read import MOE_KEYS, parse_config
from kimi_ref.weights.formats import fp8, mxfp4

Document = dict[str, Any]

_ARCHITECTURES = {
    "kimi_vl": "KimiVLForConditionalGeneration",
    "kimi_k2": "DeepseekV3ForCausalLM",
    "kimi_k25": "KimiK25ForConditionalGeneration",
    "kimi_linear": "KimiLinearForCausalLM",
    "kimi_k3": "KimiK3ForConditionalGeneration",
    "kimi_k31": "KimiK31ForConditionalGeneration",
}


def _is_hybrid(text: TextConfig) -> bool:
    """Whether it is written with Kimi-Linear's keys, rather than DeepSeek's."""
    return bool(text.kda or (text.moe and text.moe.name == "block_sparse_moe"))


def release_like(config: Config) -> Preset:
    """The release whose format holds this config's mechanisms."""
    text, vision = config.text, config.vision
    if vision is None:
        return RELEASES["kimi-linear" if _is_hybrid(text) else "kimi-k2"]
    if _is_hybrid(text):
        return RELEASES["kimi-k3.1" if text.indexer else "kimi-k3"]
    return RELEASES["kimi-k2.5" if vision.projector_name == "mm_projector" else "kimi-vl"]


def config_document(
    config: Config, quantisation: str | None = None, dtype: str = "bfloat16"
) -> Document:
    """The inverse of `parse_config`. Named settings describe a backend, so they are not written.

    `quantisation` is "mxfp4", "int4" or "fp8", where the weights beside it are stored so.
    """
    model_type = release_like(config).model_type
    document = text = _text(config.text) | {"pad_token_id": config.pad_token_id, "dtype": dtype}
    if quantisation:
        text["quantization_config"] = _quantisation(quantisation)
    if config.vision:
        document = _identity(model_type) | {
            "dtype": dtype,
            "media_placeholder_token_id": config.media_token_id,
            "pad_token_id": config.pad_token_id,
            "text_config": text,
            "vision_config": _vision(config.vision, config.text.width),
        }
    if model_type == "kimi_linear":  # the release states both, and MLX needs them
        head_dim = config.text.width // config.text.mla.heads
        document |= {"head_dim": head_dim, "model_max_length": context_length(config.text)}
    if model_type == "kimi_k25":
        _add_transformers_keys(document, config)
    settings = {setting.field for setting in SETTINGS.values()}
    if lost := [f for f in _differences(config, parse_config(document)) if f not in settings]:
        raise InputError(f"config: a {model_type} config.json cannot express its {', '.join(lost)}")
    return document


def context_length(text: TextConfig) -> int:
    """The positions that YaRN stretches its window to; without YaRN, those of the releases."""
    if (rope := text.mla.rope) and rope.yarn:
        return round(rope.yarn.window * rope.yarn.factor)
    return 2**17 if rope else 2**20


def _add_transformers_keys(document: Document, config: Config) -> None:
    """transformers and vLLM ignore K2.5's own keys for the tower, and default to its full size."""
    vision = config.vision
    assert vision
    document["vision_config"] |= {
        "hidden_size": vision.width,
        "intermediate_size": vision.mlp_width,
        "num_attention_heads": vision.heads,
        "num_hidden_layers": vision.layers,
        "pos_emb_height": vision.table_size[0],
        "pos_emb_width": vision.table_size[1],
        "pos_emb_time": vision.max_frames,
    }
    document |= {
        "image_token_id": config.media_token_id,
        "video_token_id": config.text.vocab_size,  # as in its default, just past the vocabulary
        "projection_hidden_size": vision.width,
        "projection_layer_norm_eps": vision.projector_eps,
    }


def _differences(ours: Any, theirs: Any, path: str = "") -> Iterator[str]:
    if is_dataclass(ours) and is_dataclass(theirs):
        for name in (field.name for field in fields(ours)):
            yield from _differences(getattr(ours, name), getattr(theirs, name), f"{path}.{name}")
    elif ours != theirs:
        yield path.removeprefix(".")


def _identity(model_type: str) -> Document:
    return {
        "architectures": [_ARCHITECTURES[model_type]],
        "model_type": model_type,
        "tie_word_embeddings": False,
    }


def _text(c: TextConfig) -> Document:
    document = _identity("kimi_linear" if _is_hybrid(c) else "kimi_k2") | {
        "vocab_size": c.vocab_size,
        "bos_token_id": None,  # a library's own default may lie outside a toy vocabulary
        "eos_token_id": None,
        "hidden_size": c.width,
        "num_hidden_layers": c.layers,
        "num_nextn_predict_layers": 0,
        "intermediate_size": c.dense_width,
        "rms_norm_eps": c.norm_eps,
        "hidden_act": c.gating.kind,
        "max_position_embeddings": context_length(c),
    }
    if c.gating.kind == "situ":
        document["activation_situ_beta"] = c.gating.gate_cap
        document["activation_situ_linear_beta"] = c.gating.up_cap
    if c.block_size:
        document["attn_res_block_size"] = c.block_size
    return document | _mla(c.mla) | _kda(c) | _indexer(c) | _moe(c)


def _mla(c: MLAConfig) -> Document:
    document: Document = {
        "num_attention_heads": c.heads,
        "num_key_value_heads": c.heads,
        "attention_bias": False,
        "q_lora_rank": c.q_rank,
        "kv_lora_rank": c.kv_rank,
        "qk_nope_head_dim": c.nope_dim,
        "qk_rope_head_dim": c.rope_dim,
        "v_head_dim": c.v_dim,
        "rope_theta": c.rope.theta if c.rope else 10000.0,
        "rope_scaling": None,
    }
    if c.rope and (yarn := c.rope.yarn):
        scaling = document["rope_scaling"] = {"type": "yarn", **asdict(yarn)}
        scaling["original_max_position_embeddings"] = scaling.pop("window")
    if not c.rope:
        document["mla_use_nope"] = True
    if c.output_gate:
        document["mla_use_output_gate"] = True
    return document


def _kda(text: TextConfig) -> Document:
    hybrid = {"mla_use_nope": text.mla.rope is None, "use_grouped_topk": True}
    if (c := text.kda) is None:
        return {"linear_attn_config": None, **hybrid} if _is_hybrid(text) else {}
    linear: Document = {
        "kda_layers": [n + 1 for n in text.kda_layers],
        "full_attn_layers": [n + 1 for n in range(text.layers) if n not in text.kda_layers],
        "num_heads": c.heads,
        "head_dim": c.head_dim,
        "short_conv_kernel_size": c.conv_width,
    }
    if c.full_rank_gate or c.gate_lower_bound is not None:
        linear |= {"use_full_rank_gate": c.full_rank_gate, "gate_lower_bound": c.gate_lower_bound}
    return {"linear_attn_config": linear, **hybrid}


def _indexer(text: TextConfig) -> Document:
    if (c := text.indexer) is None:
        return {}
    sparse = {
        "dsa_layers": [n + 1 for n in text.sparse_layers],
        "index_topk": c.top_k,
        "index_num_heads": c.heads,
        "index_head_dim": c.head_dim,
        "index_rope_dim": 0,
        "index_k_norm_type": c.norm,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 1,
    }
    return {"dsa_config": sparse}


def _moe(text: TextConfig) -> Document:
    keys, layers = MOE_KEYS["block_sparse_moe" if _is_hybrid(text) else "mlp"], text.moe_layers
    if (c := text.moe) is None:
        return {keys[0]: None, "first_k_dense_replace": text.layers}
    first = layers[0] if layers else text.layers
    fitting = (
        every
        for every in range(1, text.layers + 1)
        if layers == tuple(n for n in range(first, text.layers) if n % every == 0)
    )
    every = next(fitting, text.layers)
    values = c.experts, c.top_k, c.shared_experts, c.groups, c.renormalize, c.scoring
    document = dict(zip(keys, values, strict=True)) | {
        "first_k_dense_replace": first,
        "moe_layer_freq": every,
        "moe_intermediate_size": c.expert_width,
        "routed_scaling_factor": c.routed_scale,
        "topk_group": c.top_groups,
        "topk_method": "noaux_tc",
    }
    if c.latent_width:
        document["routed_expert_hidden_size"] = c.latent_width
        document["latent_moe_use_norm"] = c.latent_norm
    return document


def _vision(c: VisionConfig, text_width: int) -> Document:
    clips = c.projector_name == "mm_projector"
    prefix = "vt_" if clips else ""
    document: Document = {
        f"{prefix}hidden_size": c.width,
        f"{prefix}num_attention_heads": c.heads,
        f"{prefix}num_hidden_layers": c.layers,
        f"{prefix}intermediate_size": c.mlp_width,
        "init_pos_emb_height": c.table_size[0],
        "init_pos_emb_width": c.table_size[1],
        "patch_size": c.patch_size,
        "merge_kernel_size": list(c.merge_size),
    }
    if not clips:
        return {"model_type": "moonvit"} | document
    document |= {
        "init_pos_emb_time": c.max_frames,
        "pos_emb_type": "divided_fixed",
        "merge_type": "sd2_tpool",
        "mm_hidden_size": c.width,
        "text_hidden_size": text_width,
        "mm_projector_type": "patchmerger" if c.projector_norm == "pre" else "patchmergerv2",
        "projector_hidden_act": "gelu",
        "projector_ln_eps": c.projector_eps,
    }
    added_by_k3 = {  # each with the value that its absence means
        "qkv_hidden_size": (c.attention_width, c.width),
        "norm_type": (c.norm, "layernorm"),
        "attn_bias": (c.attention_bias, True),
        "linear_bias": (c.mlp_bias, True),
        "patch_embed_proj_bias": (c.patch_bias, True),
        "pos_emb_interpolation_mode": (c.interpolation, "bicubic"),
    }
    if all(value == usual for value, usual in added_by_k3.values()):
        return document | {"video_attn_type": "spatial_temporal"}
    document |= {"activation_func": "gelu_pytorch_tanh", "mlp_type": "mlp2"}
    return document | {key: value for key, (value, _) in added_by_k3.items()}


def _quantisation(kind: str) -> Document:
    if kind == "fp8":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(fp8.BLOCK),
        }
    weights = {"num_bits": 4, "strategy": "group", "group_size": mxfp4.GROUP, "symmetric": True}
    weights |= (
        {"type": "int"} if kind == "int4" else {"type": "float", "scale_dtype": "torch.uint8"}
    )
    packing = "pack-quantized" if kind == "int4" else "mxfp4-pack-quantized"
    plain = "self_attn|shared_experts|routed_expert_|_res_proj|lm_head|vision_tower|mm_projector"
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"format": packing, "targets": ["Linear"], "weights": weights}
        },
        "ignore": [
            *(f"re:.*{name}.*" for name in plain.split("|")),
            r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
            r"re:.*\.gate$",
        ],
    }
