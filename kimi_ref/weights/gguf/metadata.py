"""The keys from which llama.cpp takes a model's maths: what they should say, and where they differ.

Which keys it reads, and its defaults, are those of the llama.cpp in llama-cpp-python 0.3.38.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kimi_ref.config import Config
from kimi_ref.weights.gguf import layout

Keys = Mapping[str, Any]
_SOFTMAX = 1
# What an absent key means. llama.cpp loads no file that lacks one of the others.
_DEFAULTS = {
    "leading_dense_block_count": 0,
    "nextn_predict_layers": 0,
    "attention.causal": True,
    "expert_weights_scale": 1.0,
    "expert_weights_norm": False,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
}
_OF_DEEPSEEK2 = {
    "attention.q_lora_rank": 0,
    "expert_gating_func": _SOFTMAX,
    "attention.temperature_scale": 0.0,
    "rope.freq_base": 1e4,
    "rope.scaling.type": "linear",
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_log_multiplier": 0.0,
}
_OF_K3 = {"attention.q_lora_rank": 0, "expert_latent_length": 0, "kda.gate_lower_bound": -math.inf}
_BY_ARCHITECTURE: dict[str, Keys] = {
    "deepseek2": _OF_DEEPSEEK2,
    "kimi-linear": {},
    "kimi-k3": _OF_K3,
    "kimi-k31": _OF_K3 | {"attention.layer_norm_epsilon": 1e-5},
}


def text_metadata(config: Config) -> dict[str, Any]:
    """By what follows the architecture's name in each key."""
    text, mla, kda, moe = config.text, config.text.mla, config.text.kda, config.text.moe
    assert moe
    is_mla = [n not in text.kda_layers for n in range(text.layers)]
    values: dict[str, Any] = {
        "vocab_size": text.vocab_size,
        "context_length": 2**20,
        "embedding_length": text.width,
        "block_count": text.layers,
        "feed_forward_length": text.dense_width,
        "leading_dense_block_count": text.layers - len(text.moe_layers),
        "attention.layer_norm_rms_epsilon": float(text.norm_eps),
        "attention.head_count": mla.heads,
        "attention.head_count_kv": [int(flag) for flag in is_mla] if kda else 1,
        "attention.q_lora_rank": mla.q_rank or (None if kda else 0),
        "attention.kv_lora_rank": mla.kv_rank,
        "attention.key_length": mla.kv_rank + mla.rope_dim,
        "attention.value_length": mla.kv_rank,
        "attention.key_length_mla": mla.nope_dim + mla.rope_dim,
        "attention.value_length_mla": mla.v_dim,
        "rope.dimension_count": mla.rope_dim,
        "expert_count": moe.experts,
        "expert_used_count": moe.top_k,
        "expert_group_count": moe.groups,
        "expert_group_used_count": moe.top_groups,
        "expert_feed_forward_length": moe.expert_width,
        "expert_shared_count": moe.shared_experts,
        "expert_weights_scale": float(moe.routed_scale),
        # The releases leave a single expert's weight as it is.
        "expert_weights_norm": moe.renormalize and moe.top_k > 1,
        "expert_gating_func": {"softmax": 1, "sigmoid": 2}[moe.scoring],
        "expert_latent_length": moe.latent_width,
    }
    if kda:
        values["ssm.conv_kernel"] = kda.conv_width
        values["kda.head_dim"] = kda.head_dim
        values["kda.gate_lower_bound"] = kda.gate_lower_bound and float(kda.gate_lower_bound)
    if mla.rope:
        values["rope.freq_base"] = float(mla.rope.theta)
    if yarn := mla.rope and mla.rope.yarn:
        values["rope.scaling.type"] = "yarn"
        values["rope.scaling.factor"] = float(yarn.factor)
        values["rope.scaling.original_context_length"] = yarn.window
        values["rope.scaling.yarn_beta_fast"] = float(yarn.beta_fast)
        values["rope.scaling.yarn_beta_slow"] = float(yarn.beta_slow)
        values["rope.scaling.yarn_log_multiplier"] = 0.1 * yarn.mscale_all_dim
    if text.gating.kind == "situ":
        values["attn_res.block_size"] = text.block_size or 0
        values["activation.situ_beta"] = float(text.gating.gate_cap)
        values["activation.situ_linear_beta"] = float(text.gating.up_cap or 0)
    if text.indexer:
        values["attention.indexer.head_count"] = text.indexer.heads
        values["attention.indexer.key_length"] = text.indexer.head_dim
        values["attention.indexer.top_k"] = text.indexer.top_k
        values["attention.indexer.types"] = is_mla
        values["attention.layer_norm_epsilon"] = float(text.indexer.norm_eps)
    return {key: value for key, value in values.items() if value is not None}


def tower_metadata(config: Config) -> dict[str, Any]:
    vision = config.vision
    assert vision
    values = {
        "embedding_length": vision.width,
        "feed_forward_length": vision.mlp_width,
        "block_count": vision.layers,
        "projection_dim": config.text.width,
        "attention.head_count": vision.heads,
        "attention.head_dim": vision.attention_width // vision.heads,
        "attention.layer_norm_epsilon": float(vision.norm_eps),
        "patch_size": vision.patch_size,
        "image_size": vision.table_size[0] * vision.patch_size,
        "image_min_pixels": vision.patch_size**2,
        "image_max_pixels": (vision.max_side * vision.patch_size) ** 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "projector.scale_factor": vision.merge_size[0],
    }
    return {
        "clip.projector_type": layout.projector_type(config),
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in values.items()},
    }


def _in_effect(keys: Keys, architecture: str) -> dict[str, Any]:
    """As llama.cpp takes them, with one spelling for settings that have the same effect."""
    values = {**_DEFAULTS, **_BY_ARCHITECTURE[architecture]}
    if factor := keys.get("rope.scale_linear"):  # an older name
        values["rope.scaling.factor"] = factor
    zero_is_absent = ("expert_weights_scale", "expert_gating_func", "rope.scaling.factor")
    values |= {key: x for key, x in keys.items() if x or key not in zero_is_absent}
    if values["expert_group_count"] in (0, 1, values["expert_group_used_count"]):
        values["expert_group_count"] = values["expert_group_used_count"] = 1
    if architecture == "kimi-linear":  # its graph always renormalises
        values["expert_weights_norm"] = True
    window = "rope.scaling.original_context_length"
    if values.get("rope.scaling.type") == "none" or values.get("rope.scaling.factor") == 1:
        values |= {
            key: x for key, x in _OF_DEEPSEEK2.items() if "scaling" in key and "attn" not in key
        }
    elif "context_length" in values:
        values.setdefault(window, values["context_length"])
    return values


def _expected(config: Config, found: Keys, split_kv_b: bool) -> dict[str, Any]:
    architecture, mla = layout.architecture(config), config.text.mla
    ours = _in_effect(written := text_metadata(config), architecture)
    ours["expert_weights_norm"] = written["expert_weights_norm"]
    # The first two are only limits, and the third is checked on opening.
    idle = ["vocab_size", "context_length", "block_count", "nextn_predict_layers"]
    # llama.cpp does not read these, though other engines do where they are given.
    idle += [key for key in ours if "yarn_beta" in key and key not in found]
    if architecture == "deepseek2" and config.text.layers in (26, 27) and not mla.q_rank:
        idle.append("attention.q_lora_rank")
    if architecture != "deepseek2":  # their graphs work these out from the other keys
        idle.append("attention.value_length")
    elif not split_kv_b:  # as files were before llama.cpp had absorbed MLA
        ours["attention.head_count_kv"] = mla.heads
        for side in "attention.key_length", "attention.value_length":
            ours[side] = ours.pop(f"{side}_mla")
    if types := ours.get(key := "attention.indexer.types"):  # only MLA's layers read theirs
        given = found.get(key, True)
        given = given if isinstance(given, list) else [given] * len(types)
        idle += [key] * all(theirs for wanted, theirs in zip(types, given, strict=False) if wanted)
    return {key: value for key, value in ours.items() if key not in idle}


def _same(found: Any, wanted: Any) -> bool:
    """A number may be given once for each layer, and floats are stored in 32 bits."""
    if isinstance(wanted, list):
        fits = isinstance(found, list) and len(found) >= len(wanted)
        return fits and all(map(_same, found, wanted))
    if isinstance(found, list):
        return bool(found) and all(_same(value, wanted) for value in found)
    if isinstance(wanted, float) and isinstance(found, int | float):
        return math.isclose(found, wanted, rel_tol=2**-22)
    return found == wanted


def _changes(prefix: str, stated: Keys, found: Keys, wanted: Keys) -> Iterator[str]:
    for key, value in wanted.items():
        if not _same(found.get(key), value):
            said = f"{stated.get(key, 'absent')!s:.200}"
            taken = key in found and (key not in stated or found[key] != stated[key])
            said += f", which llama.cpp takes as {found.get(key)}" * taken
            yield f"{prefix}{key} is {said}, but the source's is {value}"


def text_changes(keys: Keys, config: Config, split_kv_b: bool) -> Iterator[str]:
    """A sentence for each key by which llama.cpp would compute another model than `config`'s."""
    architecture = layout.architecture(config)
    prefix = f"{architecture}."
    stated = {key.removeprefix(prefix): x for key, x in keys.items() if key.startswith(prefix)}
    found = _in_effect(stated, architecture)
    yield from _changes(prefix, stated, found, _expected(config, found, split_kv_b))
    if rotation := next((key for key in keys if "hadamard" in key), None):
        yield f"{rotation} is set, so llama.cpp would rotate the inputs of its matrices"


def tower_changes(
    keys: Keys, config: Config, mean: Sequence[float], std: Sequence[float]
) -> Iterator[str]:
    """`mean` and `std` are those of the source's preprocessor."""
    assert config.vision
    levels = {"clip.vision.image_mean": list(mean), "clip.vision.image_std": list(std)}
    idle = ("projector_type", "projection_dim", "image_size", "_pixels")
    ours = tower_metadata(config) | levels | {"clip.use_silu": False}
    defaults = {"clip.use_gelu": False, "clip.use_silu": False}
    head = {"clip.vision.attention.head_dim": config.vision.width // config.vision.heads}
    wanted = {key: value for key, value in ours.items() if not key.endswith(idle)}
    return _changes("", keys, {**defaults, **head, **keys}, wanted)
