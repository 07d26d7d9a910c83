"""A sequence's logits depend on its own earlier tokens and on nothing else."""

from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from tests.model.drawing import assert_same, draw_model, every_release, few, prompt, tiny, words

# Hypothesis tries the first of each list first, so that one is not the trivial one.
some_lengths = st.lists(st.sampled_from([2, 1, 3, 5, 11, 34]), min_size=1, max_size=2).map(
    lambda drawn: [13, *drawn]
)


@every_release
@few
@given(st.data())
def test_later_tokens_do_not_change_earlier_logits(release, data):
    model = draw_model(data, release)
    ids, cut = words(model, 2, 40), data.draw(st.integers(1, 39))
    other = torch.cat([ids[:, :cut], ids[:, cut:] + 1], 1)
    first, second = model(ids).logits, model(other).logits
    assert_same(first[:, :cut], second[:, :cut])
    assert not torch.allclose(first[:, cut], second[:, cut])


@every_release
@few
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 12, 33]), min_size=2, max_size=4))
def test_any_split_into_steps_equals_one_pass(release, data, steps):
    model = draw_model(data, release)
    ids, parts, cache = words(model, 2, sum(steps)), [], None
    for step in ids.split(steps, 1):
        logits, cache = model(step, cache=cache)
        parts.append(logits)
    whole = model(ids)
    assert_same(torch.cat(parts, 1), whole.logits)
    assert_same(cache.layers, whole.cache.layers)


@every_release
@few
@given(st.data(), some_lengths)
def test_a_sequence_alone_equals_itself_padded_and_packed_then_decoded(release, data, lengths):
    model = draw_model(data, release)
    prompts, following = [words(model, n) for n in lengths], words(model, len(lengths), 2)
    alone = [model(torch.cat(ids)[None]).logits[0] for ids in zip(prompts, following, strict=True)]
    prefills, decodes = torch.cat([x[:-2] for x in alone]), torch.stack([x[-2:] for x in alone])

    for side in ("left", "right"):
        ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side=side)
        logits, cache = model(ids.abs(), attention_mask=(ids >= 0).long())
        assert_same(logits[ids >= 0], prefills)
        assert_same(model(following, cache=cache).logits, decodes)

    edges = torch.tensor([0, *accumulate(lengths)])
    logits, cache = model(torch.cat(prompts)[None], cu_seqlens=edges)
    assert_same(logits[0], prefills)
    step = model(following.view(1, -1), cu_seqlens=2 * torch.arange(len(edges)), cache=cache)
    assert_same(step.logits.view_as(decodes), decodes)


@every_release
def test_a_packed_step_may_mix_a_prefill_a_decode_and_a_pause(release):
    model = tiny(release)
    rows, done, ends = words(model, 3, 20), [0, 19, 7], [20, 20, 7]
    expected, cache = model(rows).logits, None
    for starts, stops in pairwise([[0, 0, 0], done, ends]):
        places = torch.arange(20)
        new = (places >= torch.tensor(starts)[:, None]) & (places < torch.tensor(stops)[:, None])
        edges = torch.tensor([0, *new.sum(1).cumsum(0)])
        logits, cache = model(rows[new][None], cu_seqlens=edges, cache=cache)
        assert_same(logits[0], expected[new])


@every_release
def test_padding_may_be_anywhere_and_hold_anything(release):
    model = tiny(release)
    ids, real = words(model, 2, 24), torch.rand(2, 24) < 0.7
    embeds = model.decoder.embed_tokens(ids).masked_fill(~real[..., None], torch.nan)
    first, cache = model(inputs_embeds=embeds[:, :20], attention_mask=real[:, :20])
    # The mask may also cover the cached tokens, as transformers' does.
    rest = model(inputs_embeds=embeds[:, 20:], attention_mask=real, cache=cache).logits
    for row, logits in enumerate(torch.cat([first, rest], 1)):
        assert_same(logits[real[row]], model(ids[row, real[row]][None]).logits[0])


@pytest.mark.parametrize("release", ["kimi-vl", "kimi-k2"])
def test_explicit_positions_matter_only_by_their_differences(release):
    model = tiny(release)
    ids, positions = words(model, 2, 9), torch.arange(9)[None]
    usual = model(ids).logits
    assert_same(model(ids, position_ids=positions + torch.tensor([[-4], [900]])).logits, usual)
    assert not torch.allclose(model(ids, position_ids=2 * positions).logits, usual)


@every_release
def test_the_layers_can_be_called_one_at_a_time(release):
    model = tiny(release)
    ids = words(model, 2, 15)
    x, blocks = model.decoder.embed_tokens(ids), ()
    for layer in model.decoder.layers:
        x, blocks, _ = layer(x, blocks)
    assert_same(model.head(model.decoder.finish(x, blocks)), model(ids).logits)


def test_logit_positions_keep_those_tokens():
    model = tiny("kimi-k3")
    inputs = prompt(model)
    whole = model(**inputs).logits
    assert_same(model(**inputs, logit_positions=torch.tensor([0, -1])).logits, whole[:, [0, -1]])
    own = model(**inputs, logit_positions=torch.tensor([[2], [5]])).logits
    assert_same(own[:, 0], whole[[0, 1], [2, 5]])
