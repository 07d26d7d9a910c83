import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from kimi_ref.fast.tables import resampling_taps
from kimi_ref.vision.geometry import plan_geometry, token_counts
from kimi_ref.vision.rope2d import rope2d
from kimi_ref.vision.temporal_merge import temporal_merge
from tests.model.drawing import (
    assert_same,
    draw_model,
    every_tower,
    few,
    grids,
    media,
    normal,
    seeds,
    tiny,
)


@every_tower
@few
@given(st.data())
def test_features_depend_on_neither_company_order_workers_nor_padding(release, data):
    model = draw_model(data, release)
    vision, items = model.config.vision, [media([grid]) for grid in data.draw(grids(model.config))]
    alone = [model.encode_media(**item) for item in items]
    for item, features in zip(items, alone, strict=True):
        assert [len(features)] == token_counts(item["grid_thws"], vision)

    order = data.draw(st.permutations(range(len(items))))[::-1]
    cut = data.draw(st.integers(1, len(items) - 1))
    for share in (range(len(items)), order, order[:cut], order[cut:]):
        pixels, grid_thws = (torch.cat([items[n][name] for n in share]) for name in items[0])
        expected = torch.cat([alone[n] for n in share])
        assert_same(model.encode_media(pixels, grid_thws), expected)

    padding = data.draw(st.integers(1, 9))
    buffer = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, padding), value=torch.nan)
    geometry = plan_geometry(grid_thws, vision, padding=padding)
    assert_same(model.projector(model.vision_tower(buffer, geometry)), expected)


@given(st.integers(1, 8), st.tuples(st.integers(0, 500), st.integers(0, 500)), seeds)
def test_2d_rope_depends_only_on_relative_position(quarter, shift, seed):
    torch.manual_seed(seed)
    q, k, position = normal(6, 2, 4 * quarter), normal(6, 2, 4 * quarter), torch.randint(12, (6, 2))

    def scores(position):
        return torch.einsum("nhd,mhd->hnm", rope2d(q, position), rope2d(k, position))

    assert_same(scores(position + torch.tensor(shift)), scores(position))
    assert not torch.allclose(scores(position.flip(1)), scores(position))


def test_2d_rope_turns_the_first_pair_by_the_column_and_the_second_by_the_row():
    x = torch.tensor([[[1.0, 0.0] * 4]], dtype=torch.float64)
    angles = torch.tensor([3, 2, 0.03, 0.02], dtype=torch.float64)
    expected = torch.stack([angles.cos(), angles.sin()], 1).view(1, 1, 8)
    assert_same(rope2d(x, torch.tensor([[2, 3]])), expected)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@given(st.integers(1, 64), st.integers(1, 512))
def test_resampling_equals_torchs(mode, old, new):
    line, (index, weight) = normal(old), resampling_taps(old, new, mode, torch.float64)
    expected = F.interpolate(line.view(1, 1, 1, -1), (1, new), mode=mode).flatten()
    assert_same((line[index] * weight).sum(1), expected)


def test_the_merge_averages_frames_and_orders_a_block_by_patch():
    plan = plan_geometry(torch.tensor([[2, 2, 4]]), tiny("kimi-k3").config.vision)
    merged = temporal_merge(torch.arange(16.0)[:, None], plan.merge_index, plan.merge_weight)
    assert merged[..., 0].tolist() == [[4, 5, 8, 9], [6, 7, 10, 11]]


def test_the_exported_tower_runs_on_other_grids():
    model = tiny("kimi-k3", torch.float32)

    def arguments(*item_grids):
        items = media(item_grids)
        return items["pixel_values"].float(), model.plan_media(**items)

    traced = arguments((1, 4, 6), (2, 2, 4))
    varying = {0: torch.export.Dim.DYNAMIC}
    shapes = varying, type(traced[1])(*[varying] * len(traced[1]))
    graph = torch.export.export(model.vision_tower, traced, dynamic_shapes=shapes).module()
    for other in ([(1, 8, 10)], [(1, 4, 4), (1, 4, 8), (4, 6, 2)], [(1, 2, 2)]):
        args = arguments(*other)
        torch.testing.assert_close(graph(*args), model.vision_tower(*args), atol=2e-5, rtol=0)
