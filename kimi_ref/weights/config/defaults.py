"""What Moonshot's code takes for a key that `config.json` lacks, by the key's dotted path.

Keys whose absence only leaves a mechanism out, such as `attn_res_block_size`, are not listed. Nor
is `mla_use_nope`, on whose default that code stops.
"""

from collections.abc import Mapping
from typing import Any

from kimi_ref.config import Config

_EVERY_TEXT = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "rope_scaling.original_max_position_embeddings": 4096,
    "rope_scaling.beta_fast": 32,
    "rope_scaling.beta_slow": 1,
    "rope_scaling.mscale": 1,
    "rope_scaling.mscale_all_dim": 0,
}
_DEEPSEEK_V3 = _EVERY_TEXT | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.5,
}
_KIMI_LINEAR = _EVERY_TEXT | {
    "vocab_size": 163840,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "q_lora_rank": None,
    "linear_attn_config": None,
    "linear_attn_config.gate_lower_bound": None,
    "activation_situ_beta": None,
    "activation_situ_linear_beta": None,
    "first_k_dense_replace": 0,
    "num_experts": None,
    "num_shared_experts": 0,
    "num_expert_group": 1,
    "topk_group": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 1.0,
}
_EVERY_TOWER = {
    "patch_size": 14,
    "init_pos_emb_height": 64,
    "init_pos_emb_width": 64,
    "merge_kernel_size": [2, 2],
}
_SIZES = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_attention_heads": 16,
    "num_hidden_layers": 27,
}
_K25_TOWER = {
    **_EVERY_TOWER,
    **{f"vt_{key}": size for key, size in _SIZES.items()},
    "init_pos_emb_time": 4,
    "mm_projector_type": "patchmerger",
    "projector_ln_eps": 1e-5,
}
_K3_TOWER = _K25_TOWER | {
    "vt_hidden_size": 1024,
    "vt_intermediate_size": 4096,
    "vt_num_attention_heads": 12,
    "qkv_hidden_size": 1536,
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "pos_emb_interpolation_mode": "bilinear",
    **dict.fromkeys(("attn_bias", "linear_bias", "patch_embed_proj_bias"), False),
}


def moonshot_defaults(document: Mapping[str, Any], released: Config) -> dict[str, Any]:
    text = _KIMI_LINEAR if released.text.kda else _DEEPSEEK_V3
    if not released.vision:
        return text
    stated = document.get("vision_config") or {}
    # `write_checkpoint` may put K2.5's tower before K3's text, in K2.5's keys.
    as_k25 = "video_attn_type" in stated and "norm_type" not in stated
    tower = _K3_TOWER if released.vision.norm == "rmsnorm" and not as_k25 else _K25_TOWER
    if released.vision.max_frames == 1:
        tower = {**_EVERY_TOWER, **_SIZES}
    return {
        "media_placeholder_token_id": 163605,
        "pad_token_id": 0,
        **{f"text_config.{key}": value for key, value in text.items()},
        **{f"vision_config.{key}": value for key, value in tower.items()},
    }
