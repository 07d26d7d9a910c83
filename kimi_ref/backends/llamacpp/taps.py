"""llama.cpp's graph tensors under the golden model's names and shapes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kimi_ref.backends.llamacpp.worker import FIRST_SUM, MLA_OUTPUT
from kimi_ref.model import Kimi

TOWER_TAPS = {
    FIRST_SUM: "vision_tower.patch_embed",
    "layer_inp_normed": "{block}.norm0",
    "attn_out": "{block}.wo",
    "ffn_inp_normed": "{block}.norm1",
    "ffn_out": "{block}.mlp",
    "layer_out": "{block}",
    "vit_out": "vision_tower.encoder.final_layernorm",
    "pixel_shuffle": "vision_tower",
    "proj_out": "{projector}",
}
# Where two give the same tap, the later one in this table wins.
TEXT_TAPS = {
    "attn_norm": "{layer}.input_layernorm",
    "prefix_sum_attn": "{layer}.self_attn",  # renames the output in a layer that opens a block
    **{f"kda_{x}_conv": f"{{layer}}.self_attn.{x}_conv1d" for x in "qkv"},
    "kda_out": "{layer}.self_attn",
    "mla_out": "{layer}.self_attn",
    MLA_OUTPUT: "{layer}.self_attn",
    "indexer_k": "{layer}.self_attn.indexer.k_norm",
    "indexer_top_k": "{layer}.self_attn.indexer.topk_idx",
    "ffn_norm": "{layer}.post_attention_layernorm",
    "ffn_moe_topk": "{feed_forward}.gate.topk_idx",
    "ffn_moe_weights": "{feed_forward}.gate.topk_weight",
    "ffn_moe_weights_norm": "{feed_forward}.gate.topk_weight",
    "ffn_moe_weights_scaled": "{feed_forward}.gate.topk_weight",
    "ffn_shexp": "{feed_forward}.shared_experts",
    "ffn_out": "{feed_forward}",
    "l_out": "{layer}",
    "result_norm": "{decoder}.norm",
    "result_output": "logits",
}


def tower_taps(graph: Mapping[str, list[Tensor]], model: Kimi) -> dict[str, Tensor]:
    taps = {}
    for name, parts in graph.items():
        assert model.config.vision
        stem, _, number = name.partition("-")
        rows, columns = model.config.vision.merge_size
        value = torch.cat(parts)
        if stem == "pixel_shuffle":
            value = value.unflatten(1, (rows * columns, -1))
        block = f"vision_tower.encoder.blocks.{number}"
        projector = model.config.vision.projector_name
        taps[TOWER_TAPS[stem].format(block=block, projector=projector)] = value
    return taps


def _visible_keys(parts: list[Tensor]) -> Tensor:
    """Cache cells [rows, k], a part per graph -> keys [T, k], with -1 for the masked cells.

    A fresh cache puts token t in cell t. Early tokens fill their quota with later cells.
    """
    width = max(part.shape[1] for part in parts)
    cells = torch.cat(
        [torch.nn.functional.pad(p, (0, width - p.shape[1]), value=-1) for p in parts]
    )
    keys = cells.masked_fill(cells > torch.arange(len(cells))[:, None], -1)
    return keys.sort(descending=True).values[:, : len(keys)]


def text_taps(graph: Mapping[str, list[Tensor]], model: Kimi) -> dict[str, Tensor]:
    decoder, taps = f"{model.text_prefix}model", {}
    for name in sorted(graph, key=lambda name: list(TEXT_TAPS).index(name.partition("-")[0])):
        stem, _, number = name.partition("-")
        layer = f"{decoder}.layers.{number}"
        inner = number and model.decoder.layers[int(number)].feed_forward_name
        tap = TEXT_TAPS[stem].format(decoder=decoder, layer=layer, feed_forward=f"{layer}.{inner}")
        value = _visible_keys(graph[name]) if stem == "indexer_top_k" else torch.cat(graph[name])
        if stem.endswith("_conv"):  # a row for each head
            value = value.view(sum(map(len, graph["result_output"])), -1)
        value = value if value.is_floating_point() else value.long()
        taps[tap] = value if ".gate." in tap else value[None]
    return taps
