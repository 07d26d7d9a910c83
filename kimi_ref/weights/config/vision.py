"""A released `vision_config` to a `VisionConfig`."""

import math

from kimi_ref.config import VisionConfig
from kimi_ref.weights.config.fields import Fields


def parse_vision(f: Fields, released: VisionConfig) -> VisionConfig:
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
    }.items():
        f.one_of(key, only, None, default=only)
    merge, patch = f.pair("merge_kernel_size"), f.count("patch_size")
    table = f.count("init_pos_emb_height"), f.count("init_pos_emb_width")
    f.limit("merge_kernel_size", width * math.prod(merge))
    f.limit("patch_size", 3 * patch**2)
    f.limit("init_pos_emb_height", math.prod(table), "patches")
    theta = VisionConfig.rope_theta
    if not f.is_null("rope_parameters", None):
        f.section("rope_parameters").one_of("rope_type", "axial", "default", default="axial")
        theta = f.section("rope_parameters").number("rope_theta", above=1)
    rms = f.one_of("norm_type", "layernorm", "rmsnorm", default="layernorm") == "rmsnorm"
    projector = f.one_of("mm_projector_type", "patchmerger", "patchmergerv2", default="patchmerger")
    return VisionConfig(
        width=width,
        attention_width=attention_width,
        heads=heads,
        layers=f.count(f"{prefix}num_hidden_layers", of="layers"),
        mlp_width=f.count(f"{prefix}intermediate_size"),
        table_size=table,
        interpolation=f.one_of(
            "pos_emb_interpolation_mode", "bicubic", "bilinear", default="bicubic"
        ),
        patch_size=patch,
        max_frames=f.count("init_pos_emb_time", of="patches") if clips else 1,
        merge_size=merge,
        rope_theta=theta,
        norm="rmsnorm" if rms else "layernorm",
        norm_eps=2**-23 if rms else 1e-5,
        patch_bias=f.flag("patch_embed_proj_bias", True),
        attention_bias=f.flag("attn_bias", True),
        mlp_bias=f.flag("linear_bias", True),
        projector_name=released.projector_name,
        projector_norm="pre" if projector == "patchmerger" else "post",
        projector_bias=projector == "patchmerger",
        projector_eps=f.number("projector_ln_eps", 1e-5),
    )
