import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.model.drawing import every_release, media, tiny, words


def greedy(model, ids, count, **inputs):
    """With no cache: the whole sequence again for every token."""
    features = model.encode_media(**inputs) if inputs else None
    x = model.embed(ids, model.plan(ids, grid_thws=inputs.get("grid_thws")).prompt, features)
    tokens = []
    for _ in range(count):
        tokens.append(model(inputs_embeds=x).logits[:, -1:].argmax(-1))
        x = torch.cat([x, model.decoder.embed_tokens(tokens[-1])], 1)
    return torch.cat(tokens, 1)


@every_release
def test_generate_takes_the_likeliest_token_each_time(release):
    model = tiny(release)
    ids, items = words(model, 1, 11), media([(1, 2, 4)]) if model.config.vision else {}
    if items:
        ids[0, 4] = model.config.media_token_id
    assert torch.equal(model.generate(ids, 4, **items), greedy(model, ids, 4, **items))


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-k3.1"])
def test_padded_packed_and_cached_prompts_continue_as_they_do_alone(release):
    model = tiny(release)
    prompts = [words(model, 2), words(model, 15)]
    alone = torch.cat([model.generate(ids[None], 3) for ids in prompts])
    for side in ("left", "right"):
        ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side=side)
        assert torch.equal(model.generate(ids.abs(), 3, attention_mask=ids >= 0), alone)
    packed = model.generate(torch.cat(prompts)[None], 3, cu_seqlens=torch.tensor([0, 2, 17]))
    assert torch.equal(packed, alone)
    prefix = model(prompts[1][None, :9]).cache
    assert torch.equal(model.generate(prompts[1][None, 9:], 3, cache=prefix), alone[1:])


def test_generate_counts_on_from_explicit_positions():
    model = tiny("kimi-k2")
    ids = words(model, 1, 6)
    shifted = model.generate(ids, 5, position_ids=torch.arange(50, 56)[None])
    assert torch.equal(shifted, model.generate(ids, 5))


def test_a_finished_sequence_repeats_its_eos_until_all_have_finished():
    model = tiny("kimi-k2")
    ids = words(model, 2, 6)
    free = model.generate(ids, 4).tolist()
    eos = free[0][1]
    assert eos not in [free[0][0], *free[1]]
    assert model.generate(ids, 4, eos).tolist() == [[free[0][0], eos, eos, eos], free[1]]
    assert model.generate(ids[:1], 4, eos).tolist() == [free[0][:2]]
    assert model.generate(ids, 0).shape == (2, 0)
