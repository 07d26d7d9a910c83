"""Memory is counted at torch's allocator, so these are exact and take no timings."""

from functools import partial

import pytest
import torch

import kimi_ref
from benchmarks.measure import tensor_peak
from kimi_ref.fast import attention as blocks
from kimi_ref.text.indexer import select_keys
from kimi_ref.text.kda import chunked_kda
from kimi_ref.text.mla import absorbed_mla, expanded_mla
from kimi_ref.vision.encoder import item_attention, leaky_attention


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_QUERIES", 32)


def growth(prepare, size=128, factor=4):
    return tensor_peak(prepare(factor * size)) / tensor_peak(prepare(size))


def vision(attend, size, dtype):
    x = torch.ones(size, 2, 4, dtype=dtype)
    return partial(attend, x, x, x, torch.arange(size) * 2 // size, 1.0)


def mla(form, size, dtype, v_dim=4):
    ones = partial(torch.ones, dtype=dtype)
    q, latent, key = ones(2, size, 2, 6), ones(2, size, 5), ones(2, size, 2)
    return partial(form, q, latent, key, ones(2 * (4 + v_dim), 5), 1.0)


def indexer(size, dtype):
    q, keys = torch.ones(1, size, 2, 4, dtype=dtype), torch.arange(size)
    visible = lambda rows: (keys <= keys[rows, None])[None]  # noqa: E731
    return partial(select_keys, q, q[:, :, 0], q[..., 0], visible, 8)


def kda(size, dtype):
    x = torch.full((1, size, 2, 4), 0.5, dtype=dtype)
    return partial(chunked_kda, x, x, x, -x, x[..., 0])


MECHANISMS = {
    "vision attention": partial(vision, item_attention),
    "vision attention across items": partial(vision, leaky_attention),
    "expanded MLA": partial(mla, expanded_mla),
    "expanded MLA, values wider than keys": partial(mla, expanded_mla, v_dim=9),
    "absorbed MLA": partial(mla, absorbed_mla),
    "indexer": indexer,
    "KDA": kda,
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MECHANISMS)
def test_a_mechanism_needs_linear_memory(name, dtype):
    assert growth(partial(MECHANISMS[name], dtype=dtype)) < 4.2


def test_whole_attention_is_seen_to_be_quadratic():
    def whole(size):
        x = torch.ones(1, size, 2, 4)
        return partial(blocks.attention, x, x, x, 1.0)

    assert growth(whole) > 14


def test_many_heads_make_blocks_shorter(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_SCORES", 2**14)
    x = torch.ones(1, 64, 96, 1, dtype=torch.bfloat16)
    work = partial(item_attention, x[0], x[0], x[0], torch.zeros(64), 1.0)
    assert tensor_peak(work) < 16 * 2**14


def test_the_decoder_needs_memory_linear_in_tokens():
    model = kimi_ref.load("kimi-k3.1-tiny")
    assert growth(lambda size: partial(model, torch.arange(size)[None] % 250), 128, 8) < 8.1


def test_the_tower_needs_memory_linear_in_patches():
    model = kimi_ref.load("kimi-k3-tiny")

    def encode(size):
        pixels = torch.ones(size, 3, 14, 14, dtype=torch.float64)
        return partial(model.encode_media, pixels, torch.tensor([[1, 16, size // 16]]))

    assert growth(encode, 256, 8) < 8.1
