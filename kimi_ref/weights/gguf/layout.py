"""Where each released weight lies in a GGUF file, and in what form. Shapes are numpy's."""

import re

import torch
from einops import rearrange
from torch import Tensor

from kimi_ref.config import Config, TextConfig
from kimi_ref.errors import InputError
from kimi_ref.weights.names import parameter_of

_WHOLE_MODEL = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.output_attn_res_norm.weight": "output_res_score.weight",
    "model.output_attn_res_proj.weight": "output_res_score.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}
_TOWER = {
    "vision_tower.patch_embed.proj": "v.patch_embd",
    "vision_tower.patch_embed.pos_emb": "v.position_embd",
    "vision_tower.encoder.final_layernorm": "v.post_ln",
    "mm_projector.pre_norm": "mm.input_norm",
    "mm_projector.proj.0": "mm.1",
    "mm_projector.proj.2": "mm.2",
    "mm_projector.post_norm": "mm.post_norm",
    "multi_modal_projector.pre_norm": "mm.input_norm",
    "multi_modal_projector.linear_1": "mm.1",
    "multi_modal_projector.linear_2": "mm.2",
}
POSITION_TABLE = "v.position_embd.weight"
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


def _require(needs: dict[str, object]) -> None:
    if unmet := [need for need, met in needs.items() if not met]:
        raise InputError(f"llamacpp: llama.cpp needs {'; '.join(unmet)}")


def _needs_of_deepseek2(text: TextConfig) -> dict[str, object]:
    mla, yarn = text.mla, text.mla.rope and text.mla.rope.yarn
    return {
        "RoPE in a model without KDA": mla.rope,
        "a shared expert": text.moe and text.moe.shared_experts,
        "no query latent in a model of 26 or 27 layers, which it takes for DeepSeek-V2-Lite": not (
            mla.q_rank and text.layers in (26, 27)
        ),
        "YaRN's mscale to equal mscale_all_dim": not yarn or yarn.mscale == yarn.mscale_all_dim,
        "KDA layers in a model with any of K3's additions": not (
            text.gating.kind == "situ"
            or mla.output_gate
            or text.block_size
            or text.indexer
            or (text.moe and text.moe.latent_width)
        ),
    }


def _needs_of_hybrids(text: TextConfig) -> dict[str, object]:
    assert text.kda and text.moe
    k3 = text.gating.kind == "situ"
    return {
        "as many KDA heads as MLA heads": text.kda.heads == text.mla.heads,
        "MLA without RoPE": text.mla.rope is None,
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
    }


def architecture(config: Config) -> str:
    """llama.cpp's name for the text model. Refuses what its graphs have no place for."""
    text = config.text
    sparse = tuple(range(text.layers - len(text.moe_layers), text.layers))
    _require(
        {
            "routed experts": text.moe,
            "all dense layers before the first MoE layer": text.moe_layers == sparse,
        }
    )
    if config.vision:
        projector_type(config)
    if not text.kda:
        _require(_needs_of_deepseek2(text))
        return "deepseek2"
    _require(_needs_of_hybrids(text))
    return (
        "kimi-k31" if text.indexer else "kimi-k3" if text.gating.kind == "situ" else "kimi-linear"
    )


def projector_type(config: Config) -> str:
    """llama.cpp's name for the tower."""
    vision = config.vision
    assert vision
    biases = {vision.patch_bias, vision.attention_bias, vision.mlp_bias, vision.projector_bias}
    form = (vision.norm, vision.interpolation, vision.projector_norm, biases)
    is_k3 = form == ("rmsnorm", "bilinear", "post", {False})
    is_k25 = form == ("layernorm", "bicubic", "pre", {True})
    is_vl = is_k25 and vision.projector_name == "multi_modal_projector"
    _require(
        {
            "K3's tower or K2.5's, with the release's own norms and biases": is_k3 or is_k25,
            "a square merge": vision.merge_size[0] == vision.merge_size[1] > 1,
            "a square position table in Kimi-VL": not is_vl or len(set(vision.table_size)) == 1,
        }
    )
    return "kimivl" if is_vl else "kimik25" if is_k25 else "kimik31"  # K3's tower is K3.1's


def gguf_name(name: str, config: Config) -> str:
    """The tensor that holds a released weight. Experts share one, and so do a mix's two weights."""
    name = parameter_of(name)[0].removeprefix("language_model.")
    if block := _IN_BLOCK.fullmatch(name):
        return f"v.blk.{block[1]}.{_VISION_BLOCK[block[2]]}.{block[3]}"
    if not (layer := _IN_LAYER.fullmatch(name)):
        module, _, leaf = name.rpartition(".")
        return _WHOLE_MODEL.get(name) or f"{_TOWER[module]}.{leaf}"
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


def qkv_names(stored: str) -> list[str]:
    """Kimi-VL's tower keeps q, k and v apart."""
    return [stored.replace("attn_qkv", f"attn_{letter}") for letter in "qkv"]


def qk_order(config: Config) -> Tensor:
    """The rows of the tower's q or k in the order that llama.cpp's RoPE expects.

    In each head, the pairs for columns and for rows alternate. It wants them as two halves.
    """
    assert config.vision
    rows, heads = torch.arange(config.vision.attention_width), config.vision.heads
    return rearrange(rows, "(head i side pair) -> (head side i pair)", head=heads, side=2, pair=2)


def reorder_qk(wqkv: Tensor, config: Config, back: bool = False) -> Tensor:
    order, (q, k, v) = qk_order(config), wqkv.chunk(3)
    order = order.argsort() if back else order
    return torch.cat([q[order], k[order], v])
