"""The shipped name maps.

Those for vLLM 0.36.0 and SGLang 1.0.1 are tested against those engines. TensorRT-LLM's were written
from the source of its PyTorch models, and have never been run against it. An engine's module often
has a release's name and another meaning, so a map lists the names that are safe and sets the others
aside.
"""

from typing import Any

from kimi_ref.weights.transformers_names import OF_K25, OF_LINEAR, THEIR_BLOCK

LAYER = "*layers.{n}"
NORMS = ("input_layernorm", "post_attention_layernorm")
FEED_FORWARDS = ("mlp", "block_sparse_moe")
BLOCK = "vision_tower.encoder.blocks.{n}"
TOWER = (
    "vision_tower",
    "vision_tower.patch_embed",
    BLOCK,
    *(f"{BLOCK}.{name}" for name in ("norm0", "wo", "norm1", "mlp")),
    "vision_tower.encoder.final_layernorm",
    "mm_projector",
    "multi_modal_projector",
)


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _layer(theirs: str = LAYER, ours: str = LAYER) -> dict[str, str]:
    """Each norm adds the pending branch to the stream, and returns the sum beside its output."""
    return {
        **{f"{theirs}.{name}": f"{ours}.{name}" for name in (*NORMS, "self_attn", *FEED_FORWARDS)},
        **{f"{theirs}.{norm}:1": f"{ours}.{norm}.input" for norm in NORMS},
    }


_OTHERS = dict.fromkeys(["*.*", "model", "language_model", "llm"])

VLLM = {
    **_OTHERS,
    **_same(*TOWER),
    **_layer(),
    # A layer returns its last branch and the stream, and leaves the sum to the next layer.
    f"{LAYER} + {LAYER}:1": LAYER,
    # K3 fuses its norms with the mix of residuals, so their outputs are seen only as inputs.
    **_same(*(f"{LAYER}.{name}.input" for name in ("self_attn", *FEED_FORWARDS))),
    # Its latent norms, where they are not fused. Their eps is too small a thing to see elsewhere.
    **_same(
        *(f"{LAYER}.self_attn.{x}_a_layernorm{end}" for x in ("q", "kv") for end in ("", ".input"))
    ),
    f"{LAYER}.self_attn.state": {
        "tap": f"{LAYER}.self_attn.cache.state",
        "rearrange": "s h v k -> s h k v",
    },
    "logits": None,  # the model returns hidden states
    "*logits_processor": "logits",
    "positions": "position_ids",
}

_SGLANG_LATENT_NORMS = [f"{LAYER}.self_attn.{x}_a_layernorm" for x in ("q", "kv")]

# Its dumper calls a module's first argument `inputs.0`, where `record` says `input`.
SGLANG = {
    **_OTHERS,
    **_same(*TOWER, "*model.embed_tokens", "*model.norm", *_SGLANG_LATENT_NORMS),
    **_same(*(f"{LAYER}.{name}.input" for name in ("self_attn", *FEED_FORWARDS))),
    **_same(*(f"{norm}.input" for norm in _SGLANG_LATENT_NORMS)),
    **{f"{norm}.inputs.0": f"{norm}.input" for norm in _SGLANG_LATENT_NORMS},
    **_layer(),
    f"{BLOCK}.attn": f"{BLOCK}.wo",
    f"{LAYER}.self_attn.inputs.hidden_states": f"{LAYER}.self_attn.input",
    **{f"{LAYER}.{name}.inputs.0": f"{LAYER}.{name}.input" for name in FEED_FORWARDS},
    "*logits_processor": None,  # the model's own output again
    "*logits_processor.output.next_token_logits": "logits",
    "vision_tower.inputs.0": "pixel_values",
    "vision_tower.inputs.1": "grid_thws",
    "language_model.inputs.input_embeds": "inputs_embeds",
    "positions": "position_ids",
    **dict.fromkeys(["rids", "seq_lens", "req_pool_indices"]),  # they are read as the traffic
}

# K3's MoE is called `mlp` there, and adds the stream to its output. Only layer 0 is dense.
SGLANG_K3 = {
    **SGLANG,
    f"{LAYER}.mlp": LAYER,
    **{f"{LAYER}.mlp.{x}": f"{LAYER}.block_sparse_moe.input" for x in ("inputs.0", "input")},
    "*layers.0.mlp": "*layers.0.mlp",
    **{f"*layers.0.mlp.{x}": "*layers.0.mlp.input" for x in ("inputs.0", "input")},
}


def _tensorrt_decoder(theirs: str, ours: str) -> dict[str, str]:
    """A layer returns the next layer's normalised input, then the stream."""
    layers = f"{theirs}.layers.{{n}}", f"{ours}.layers.{{n}}"
    return {**_layer(*layers), f"{layers[0]}:1": layers[1], f"{theirs}.norm": f"{ours}.norm"}


_TENSORRT_OUTSIDE_LAYERS = {
    **_OTHERS,
    "lm_head": None,  # the model's own output again
    **{name.replace("vision_tower", "mm_encoder"): name for name in TOWER if "." in name},
    "mm_encoder.encoder.blocks.{n}.attn": f"{BLOCK}.wo",
    "mm_encoder.mm_projector": "mm_projector",
    "mm_encoder": None,
}

TENSORRT_LLM = {
    **_TENSORRT_OUTSIDE_LAYERS,
    **_tensorrt_decoder("model", "model"),
    **_tensorrt_decoder("llm.model", "language_model.model"),
}


def _tensorrt_k3_decoder(theirs: str) -> dict[str, str]:
    """A layer returns its block's running sum, and its norms return one tensor."""
    ours = "language_model.model"
    layers = f"{theirs}.layers.{{n}}", f"{ours}.layers.{{n}}"
    return {
        **_layer(*layers),
        f"{layers[0]}.linear_attn": f"{layers[1]}.self_attn",
        # Later versions fuse the norms with the mix of residuals, so they are seen only as inputs.
        f"{layers[0]}.linear_attn.input": f"{layers[1]}.self_attn.input",
        **{
            f"{layers[0]}.{name}.input": f"{layers[1]}.{name}.input"
            for name in ("self_attn", *FEED_FORWARDS)
        },
        layers[0]: layers[1],
        f"{theirs}.norm": f"{ours}.norm",
    }


TENSORRT_LLM_K3 = {
    **_TENSORRT_OUTSIDE_LAYERS,
    **_tensorrt_k3_decoder("model"),
    **_tensorrt_k3_decoder("llm.model"),
}


def _by_start(starts: dict[str, str]) -> dict[str, str]:
    return {f"{theirs}*": f"{ours}*" for theirs, ours in starts.items()}


# Its tower's first output is the patches before they are merged.
TRANSFORMERS_TOWER = {
    "model.vision_tower": None,
    "model.vision_tower:pooler_output": "vision_tower",
}

TRANSFORMERS_K25 = {
    **dict.fromkeys(["model", "model.*", "lm_head"]),
    # The attention's output is that of `attn.proj`. Of two lines that tie, the first applies.
    f"{THEIR_BLOCK}.attn": f"{BLOCK}.wo",
    f"{THEIR_BLOCK}.attn.proj": None,
    f"{THEIR_BLOCK}.attn.*": None,
    "model.vision_tower.rotary_emb": None,
    **_by_start(OF_K25),
    **TRANSFORMERS_TOWER,
}

TRANSFORMERS_LINEAR = {
    **_by_start(OF_LINEAR),
    "model.layers.{n}.mlp*": "model.layers.{n}.block_sparse_moe*",
    "model.layers.0.mlp*": "model.layers.0.mlp*",
}

ENGINES: dict[str, dict[str, Any]] = {
    "vllm": VLLM,
    "sglang": SGLANG,
    "sglang-k3": SGLANG_K3,
    "tensorrt-llm": TENSORRT_LLM,
    "tensorrt-llm-k3": TENSORRT_LLM_K3,
    "transformers-k2.5": TRANSFORMERS_K25,
    "transformers-linear": TRANSFORMERS_LINEAR,
}


def chosen_names(names: Any, found: str | None) -> Any:
    """`found` is the map that the model or the dump calls for. An engine's own name means it."""
    if names is None or found is None:
        return found if names is None else names
    engine = found.removesuffix("-k3")
    return [
        found if one == engine else one for one in (names if isinstance(names, list) else [names])
    ]
