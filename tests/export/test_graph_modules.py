"""The graphs' modules before any tracing, in float64: they must equal the golden model."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import kimi_ref
from kimi_ref.export.graphs import UPDATED, DecoderGraph, VisionGraph
from kimi_ref.export.portable import fixed_shape_experts, portable_copy, top_keys_unsorted
from kimi_ref.presets import RELEASES
from kimi_ref.testing import presets
from kimi_ref.text.indexer import top_keys
from kimi_ref.text.moe import routed_experts
from kimi_ref.vision.geometry import plan_geometry
from kimi_ref.weights.part import Part
from tests.export.small import small_model

EXACT = {"rtol": 1e-9, "atol": 1e-9}


def decoder_of(model, chunk, slots):
    held = portable_copy(model, Part(), torch.float64)
    return DecoderGraph(held, [], torch.float64, chunk, slots)


def decode(graph, embeddings, lengths):
    """Feeds calls of these lengths, with rubbish in the padding."""
    state, chunk = dict(graph.examples), len(graph.examples["cache_position"])
    start, logits = 0, []
    for length in lengths:
        state["inputs_embeds"] = torch.full_like(state["inputs_embeds"], torch.nan)
        state["inputs_embeds"][:, :length] = embeddings[:, start : start + length]
        state["cache_position"] = torch.tensor([*range(start, start + length)] + [-1] * chunk)[
            :chunk
        ]
        outputs = graph(state)
        state |= {name: outputs.get(UPDATED + name, value) for name, value in state.items()}
        logits.append(outputs["logits"][:, :length])
        start += length
    return torch.cat(logits, dim=1)


def embeddings_for(model, tokens):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(1, tokens, model.config.text.width, generator=generator).double()


def assert_decodes_like_golden(model, chunk, lengths, spare=0):
    x = embeddings_for(model, sum(lengths))
    logits = decode(decoder_of(model, chunk, sum(lengths) + spare), x, lengths)
    assert_close(logits, model(inputs_embeds=x).logits, **EXACT)


@pytest.mark.parametrize("release", RELEASES)
def test_short_and_whole_calls_fill_the_cache_to_its_last_slot(release):
    assert_decodes_like_golden(small_model(release), 5, [2, 5, 1, 5, 4])


@pytest.mark.parametrize(
    "options", [{"absorbed_mla": True}, {"on_demand": True}, {"definitions": True}]
)
def test_other_ways_to_load_decode_alike(options):
    assert_decodes_like_golden(small_model("kimi-k3.1", **options), 1, [1] * 14, spare=3)


@given(presets(), st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 3))
def test_drawn_configs_decode_like_golden(preset, lengths, spare):
    assert_decodes_like_golden(kimi_ref.load(preset), max(lengths), lengths, spare)


def test_tokens_past_the_cache_get_nan(k31):
    logits = decode(decoder_of(k31, 4, 6), embeddings_for(k31, 8), [4, 4])
    assert logits[0].isnan().all(-1).tolist() == [False] * 6 + [True] * 2


@pytest.mark.parametrize("leaky", [False, True])
def test_the_vision_graph_takes_mixed_items_and_padding(leaky):
    model = small_model("kimi-k2.5", attend_across_items=leaky)
    grids, padding = torch.tensor([[1, 4, 6], [3, 2, 4]]), 0 if leaky else 5
    pixels = torch.randn(48 + padding, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    graph = VisionGraph(portable_copy(model, Part(), torch.float64), [], torch.float64, None)
    geometry = plan_geometry(grids, model.config.vision, padding=padding)
    features = graph({"pixel_values": pixels.double(), **geometry._asdict()})["image_features"]
    assert_close(features, model.encode_media(pixels[:48], grids), **EXACT)


@given(st.integers(1, 12), st.integers(1, 14), st.integers(0, 99))
def test_keys_are_chosen_alike_even_on_ties(keys, top_k, seed):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(-1, 2, (1, 6, keys), generator=generator).float()
    mask = torch.rand(1, 6, keys, generator=generator) < 0.7
    ours, golden = (choose(scores, mask, top_k) for choose in (top_keys_unsorted, top_keys))
    assert ours.sort().values.tolist() == golden.sort().values.tolist()


@pytest.mark.parametrize("tokens", [2, 7], ids=["gathered", "every expert"])
def test_an_unchosen_expert_has_no_effect_even_if_it_overflows(tokens):
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, 5), (tokens, 2), (9, 3, 5), (9, 3, 5), (9, 5, 3)
    x, weights, *stacks = (torch.randn(s, generator=generator).double() for s in shapes)
    chosen = torch.rand(tokens, 8, generator=generator).topk(2).indices
    stacks[1][8] = torch.inf
    arguments = x, chosen, weights, *stacks
    assert_close(fixed_shape_experts(*arguments), routed_experts(*arguments), **EXACT)
