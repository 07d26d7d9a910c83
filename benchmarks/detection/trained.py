"""A few layers of two public trained models, laid into Kimi's modules.

They are Hugging Face's SmolLM2-135M-Instruct and Google's SigLIP-SO400M, from the hub. Layers from
the middle of SmolLM2 must read the stream that they were trained on, so the earlier layers are run
once, on one passage, and their output becomes the embedding table.
"""

from dataclasses import replace
from functools import cache

import torch
from safetensors import safe_open
from torch import Tensor

import kimi_ref
from benchmarks.detection.harsh import Weights
from kimi_ref.config import Config, MLAConfig, RopeConfig, TextConfig
from kimi_ref.model import Kimi
from kimi_ref.presets import get_preset

SMOL, SIGLIP = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/siglip-so400m-patch14-384"
PASSAGE = (
    "The baker lights her oven at four, and the first loaves are ready by six. On market days she "
    "bakes twice as many, because the farmers come early and buy for the whole week. Her brother "
    "keeps the accounts. He says that flour costs more every year, but that the price of a loaf "
    "must stay where it is. Last winter the river froze, and no flour came for nine days."
)
TOKENS = 80  # of the passage; token id n stands for its nth token
HEADS, KEY_HEADS, HEAD_WIDTH = 9, 3, 64  # SmolLM2's
LATENT_GAIN = 2.0**7  # with its square for eps, the latent's norm is close to the identity


def _download(repo: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repo, name)


@cache
def _file(repo: str) -> safe_open:
    return safe_open(_download(repo, "model.safetensors"), "pt")


def assembled(config: Config, weights: Weights, dtype: torch.dtype = torch.float64) -> Kimi:
    model = Kimi(config).requires_grad_(False).eval()
    model.load_state_dict(weights)
    return model.to(dtype)


def _attention_as_mla(q: Tensor, k: Tensor, v: Tensor) -> Weights:
    """Grouped-query attention: the values are the latent, and the keys the rope key.

    Frequency i of key head g is pair 3i + g of one wide key, which each query head reads with
    zeros at the other groups' pairs. That turns groups 1 and 2 a little slower than in training.
    """

    def paired(x: Tensor) -> Tensor:  # [heads * 64, D] -> [heads, frequency, 2, D]
        return x.unflatten(0, (-1, 2, HEAD_WIDTH // 2)).transpose(1, 2)

    group = torch.eye(KEY_HEADS).repeat_interleave(HEADS // KEY_HEADS, 0)  # [head, key head]
    query = torch.einsum("hfpd,hg->hfgpd", paired(q), group).flatten(1, 3)
    query = torch.nn.functional.pad(query, (0, 0, 8, 0))  # an idle part without rope
    read = torch.einsum("hg,vw->hvgw", group, torch.eye(HEAD_WIDTH)).flatten(2)
    return {
        "q_proj": query.flatten(0, 1) * (query.shape[1] / HEAD_WIDTH) ** 0.5,
        "kv_a_proj_with_mqa": torch.cat([v, paired(k).transpose(0, 1).flatten(0, 2)]),
        "kv_a_layernorm": torch.full((len(v),), LATENT_GAIN),
        "kv_b_proj": torch.nn.functional.pad(read, (0, 0, 8, 0)).flatten(0, 1),
    }


def _decoder(layers: range, stream: Tensor, head: Tensor) -> tuple[Config, Weights]:
    get = _file(SMOL).get_tensor
    weights = {"model.embed_tokens.weight": stream, "lm_head.weight": head}
    weights["model.norm.weight"] = get("model.norm.weight")
    kept = ("input_layernorm", "post_attention_layernorm", "self_attn.o_proj")
    kept += ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    for ours, theirs in enumerate(layers):
        layer = {name: get(f"model.layers.{theirs}.{name}.weight") for name in kept}
        qkv = (get(f"model.layers.{theirs}.self_attn.{x}_proj.weight").float() for x in "qkv")
        layer |= {f"self_attn.{name}": value for name, value in _attention_as_mla(*qkv).items()}
        weights |= {f"model.layers.{ours}.{name}.weight": value for name, value in layer.items()}
    mla = MLAConfig(
        heads=HEADS,
        q_rank=None,
        kv_rank=KEY_HEADS * HEAD_WIDTH,
        nope_dim=8,
        rope_dim=KEY_HEADS * HEAD_WIDTH,
        v_dim=HEAD_WIDTH,
        rope=RopeConfig(theta=1e5),
        latent_eps=LATENT_GAIN**2,
    )
    sizes = {"vocab_size": TOKENS, "width": 576, "layers": len(layers), "dense_width": 1536}
    return Config(text=TextConfig(**sizes, norm_eps=1e-5, mla=mla)), weights


def smollm2(layers: range) -> tuple[Config, Weights]:
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(_download(SMOL, "tokenizer.json")).encode(PASSAGE).ids[:TOKENS]
    stream = head = _file(SMOL).get_tensor("model.embed_tokens.weight")[ids].float()
    for n in range(layers.start):
        model = assembled(*_decoder(range(n, n + 1), stream, head), torch.float32)
        taps = kimi_ref.trace(model, "model.layers.0", input_ids=torch.arange(TOKENS)[None])
        stream = taps["model.layers.0"][0]
    return _decoder(layers, stream, head)


def siglip(blocks: int) -> tuple[Config, Weights]:
    """Its first blocks, in K2.5's tower. The projector and the text are seeded toys."""
    toy = get_preset("kimi-k2.5-tiny")
    vision = replace(
        get_preset("kimi-k2.5").config.vision,
        layers=blocks,
        table_size=(27, 27),
        merge_size=(1, 1),  # or the projector would outweigh a block
    )
    config = replace(toy.config, vision=vision)
    seeded = kimi_ref.load(replace(toy, config=config), torch.float32, on_demand=False)

    def get(name: str) -> Tensor:
        return _file(SIGLIP).get_tensor(f"vision_model.{name}")

    table = get("embeddings.position_embedding.weight")
    tower = {"patch_embed.pos_emb.weight": table.unflatten(0, vision.table_size)}
    names = {"norm0": "layer_norm1", "norm1": "layer_norm2", "wo": "self_attn.out_proj"}
    names |= {"mlp.fc0": "mlp.fc1", "mlp.fc1": "mlp.fc2"}
    for leaf in ("weight", "bias"):
        tower[f"patch_embed.proj.{leaf}"] = get(f"embeddings.patch_embedding.{leaf}")
        tower[f"encoder.final_layernorm.{leaf}"] = get(f"post_layernorm.{leaf}")
        for n in range(blocks):
            source = f"encoder.layers.{n}"
            block = {name: get(f"{source}.{other}.{leaf}") for name, other in names.items()}
            block["wqkv"] = torch.cat([get(f"{source}.self_attn.{x}_proj.{leaf}") for x in "qkv"])
            tower |= {f"encoder.blocks.{n}.{name}.{leaf}": v for name, v in block.items()}
    return config, seeded.state_dict() | {f"vision_tower.{n}": v for n, v in tower.items()}
