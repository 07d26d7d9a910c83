"""The settings in which a conversion differs from its source, where that changes the maths.

An engine takes its maths from the converted config, so right weights are not enough.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch

from kimi_ref.config import Config, MLAConfig, TextConfig
from kimi_ref.errors import InputError
from kimi_ref.media import MediaConfig
from kimi_ref.text.mla import softmax_scale
from kimi_ref.text.rope import rope_table
from kimi_ref.weights.config.read import MOE_KEYS
from kimi_ref.weights.part import Part, format_ranges

# Fields that choose a spelling or a form of the same maths, or that follow from another.
_IDLE = ("name", "projector_name", "absorbed", "definitions", "zero_pad_embeddings")
_MOE_FIELDS = ("experts", "top_k", "shared_experts", "groups", "renormalize", "scoring")
_KEYS = {  # of Moonshot's files, by the end of a field's path; the longest match wins
    "text.width": "hidden_size",
    "text.layers": "num_hidden_layers",
    "dense_width": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "gating.kind": "hidden_act",
    "gate_cap": "activation_situ_beta",
    "up_cap": "activation_situ_linear_beta",
    "mla.heads": "num_attention_heads",
    "q_rank": "q_lora_rank",
    "kv_rank": "kv_lora_rank",
    "nope_dim": "qk_nope_head_dim",
    "rope_dim": "qk_rope_head_dim",
    "v_dim": "v_head_dim",
    "rope": "RoPE (mla_use_nope)",
    "theta": "rope_theta",
    "yarn": "rope_scaling",
    "window": "rope_scaling.original_max_position_embeddings",
    **{x: f"rope_scaling.{x}" for x in ("factor", "beta_fast", "beta_slow", "mscale")},
    "mscale_all_dim": "rope_scaling.mscale_all_dim",
    "output_gate": "mla_use_output_gate",
    "kda": "linear_attn_config",
    "kda.heads": "linear_attn_config.num_heads",
    "kda.head_dim": "linear_attn_config.head_dim",
    "conv_width": "short_conv_kernel_size",
    "full_rank_gate": "use_full_rank_gate",
    "indexer": "dsa_config",
    "indexer.heads": "index_num_heads",
    "indexer.head_dim": "index_head_dim",
    "indexer.top_k": "index_topk",
    "indexer.norm": "index_k_norm_type",
    "sparse_layers": "dsa_layers",
    "expert_width": "moe_intermediate_size",
    "routed_scale": "routed_scaling_factor",
    "top_groups": "topk_group",
    "latent_width": "routed_expert_hidden_size",
    "latent_norm": "latent_moe_use_norm",
    "moe_layers": "MoE (first_k_dense_replace, moe_layer_freq)",
    "block_size": "attn_res_block_size",
    "media_token_id": "media_placeholder_token_id",
    "vision": "vision_config",
    **{
        f"vision.{field}": f"vision_config.{key}"
        for field, key in {
            "width": "vt_hidden_size",
            "attention_width": "qkv_hidden_size",
            "heads": "vt_num_attention_heads",
            "layers": "vt_num_hidden_layers",
            "mlp_width": "vt_intermediate_size",
            "table_size": "init_pos_emb_height, init_pos_emb_width",
            "interpolation": "pos_emb_interpolation_mode",
            "patch_size": "patch_size",
            "max_frames": "init_pos_emb_time",
            "merge_size": "merge_kernel_size",
            "rope_theta": "rope_parameters.rope_theta",
            "norm": "norm_type",
            "norm_eps": "norm_type's eps",
            "patch_bias": "patch_embed_proj_bias",
            "attention_bias": "attn_bias",
            "mlp_bias": "linear_bias",
            "projector_norm": "mm_projector_type's norm",
            "projector_bias": "mm_projector_type's bias",
            "projector_eps": "projector_ln_eps",
        }.items()
    },
    "image_patches": "in_patch_limit",
    "side_patches": "patch_limit_on_one_side",
    "merge_size": "merge_kernel_size",
    "mean": "image_mean",
    "std": "image_std",
    "to_rgb": "transparent_bg_fill_stage",
    "background": "transparent_bg_config",
    **{x: f"transparent_bg_config's {x} level" for x in ("first", "second")},
    "square": "chessboard_square_size",
    "frame_patches": "in_patch_limit_each_frame",
    "chunk_frames": "temporal_merge_kernel_size",
    "total_patches": "in_patch_limit_video",
    "max_frames": "max_num_frames_each_video",
}


def _shown(path: str, value: Any) -> str:
    if is_dataclass(value):
        return "set"
    if path.endswith("_layers"):
        return f"layers {format_ranges(value)}, counting from 0" if value else "no layers"
    return "absent" if value is None else str(list(value) if isinstance(value, tuple) else value)


def _changes(ours: Any, theirs: Any, path: str, keys: Mapping[str, str]) -> Iterator[str]:
    if is_dataclass(ours) and is_dataclass(theirs):
        for name in (field.name for field in fields(ours) if field.name not in _IDLE):
            yield from _changes(getattr(ours, name), getattr(theirs, name), f"{path}.{name}", keys)
    elif ours != theirs:
        steps = path.split(".")
        ends = (".".join(steps[n:]) for n in range(len(steps)))
        key = next((keys[end] for end in ends if end in keys), steps[-1])
        yield f"{key} is {_shown(path, theirs)}, but the source's is {_shown(path, ours)}"


def _rotates_alike(ours: MLAConfig, theirs: MLAConfig) -> bool:
    """YaRN rounds its bounds to whole pairs of channels, and does nothing with a factor of 1."""
    if not (ours.rope and theirs.rope and ours.rope_dim == theirs.rope_dim):
        return False
    tables = (rope_table(torch.ones(1, 1), c.rope_dim, c.rope) for c in (ours, theirs) if c.rope)
    a, b = map(torch.cat, tables)
    return softmax_scale(ours) == softmax_scale(theirs) and torch.allclose(a, b, 1e-12, 0)


def _in_effect(text: TextConfig) -> TextConfig:
    """One spelling for settings that other settings leave with nothing to do."""
    if moe := text.moe if text.moe_layers else None:
        grouped = moe.top_groups < moe.groups
        moe = moe if grouped else replace(moe, groups=1, top_groups=1, excluded_score=0)
        moe = replace(moe, renormalize=moe.renormalize or moe.top_k == 1)
    return replace(
        text,
        moe=moe,
        kda=text.kda if text.kda_layers else None,
        indexer=text.indexer if text.sparse_layers else None,
        block_size=text.block_size and min(text.block_size, text.layers),
    )


def config_changes(
    ours: Config, theirs: Config | InputError, part: Part | None = None
) -> list[str]:
    """A sentence for each setting that makes `theirs` another model than `ours`.

    Args:
        theirs: or the error from reading it, since what cannot be read is never sound.
        part: what is compared. For a conversion that leaves out the tower, only the text.
    """
    if isinstance(theirs, InputError):
        return [str(theirs)]
    moe = theirs.text.moe or ours.text.moe
    named = zip(_MOE_FIELDS, MOE_KEYS[moe.name if moe else "mlp"], strict=True)
    spelt = {"moe": MOE_KEYS[moe.name if moe else "mlp"][0], **{f"moe.{a}": b for a, b in named}}
    if ours.vision and ours.vision.max_frames == 1:  # Kimi-VL's keys have no prefix
        spelt |= {field: key.replace("vt_", "") for field, key in _KEYS.items() if "vt_" in key}
    if _rotates_alike(ours.text.mla, theirs.text.mla):
        mla = replace(theirs.text.mla, rope=ours.text.mla.rope)
        theirs = replace(theirs, text=replace(theirs.text, mla=mla))
    ours, theirs = (replace(c, text=_in_effect(c.text)) for c in (ours, theirs))
    only = part and part.only
    ours, theirs = (getattr(ours, only), getattr(theirs, only)) if only else (ours, theirs)
    return list(dict.fromkeys(_changes(ours, theirs, only or "", _KEYS | spelt)))


def preprocessor_changes(ours: MediaConfig, theirs: MediaConfig | InputError) -> list[str]:
    if isinstance(theirs, InputError):
        return [str(theirs)]
    return [f"the preprocessor's {change}" for change in _changes(ours, theirs, "", _KEYS)]
