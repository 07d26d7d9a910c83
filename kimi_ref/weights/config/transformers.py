"""The `config.json` that transformers' `save_pretrained` writes, under the released keys.

Such a file keeps the released keys that it was loaded with, unread, beside transformers' own. For
sizes, transformers' keys win, since they shaped the tensors. Elsewhere the two must agree.
"""

from typing import Any

from kimi_ref.weights.config.fields import Fields

_VISION_SIZES = {
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "vt_num_attention_heads": "num_attention_heads",
    "vt_num_hidden_layers": "num_hidden_layers",
    "init_pos_emb_height": "pos_emb_height",
    "init_pos_emb_width": "pos_emb_width",
}
_KDA_SIZES = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}


def released_keys(top: Fields) -> dict[str, Any]:
    """A released config comes back unchanged."""
    if "text_config" not in top.values:
        return _text(top)
    values = {**top.values, "text_config": _text(top.section("text_config"))}
    vision = top.section("vision_config")
    if vision.get("model_type", None) == "kimi_k25_vision":
        token = top.count("image_token_id", of="vocabulary entries", least=0)
        values = {"pad_token_id": None, **values} | _agreed(
            top, "media_placeholder_token_id", token
        )
        values["vision_config"] = {
            "mm_projector_type": "patchmerger",
            **vision.values,
            **{ours: vision.count(theirs) for ours, theirs in _VISION_SIZES.items()},
            **_agreed(vision, "init_pos_emb_time", vision.count("pos_emb_time")),
            **_agreed(vision, "activation_func", vision.one_of("hidden_act", "gelu_pytorch_tanh")),
            **_agreed(vision, "projector_ln_eps", top.number("projection_layer_norm_eps")),
        }
    return values


def _agreed(f: Fields, key: str, theirs: Any) -> dict[str, Any]:
    if (ours := f.get(key, theirs)) != theirs:
        f.refuse(key, f"is {ours!r}, but transformers' own key for it says {theirs!r}")
    return {key: theirs}


def _text(f: Fields) -> dict[str, Any]:
    """What transformers hard-codes, it does not write; so those values are defaults here."""
    values = dict(f.values)
    if not f.is_null("rope_parameters", None):
        rope = f.section("rope_parameters")
        values = {"scoring_func": "sigmoid", **values}
        values |= _agreed(f, "rope_theta", rope.number("rope_theta", above=1))
        values["rope_scaling"] = {"rope_type": "default", **rope.values}
        if not f.is_null("rope_scaling", None):
            for key, value in rope.values.items():
                _agreed(f.section("rope_scaling"), key, value)
            values["rope_scaling"] |= f.section("rope_scaling").values
    if "linear_num_heads" in f.values:
        layers = f.count("num_hidden_layers", of="layers")
        kinds = f.kinds("layer_types", layers, "linear_attention", "full_attention")
        stated = (
            {} if f.is_null("linear_attn_config", None) else f.section("linear_attn_config").values
        )
        values = {"mla_use_nope": True, "moe_router_activation_func": "sigmoid", **values}
        values["linear_attn_config"] = {
            **stated,
            **{ours: f.count(theirs) for ours, theirs in _KDA_SIZES.items()},
            "kda_layers": [n for n, kind in enumerate(kinds, 1) if kind == "linear_attention"],
            "full_attn_layers": [n for n, kind in enumerate(kinds, 1) if kind == "full_attention"],
        }
    return values
