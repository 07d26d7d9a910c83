"""Bad calls of the model or of one mechanism. None may broadcast silently."""

import re
from inspect import signature

import pytest
import torch
from torch import ones, tensor

from kimi_ref import InputError
from kimi_ref.common.norm import rms_norm
from kimi_ref.common.rotation import rotate_pairs
from kimi_ref.config import MoEConfig
from kimi_ref.text.attn_res import mix_residuals
from kimi_ref.text.indexer import index_scores
from kimi_ref.text.kda import chunked_kda, kda_log_decay, recurrent_kda, short_conv
from kimi_ref.text.kda_chunks import textbook_chunked_kda
from kimi_ref.text.mla import absorbed_mla, expanded_mla
from kimi_ref.text.moe import choose_experts, route, routed_experts, router_scores
from kimi_ref.vision.encoder import item_attention
from kimi_ref.vision.patch_embed import project_patches
from kimi_ref.vision.projector import project
from kimi_ref.vision.rope2d import rope2d
from kimi_ref.vision.temporal_merge import temporal_merge
from tests.model.drawing import media, tiny


def shaped(**shapes):
    return {name: ones(shape) for name, shape in shapes.items()}


KDA = shaped(q=(1, 6, 2, 4), k=(1, 6, 2, 4), v=(1, 6, 2, 3), log_decay=(1, 6, 2, 4), beta=(1, 6, 2))
KDA_FORMS = recurrent_kda, textbook_chunked_kda, chunked_kda
KDA_BAD_CALLS = [
    (shaped(log_decay=(1, 6, 2)), "log_decay: expected shape"),
    (shaped(beta=(1, 2, 6)), "beta: expected shape"),
    (shaped(v=(1, 6, 1, 3)), "v: expected shape"),
    (shaped(state=(1, 2, 3, 4)), "state: expected shape"),
    (shaped(state=(2, 2, 4, 3)), "state: "),
    (shaped(state=(3, 2, 4, 3)) | {"cu_seqlens": tensor([0, 2, 6])}, "state: "),
    ({"cu_seqlens": tensor([2, 6])}, "cu_seqlens: "),
    ({"cu_seqlens": tensor([0, 4, 2, 6])}, "cu_seqlens: "),
    ({"cu_seqlens": tensor([0.0, 6.0])}, "cu_seqlens: "),
]
MLA = shaped(q=(2, 3, 2, 6), latent=(2, 5, 7), shared_key=(2, 5, 2), kv_b=(18, 7)) | {"scale": 1}
MLA_BAD_CALLS = [
    (shaped(shared_key=(2, 5, 1, 2)), "shared_key: expected shape [B=2, S=5, P], got [2, 5, 1, 2]"),
    (shaped(latent=(1, 5, 7)), "latent: expected shape [B=2, S, R]"),
    (shaped(kv_b=(7, 18)), "kv_b: expected shape [O, R=7]"),
    (shaped(kv_b=(8, 7)), "kv_b: expected 2 * (4 + V) rows, got 8"),
    (shaped(q=(2, 6, 2, 6)), "latent: must hold the cached tokens and then the 6 new ones"),
]
EXPERTS = shaped(x=(2, 4), weights=(2, 1), gate=(3, 5, 4), up=(3, 5, 4), down=(3, 4, 5))
EXPERTS["chosen"] = tensor([[0], [2]])
MOE = {"config": MoEConfig(experts=3, top_k=2, expert_width=5, shared_experts=0)}
DECAY = shaped(f=(1, 5, 2, 4), a_log=(2,), dt_bias=(8,))
MIX = shaped(running=(1, 2, 4), norm_weight=(4,)) | {"blocks": [ones(1, 2, 4)], "eps": 0}
BAD_CALLS = [
    *((fn, KDA | wrong, text) for fn in KDA_FORMS for wrong, text in KDA_BAD_CALLS),
    *(
        (fn, MLA | wrong, text)
        for fn in (expanded_mla, absorbed_mla)
        for wrong, text in MLA_BAD_CALLS
    ),
    (chunked_kda, KDA | {"chunk_size": -1}, "chunk_size: "),
    (textbook_chunked_kda, KDA | {"chunk_size": 0}, "chunk_size: "),
    (kda_log_decay, DECAY | shaped(a_log=(4,)), "a_log: "),
    (kda_log_decay, DECAY | shaped(dt_bias=(2,)), "dt_bias: "),
    (short_conv, shaped(x=(1, 5, 4), weight=(4, 4)), "weight: "),
    (short_conv, shaped(x=(1, 5, 2), weight=(2, 1, 4), history=(1, 4, 2)), "history: "),
    (routed_experts, EXPERTS | {"chosen": tensor([[0], [-1]])}, "chosen: there is no expert -1"),
    (routed_experts, EXPERTS | {"chosen": tensor([[0], [3]])}, "chosen: there is no expert 3"),
    (routed_experts, EXPERTS | shaped(weights=(2, 3)), "weights: expected shape [N=2, k=1]"),
    (routed_experts, EXPERTS | shaped(down=(3, 5, 4)), "down: expected shape [E=3, D=4, I=5]"),
    (route, shaped(x=(2, 4), weight=(3, 4), bias=(1,)) | MOE, "bias: expected shape [E=3]"),
    (route, shaped(x=(2, 3), weight=(3, 4), bias=(3,)) | MOE, "weight: expected shape [E, D=3]"),
    (router_scores, shaped(x=(2, 4), weight=(3, 4)) | {"scoring": "Sigmoid"}, "scoring: "),
    (choose_experts, shaped(biased=(1, 4)) | {"top_k": 3, "groups": 2}, "top_k: cannot take 3"),
    (mix_residuals, MIX | shaped(query=(4,)), "query: expected shape [1, D=4], got [4]"),
    (rms_norm, shaped(x=(2, 4), weight=(1,)) | {"eps": 0}, "weight: expected shape [D=4]"),
    (rotate_pairs, shaped(x=(3, 1, 2), cos=(3, 2), sin=(3, 2)), "cos, sin: expected one angle"),
    (index_scores, shaped(q=(1, 3, 2, 4), keys=(1, 3, 4), head_weights=(1, 3, 1)), "head_weights"),
    (rope2d, shaped(x=(3, 8), position=(3, 2)), "x: expected shape [N, H, d]"),
    (rope2d, shaped(x=(3, 1, 8), position=(3, 3)), "position: expected shape [N=3, 2]"),
    (rope2d, shaped(x=(3, 1, 6), position=(3, 2)), "2D RoPE needs a head width that is a multiple"),
    (
        item_attention,
        shaped(q=(3, 1, 4), k=(3, 1, 4), v=(3, 1, 4), item=(2,)) | {"scale": 1},
        "item: expected shape [N=3]",
    ),
    (project_patches, shaped(patches=(2, 14, 14, 3), weight=(5, 3, 14, 14)), "patches: expected"),
    (temporal_merge, shaped(x=(1, 4, 2), index=(1, 4, 1), weight=(1, 1)), "x: expected shape"),
    (project, shaped(x=(2, 4, 3), w0=(12, 12), w1=(12, 5)), "w1: expected shape [O, I=12]"),
]


@pytest.mark.parametrize(
    ("fn", "arguments", "text"),
    BAD_CALLS,
    ids=[f"{fn.__name__}-{text[:9]}" for fn, _, text in BAD_CALLS],
)
def test_a_mechanism_names_the_argument_at_fault(fn, arguments, text):
    with pytest.raises(InputError, match=f"^{re.escape(text)}"):
        fn(**arguments)
    call = signature(fn).bind(**arguments)  # the same call, by position where it can be
    with pytest.raises(InputError, match=f"^{re.escape(text)}"):
        fn(*call.args, **call.kwargs)


def test_a_missing_argument_is_reported_for_the_mechanism_and_not_for_its_check():
    with pytest.raises(TypeError, match=r"^recurrent_kda\(\) missing 1 .* 'beta'"):
        recurrent_kda(*list(KDA.values())[:4])


def test_the_experts_take_an_engines_dtypes():
    narrow = {"chosen": EXPERTS["chosen"].int(), "weights": EXPERTS["weights"].double()}
    assert torch.equal(routed_experts(**EXPERTS | narrow), routed_experts(**EXPERTS))


IDS = tensor([[1, 253, 3]])
IMAGE = media([(1, 2, 2)])


@pytest.mark.parametrize(
    ("inputs", "text"),
    [
        ({"input_ids": None}, "input_ids: expected a tensor of integers"),
        ({"input_ids": [[1, 2]]}, "input_ids: expected a tensor of integers"),
        ({"input_ids": IDS[0]}, "input_ids: expected a tensor of integers"),
        ({"input_ids": IDS[:, :0]}, "input_ids: expected a tensor of integers"),
        ({"input_ids": IDS.float()}, "input_ids: expected a tensor of integers"),
        ({"input_ids": IDS + 3}, "input_ids: ids run from 4 to 256"),
        ({"input_ids": IDS - 2}, "input_ids: ids run from -1"),
        ({"inputs_embeds": ones(1, 3, 7)}, "inputs_embeds: expected shape [batch, tokens, 80]"),
        ({"attention_mask": ones(1, 4)}, "attention_mask: expected shape [1, 3]"),
        ({"attention_mask": tensor([[-torch.inf, 0, 0]])}, "attention_mask: expected 1 on tokens"),
        ({"position_ids": tensor([0, 1, 2])}, "position_ids: expected shape [1, 3]"),
        ({"cu_seqlens": tensor([0, 2])}, "cu_seqlens: "),
        ({"logit_positions": tensor([3])}, "logit_positions: out of range for 3 tokens"),
        ({"pixel_values": IMAGE["pixel_values"]}, "pixel_values and grid_thws: each needs"),
        (IMAGE | {"grid_thws": tensor([[1, 2, 4]])}, "pixel_values: grid_thws calls for shape [8,"),
        (IMAGE | {"grid_thws": tensor([[1, 1, 4]])}, "grid_thws: [1, 1, 4] needs"),
        (IMAGE | {"grid_thws": tensor([[5, 2, 2]])}, "grid_thws: [5, 2, 2] needs 1 to 4 frames"),
        (IMAGE | {"grid_thws": tensor([[1.0, 2, 2]])}, "grid_thws: expected integers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_model_names_the_input_at_fault(inputs, text):
    with pytest.raises(InputError, match=f"^{re.escape(text)}"):
        tiny("kimi-k3")(**{"input_ids": IDS} | inputs)


def test_a_text_model_refuses_media():
    with pytest.raises(InputError, match="no vision tower"):
        tiny("kimi-k2")(IDS, **IMAGE)


def test_a_cache_is_refused_by_other_sequences_than_its_own():
    model = tiny("kimi-k2")
    cache = model(IDS, cu_seqlens=tensor([0, 1, 3])).cache
    for step in (IDS[:, :2], IDS[:, :2].T):
        with pytest.raises(InputError, match="cache: it holds a batch of 1 with 2 packed"):
            model(step, cache=cache)


def test_generate_refuses_a_row_that_is_all_padding():
    with pytest.raises(InputError, match="every sequence needs a token"):
        tiny("kimi-k2").generate(IDS, attention_mask=torch.zeros(1, 3))
