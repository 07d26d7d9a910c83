"""Where each released weight lies in a GGUF file, and in what form. Shapes are numpy's."""

import re

import torch
from einops import rearrange
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.weights.names import parameter_of

_WHOLE_MODEL = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.output_attn_res_norm.weight": "output_res_score.weight",
    "model.output_attn_res_proj.weight": "output_res_score.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
    "vision_tower.patch_embed.proj.weight": "v.patch_embd.weight",
    "vision_tower.patch_embed.pos_emb.weight": "v.position_embd.weight",
    "vision_tower.encoder.final_layernorm.weight": "v.post_ln.weight",
    "mm_projector.proj.0.weight": "mm.1.weight",
    "mm_projector.proj.2.weight": "mm.2.weight",
    "mm_projector.post_norm.weight": "mm.post_norm.weight",
}
_VISION_BLOCK = {
    "norm0": "ln1",
    "wqkv": "attn_qkv",
    "wo": "attn_out",
    "norm1": "ln2",
    "mlp.fc0": "ffn_up",
    "mlp.fc1": "ffn_down",
}
_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attention_res_{part}": "attn_res_score" for part in ("norm", "proj")},
    **{f"mlp_res_{part}": "ffn_res_score" for part in ("norm", "proj")},
    **{f"{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"{x}_conv1d": f"ssm_conv1d_{x}" for x in "qkv"},
    **{f"{x}_proj": f"ssm_{x}" for x in ("f_a", "f_b", "g_a", "g_b")},
    "b_proj": "ssm_beta",
    "o_norm": "ssm_norm",
    "o_proj": "attn_output",
    "q_a_layernorm": "attn_q_a_norm",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "kv_a_layernorm": "attn_kv_a_norm",
    "indexer.wq_b": "indexer.attn_q_b",
    "indexer.wk": "indexer.attn_k",
    "indexer.k_norm": "indexer.k_norm",
    "indexer.weights_proj": "indexer.proj",
    "gate": "ffn_gate_inp",
    **{f"{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "routed_expert_down_proj": "ffn_routed_down",
    "routed_expert_up_proj": "ffn_routed_up",
    "routed_expert_norm": "ffn_routed_norm",
}
_BARE = {
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    **{f"experts.{x}_proj": f"ffn_{x}_exps.weight" for x in ("gate", "up", "down")},
}
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(?:self_attn\.|mlp\.|block_sparse_moe\.)?(.+)")
_IN_BLOCK = re.compile(r"vision_tower\.encoder\.blocks\.(\d+)\.(.+)\.(\w+)")


def architecture(config: Config) -> str:
    """llama.cpp's name for this model. Refuses what its graphs have no place for."""
    text, vision = config.text, config.vision
    if not (text.kda and text.moe):
        raise InputError("llamacpp: this backend runs only kimi-linear, kimi-k3 and kimi-k3.1")
    k3 = text.gating.kind == "situ"
    needs = {
        "as many KDA heads as MLA heads": text.kda.heads == text.mla.heads,
        "MLA without RoPE": text.mla.rope is None,
        "all dense layers before the first MoE layer": text.moe_layers
        == tuple(range(text.layers - len(text.moe_layers), text.layers)),
        "KDA's full-rank gate with SiTU, and the low-rank one without": k3
        == text.kda.full_rank_gate,
        "Kimi-Linear to have a shared expert": k3 or text.moe.shared_experts,
        "Kimi-Linear without a query latent or any of K3's additions": k3
        or not (
            text.mla.q_rank
            or text.mla.output_gate
            or text.kda.gate_lower_bound
            or text.block_size
            or text.moe.latent_width
            or text.indexer
        ),
        "a query latent and an indexer in every MLA layer of K3.1": not text.indexer
        or (text.mla.q_rank and len(text.sparse_layers + text.kda_layers) == text.layers),
        "a LayerNorm on the index keys": not text.indexer or text.indexer.norm == "layernorm",
        "K3's tower, without biases and with a square merge": not vision
        or (
            (vision.norm, vision.interpolation) == ("rmsnorm", "bilinear")
            and vision.projector_norm == "post"
            and not (vision.patch_bias or vision.attention_bias or vision.mlp_bias)
            and not vision.projector_bias
            and vision.merge_size[0] == vision.merge_size[1] > 1
        ),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise InputError(f"llamacpp: llama.cpp needs {'; '.join(unmet)}")
    return "kimi-k31" if text.indexer else "kimi-k3" if k3 else "kimi-linear"


def gguf_name(name: str, config: Config) -> str:
    """The tensor that holds a released weight. Experts share one, and so do a mix's two weights."""
    name = parameter_of(name)[0].removeprefix("language_model.")
    if block := _IN_BLOCK.fullmatch(name):
        return f"v.blk.{block[1]}.{_VISION_BLOCK[block[2]]}.{block[3]}"
    if not (layer := _IN_LAYER.fullmatch(name)):
        return _WHOLE_MODEL[name]
    if layer[2] in _BARE:
        return f"blk.{layer[1]}.{_BARE[layer[2]]}"
    module, _, leaf = layer[2].rpartition(".")
    gate = "ssm_g" if int(layer[1]) in config.text.kda_layers else "attn_gate"
    return f"blk.{layer[1]}.{gate if module == 'g_proj' else _LAYER[module]}.{leaf}"


def in_tower(stored: str) -> bool:
    """These tensors go in the separate `mmproj` file."""
    return stored.startswith(("v.", "mm."))


def is_experts(stored: str) -> bool:
    return stored.endswith("_exps.weight")


def kv_b_names(stored: str) -> tuple[str, str]:
    return stored.replace("kv_b", "k_b"), stored.replace("kv_b", "v_b")


def reorder_qk(wqkv: Tensor, config: Config, back: bool = False) -> Tensor:
    """In each head of the tower's q and k, alternating column and row pairs become two halves."""
    assert config.vision
    orders = ["(head i side pair) d", "(head side i pair) d"]
    pattern = " -> ".join(reversed(orders) if back else orders)
    qk, v = wqkv.tensor_split([2 * config.vision.attention_width])
    return torch.cat([rearrange(qk, pattern, head=2 * config.vision.heads, side=2, pair=2), v])
