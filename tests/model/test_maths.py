"""The model against a second, plain statement of its maths, and against figures worked by hand."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kimi_ref
from kimi_ref.common.norm import rms_norm
from kimi_ref.presets import PRESETS
from kimi_ref.settings import replace_field
from kimi_ref.text.kda import kda_log_decay, l2_norm
from kimi_ref.text.mla import softmax_scale
from kimi_ref.text.moe import choose_experts
from kimi_ref.text.rope import rope_frequencies
from tests.model import plain
from tests.model.drawing import (
    assert_same,
    draw_model,
    every_release,
    few,
    grids,
    media,
    tiny,
    words,
)


def assert_plain(model, item_grids=()):
    ids, items = words(model, 1, 15), media(item_grids) if item_grids else {}
    if item_grids:
        ids[0, 1 : 2 * len(item_grids) : 2] = model.config.media_token_id
    assert_same(model(ids, **items).logits[0], plain.logits(model, ids[0], **items))


@every_release
def test_each_tiny_preset_equals_plain_loops(release):
    vision = tiny(release).config.vision
    assert_plain(tiny(release), vision and [(1, 2, 8), (min(3, vision.max_frames), 4, 2)])


@every_release
@few
@given(st.data())
def test_drawn_configs_equal_plain_loops(release, data):
    model = draw_model(data, release)
    assert_plain(model, model.config.vision and data.draw(grids(model.config)))


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
@pytest.mark.parametrize("renormalize", [True, False])
def test_grouped_routing_without_a_query_latent_equals_plain_loops(scoring, renormalize):
    preset = PRESETS["kimi-vl-tiny"]
    moe = replace(preset.config.text.moe, experts=12, groups=4, top_groups=2)
    moe = replace(moe, scoring=scoring, renormalize=renormalize)
    config = replace_field(preset.config, "text.moe", moe)
    assert config.text.mla.q_rank is None
    assert_plain(kimi_ref.load(replace(preset, config=config)))


def test_groups_rank_by_their_two_best():
    assert choose_experts(torch.tensor([[0.9, 0.0, 0.6, 0.59]]), 1, 2, 1).tolist() == [[2]]


def test_excluded_experts_lose_to_negative_scores():
    biased = torch.tensor([[0.9, 0.8, 0.2, 0.1]]) - 2
    assert choose_experts(biased, 2, 2, 1).tolist() == [[0, 1]]


def test_yarn_doubles_the_softmax_scale_of_k25():
    mla = PRESETS["kimi-k2.5"].config.text.mla
    assert softmax_scale(mla) * 192**0.5 == pytest.approx(2.00, abs=0.005)
    deepseek = replace_field(mla, "rope.yarn.factor", 40.0)
    assert softmax_scale(deepseek) * 192**0.5 == pytest.approx(1.87, abs=0.005)


def test_the_default_beta_fast_would_move_pairs_9_to_19_of_k2():
    rope = PRESETS["kimi-k2"].config.text.mla.rope
    defaulted = replace_field(rope, "yarn.beta_fast", 32.0)
    moved = ~torch.isclose(rope_frequencies(64, rope), rope_frequencies(64, defaulted), 1e-12, 0)
    assert moved.nonzero().flatten().tolist() == list(range(9, 20))


def test_the_two_decays_at_zero():
    zeros = torch.zeros(1, 1, 1, 1), torch.zeros(1), torch.zeros(1)
    assert kda_log_decay(*zeros, -5.0).item() == -2.5
    assert kda_log_decay(*zeros).item() == pytest.approx(-math.log(2))


def test_l2_eps_joins_the_sum_of_squares():
    assert_same(
        l2_norm(torch.full([128], 1e-3, dtype=torch.float64)),
        torch.full([128], 129**-0.5, dtype=torch.float64),
    )


def test_the_latent_eps_shows_on_small_latents():
    x, one = torch.full([8], 1e-3), torch.ones(8)
    ours = rms_norm(x, one, PRESETS["kimi-k3"].config.text.mla.latent_eps)
    assert (ours / rms_norm(x, one, 1e-5))[0].item() == pytest.approx(2.35, abs=0.005)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_k3s_vision_eps_is_the_same_in_every_dtype(dtype):
    norm = tiny("kimi-k3", dtype).vision_tower.encoder.final_layernorm
    out = norm(torch.full([32], 2.0**-12, dtype=dtype)) / norm.weight
    assert out.tolist() == pytest.approx([3**-0.5] * 32, rel=0.01)
