"""How media enters the prompt."""

import pytest
import torch

from kimi_ref import InputError
from tests.model.drawing import assert_same, every_tower, media, tiny

GRIDS, MEDIA, PAD = [(1, 2, 6), (1, 4, 4)], 253, 255  # 3 and 4 tokens


def split(items):
    pairs = zip(items["pixel_values"].split([12, 16]), items["grid_thws"].split(1), strict=True)
    return [{"pixel_values": pixels, "grid_thws": grid} for pixels, grid in pairs]


@every_tower
def test_single_and_repeated_placeholders_and_embeddings_agree(release):
    model, items = tiny(release), media(GRIDS)
    single = model(torch.tensor([[MEDIA, 5, 6, MEDIA]]), **items).logits
    repeated = torch.tensor([[*[MEDIA] * 3, 5, 6, *[MEDIA] * 4]])
    assert_same(model(repeated.int(), **items).logits, single)
    embeds = model.decoder.embed_tokens(repeated)
    embeds[repeated == MEDIA] = model.encode_media(**items)
    assert_same(model(inputs_embeds=embeds).logits, single)


@pytest.mark.parametrize("found", [0, 1, 3, 8])
def test_a_count_that_fits_neither_is_refused_with_both_numbers(found):
    with pytest.raises(InputError, match=rf"found {found} media placeholders; expected 2, .* or 7"):
        tiny("kimi-k3")(torch.tensor([[5, *[MEDIA] * found]]), **media(GRIDS))


@every_tower
@pytest.mark.parametrize(
    ("ids", "real"),
    [
        ([[1, MEDIA, 2], [MEDIA, 3, 4], [5, 6, 7]], ["011111", "111111", "000111"]),
        ([[PAD, MEDIA, 2], [MEDIA, 3, 4], [PAD, 6, 7]], ["001111", "111111", "000011"]),
        ([[1, MEDIA, PAD], [MEDIA, 3, 4], [5, 6, 7]], ["111100", "111111", "111000"]),
    ],
    ids=["unpadded", "left", "right"],
)
def test_rows_that_grow_unevenly_equal_each_row_alone_then_decoded(release, ids, real):
    model, items, ids = tiny(release), media(GRIDS), torch.tensor(ids)
    logits, cache = model(ids, attention_mask=ids != PAD, **items)
    assert ["".join(map(str, row)) for row in cache.layout.real.int().tolist()] == real
    step = model(torch.full((3, 1), 9), cache=cache).logits
    for row, own in enumerate([*split(items), {}]):
        alone = model(torch.tensor([[*ids[row, ids[row] != PAD], 9]]), **own).logits[0]
        assert_same(torch.cat([logits[row, cache.layout.real[row]], step[row]]), alone)


@pytest.mark.parametrize("edges", [[0, 2, 5], [0, 4, 10]], ids=["in ids", "in tokens"])
def test_packed_prompts_hold_media(edges):
    model, items, prompts = tiny("kimi-k3"), media(GRIDS), [[1, MEDIA], [2, MEDIA, 3]]
    ids = torch.tensor([[*prompts[0], *prompts[1]]])
    alone = [
        model(torch.tensor([row]), **own).logits
        for row, own in zip(prompts, split(items), strict=True)
    ]
    assert_same(model(ids, cu_seqlens=torch.tensor(edges), **items).logits, torch.cat(alone, 1))


@every_tower
def test_media_may_arrive_after_a_cached_prefix(release):
    model, items = tiny(release), media(GRIDS)
    ids, (first, second) = torch.tensor([[1, MEDIA, 2, MEDIA, 3]]), split(items)
    start, cache = model(ids[:, :3], **first)
    rest = model(ids[:, 3:], cache=cache, **second).logits
    assert_same(torch.cat([start, rest], 1), model(ids, **items).logits)


def test_kimi_vl_takes_grids_without_a_frame_count():
    model, items = tiny("kimi-vl"), media(GRIDS)
    flat = model.encode_media(items["pixel_values"], items["grid_thws"][:, 1:])
    assert_same(flat, model.encode_media(**items))
