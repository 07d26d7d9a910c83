from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from kimi_ref.text.kda import chunked_kda, l2_norm, recurrent_kda, short_conv
from kimi_ref.text.kda_chunks import textbook_chunked_kda
from tests.model.drawing import assert_same, normal, seeds

every_form = pytest.mark.parametrize("kda", [recurrent_kda, textbook_chunked_kda, chunked_kda])
decays = st.tuples(st.floats(0, 80), st.floats(0, 80))


def inputs(batch, tokens, decay=(0, 1), repeated=False, heads=2, key=5, value=3):
    q, k = (l2_norm(normal(batch, tokens, heads, key)) for _ in "qk")
    beta = normal(batch, tokens, heads).sigmoid()
    if repeated:
        k, beta = k[:, :1].expand_as(k), 1 - 1e-3 * beta
    log_decay = -torch.empty_like(q).uniform_(min(decay), max(decay))
    return q, k, normal(batch, tokens, heads, value), log_decay, beta


@given(st.integers(1, 140), decays, st.booleans(), st.booleans(), st.integers(1, 70), seeds)
@example(130, (80, 80), False, True, 64, 0)
@example(130, (0, 80), True, True, 64, 0)
@example(129, (0, 0), True, False, 128, 0)
def test_chunked_equals_recurrent(tokens, decay, repeated, dirty, chunk_size, seed):
    torch.manual_seed(seed)
    args = *inputs(2, tokens, decay, repeated), normal(2, 2, 5, 3) if dirty else None
    expected = recurrent_kda(*args)
    for kda in (textbook_chunked_kda, chunked_kda):
        assert_same(kda(*args), expected)
        assert_same(kda(*args, chunk_size=chunk_size), expected)


def test_the_recurrence_is_the_papers_formula():
    q, k, v, log_decay, beta = inputs(1, 9, heads=1)
    S = first = normal(5, 3)
    outputs = []
    for t in range(9):
        q_t, k_t, v_t, alpha_t = q[0, t, 0], k[0, t, 0], v[0, t, 0], log_decay[0, t, 0].exp()
        erase = torch.eye(5) - beta[0, t, 0] * k_t.outer(k_t)
        S = erase @ alpha_t.diag() @ S + beta[0, t, 0] * k_t.outer(v_t)
        outputs.append(S.T @ q_t / 5**0.5)
    out, last = recurrent_kda(q, k, v, log_decay, beta, first[None, None])
    assert_same((out[0, :, 0], last[0, 0]), (torch.stack(outputs), S))


@pytest.mark.parametrize("decay", [(0, 0), (0, 0.01), (0, 80), (80, 80)])
def test_chunked_stays_accurate_in_float32_on_one_repeated_key(decay):
    args = inputs(1, 300, decay, repeated=True)
    actual = chunked_kda(*(x.float() for x in args))
    torch.testing.assert_close(actual, recurrent_kda(*args), atol=2e-5, rtol=0, check_dtype=False)


@every_form
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.booleans(), seeds)
@example([1, 33, 0, 1], True, 0)
def test_packed_sequences_each_have_their_own_state(kda, lengths, dirty, seed):
    torch.manual_seed(seed)
    edges = [0, *accumulate(lengths)]
    args, state = inputs(1, edges[-1]), normal(len(lengths), 2, 5, 3) * dirty
    out, last = kda(*args, state if dirty else None, torch.tensor(edges, dtype=torch.int32))
    for n, (start, end) in enumerate(pairwise(edges)):
        alone = recurrent_kda(*(x[:, start:end] for x in args), state[n : n + 1])
        assert_same((out[:, start:end], last[n : n + 1]), alone)


@every_form
def test_a_value_written_at_full_strength_is_read_back(kda):
    _, k, v, log_decay, beta = inputs(1, 40)
    k = k / k.norm(dim=-1, keepdim=True)
    assert_same(kda(k, k, v, log_decay, torch.ones_like(beta))[0], v / 5**0.5)


@every_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_state_stays_in_float32(kda, dtype):
    out, state = kda(*(x.to(dtype) for x in inputs(2, 7)))
    assert (out.shape, out.dtype) == ((2, 7, 2, 3), dtype)
    assert (state.shape, state.dtype) == ((2, 2, 5, 3), torch.float32)


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.integers(1, 5), seeds)
def test_the_convolution_steps_over_padding_wherever_it_is(real, width, seed):
    torch.manual_seed(seed)
    real = torch.tensor([real])
    x, weight, history = normal(1, real.shape[1], 3), normal(3, 1, width), normal(1, width - 1, 3)
    out, kept = short_conv(x.masked_fill(~real[..., None], torch.nan), weight, history, real)
    line = torch.cat([history[0], x[real]])
    for t, row in enumerate(out[real]):
        assert_same(row, (line[t : t + width] * weight[:, 0].T).sum(0))
    assert_same(kept[0], line[int(real.sum()) :])
