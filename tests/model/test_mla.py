import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_ref.common.op import Op
from kimi_ref.fast import attention
from kimi_ref.model import Kimi
from kimi_ref.settings import replace_field
from kimi_ref.text.indexer import top_keys
from kimi_ref.text.mla import MLA, absorbed_mla, expanded_mla
from tests.model import plain
from tests.model.drawing import (
    assert_same,
    draw_model,
    every_release,
    few,
    normal,
    prompt,
    seeds,
    tiny,
    words,
)


def changed(model, field, value):
    """The same weights under another config, less those that it has no use for."""
    other = Kimi(replace_field(model.config, field, value)).double().requires_grad_(False)
    assert not other.load_state_dict(model.state_dict(), strict=False).missing_keys
    return other


@given(st.integers(1, 9), st.integers(0, 9), st.integers(1, 3), seeds)
def test_the_absorbed_function_equals_the_expanded_one(tokens, cached, heads, seed):
    torch.manual_seed(seed)
    keys = cached + tokens
    args = normal(2, tokens, heads, 7), normal(2, keys, 6), normal(2, keys, 4), normal(heads * 8, 6)
    assert expanded_mla(*args, 0.3).shape == (2, tokens, heads, 5)
    assert_same(absorbed_mla(*args, 0.3), expanded_mla(*args, 0.3))


@every_release
@few
@given(st.data())
def test_absorbed_decoding_continues_an_expanded_prefill(release, data):
    model = draw_model(data, release)
    absorbed, ids = changed(model, "text.mla.absorbed", True), words(model, 2, 12)
    cut = data.draw(st.integers(1, 11))
    expected = model(ids).logits
    assert_same(absorbed(ids).logits, expected)
    assert_same(absorbed(ids[:, cut:], cache=model(ids[:, :cut]).cache).logits, expected[:, cut:])


@every_release
@few
@given(st.data())
def test_no_rotation_equals_an_identity_table(release, data):
    model = draw_model(data, release)
    unrotated, ids = changed(model, "text.mla.rope", None), words(model, 2, 9)
    expected = unrotated(ids).logits

    def identity(positions, dtype):
        ones = torch.ones(*positions.shape, model.config.text.mla.rope_dim // 2, dtype=dtype)
        return ones, 0 * ones

    for module in list(unrotated.modules()):
        if isinstance(module, MLA):
            module.table = Op(identity)
    assert_same(unrotated(ids).logits, expected)
    rotates = model.config.text.mla.rope is not None
    assert torch.allclose(model(ids).logits, expected) != rotates


@settings(max_examples=2 * few.max_examples)
@given(st.data())
def test_sparse_attention_is_dense_until_the_keys_no_longer_fit(data):
    model = draw_model(data, "kimi-k3.1")
    fit = model.config.text.indexer.top_k
    ids = words(model, 2, fit + 4)
    sparse, dense = model(ids).logits, changed(model, "text.sparse_layers", ())(ids).logits
    assert_same(sparse[:, :fit], dense[:, :fit])
    assert not torch.allclose(sparse[:, fit:], dense[:, fit:])


@settings(max_examples=2 * few.max_examples)
@given(st.data(), st.integers(10, 30))
def test_sparse_attention_equals_a_loop_over_queries(data, tokens):
    model = draw_model(data, "kimi-k3.1")
    text = model.config.text
    mla, x = model.decoder.layers[text.sparse_layers[0]].self_attn, normal(1, tokens, text.width)
    assert_same(mla(x)[0][0], plain.mla(mla.state_dict(), text.mla, x[0], text.indexer))


def test_keys_with_negative_scores_outrank_hidden_ones_and_ties_go_to_the_earlier():
    scores = torch.tensor([[[-3.0, -1.0, -2.0, 0.0], [0.0, 0.0, 0.0, 0.0], [5.0, -1.0, 5.0, 5.0]]])
    mask = torch.tensor([[[1, 1, 1, 0], [1, 1, 1, 1], [0, 1, 0, 0]]]).bool()
    assert top_keys(scores, mask, 2).tolist() == [[[1, 2], [0, 1], [1, -1]]]


@pytest.mark.parametrize("release", ["kimi-k2.5", "kimi-k3.1"])
def test_attention_in_blocks_equals_attention_whole(release, monkeypatch):
    model = tiny(release)
    inputs = prompt(model, 20) | {"attention_mask": torch.arange(20) >= torch.tensor([[0], [2]])}
    whole = model(**inputs).logits
    monkeypatch.setattr(attention, "BLOCK_SCORES", 200)
    assert len(attention.query_blocks(23, 2 * 23)) > 2
    assert_same(model(**inputs).logits, whole)


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-linear", "kimi-k3.1"])
def test_attention_modules_decode_on_their_own_without_a_layout(release):
    for layer in tiny(release).decoder.layers[-3:]:
        x = normal(2, 16, len(layer.input_layernorm.weight))
        first, cache = layer.self_attn(x[:, :13])
        rest, _ = layer.self_attn(x[:, 13:], cache=cache)
        assert_same(torch.cat([first, rest], 1), layer.self_attn(x)[0])
