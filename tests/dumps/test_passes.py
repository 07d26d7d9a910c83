"""How the recorder works out serving traffic. `tests/judge/test_traffic.py` judges it."""

import pytest
import torch
from torch import nn

import kimi_ref
from kimi_ref import InputError, Segment


class Engine(nn.Module):
    """Takes flat rows, as serving engines do. Its one tap shows which token a row holds."""

    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding.from_pretrained(torch.arange(99.0)[:, None].repeat(1, 3))

    def forward(self, input_ids, positions, metadata=None):
        self.embed_tokens(input_ids)


def by_positions(*passes):
    with kimi_ref.record(engine := Engine()) as dump:
        for positions in passes:
            engine(torch.tensor(positions) + 1, torch.tensor(positions))
    return dump


@pytest.mark.parametrize(
    ("passes", "previous", "requests"),
    [
        ([[0, 1, 2, 0], [1, 3], [4]], [-1, 0, 1, -1, 3, 2, 5], [0, 0, 0, 1, 1, 0, 0]),
        ([[0, 1, 2], [3, 0, 1], [2]], [-1, 0, 1, 2, -1, 4, 5], [0, 0, 0, 0, 1, 1, 1]),
        ([[0, 1], [2, 3, 4], [3, 4]], [-1, 0, 1, 2, 3, 2, 5], [0] * 7),
    ],
    ids=["one leaves", "one joins", "drafts"],
)
def test_positions_that_leave_one_reading(passes, previous, requests):
    dump = by_positions(*passes)
    assert dump["previous_rows"].tolist() == previous and dump["request_ids"].tolist() == requests
    assert dump["step_lengths"].tolist() == list(map(len, passes))


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([[0, 1, 0, 1], [2, 2]], "position 2 of pass 1 could continue several"),
        ([[0, 1, 0, 1, 2], [2, 3]], "position 3 of pass 1 could continue several"),
        ([[0, 1, 2, 3, 0, 1, 2], [1, 2]], "position 1 of pass 1 could continue several"),
        ([[0, 1], [5]], "no recorded row leads to position 5"),
        ([[0, 0, 0], [0], [0]], "may be a warm-up"),
    ],
    ids=["equal lengths", "two decodes or a chunk", "whose prefix", "a gap", "a warm-up"],
)
def test_positions_that_do_not_are_refused(passes, message):
    with pytest.raises(InputError, match=message):
        by_positions(*passes)["input_ids"]


def served(*passes, padding=0):
    """Each pass is a list of segments with their tokens, or None for a dummy pass."""
    engine = Engine()
    with kimi_ref.record(engine, traffic=lambda given: given["metadata"]) as dump:
        for segments in passes:
            rows = [x for s in segments or () for x in s.tokens[s.start : s.start + s.length]]
            ids = torch.tensor(rows + [0] * (padding or not rows))
            engine(ids, torch.zeros_like(ids), segments)
            dump.add("logits", torch.zeros(len(segments or "x"), 5))
    return dump


def test_dummy_passes_and_padding_are_left_out():
    a, b = [11, 12, 13], [21, 22]
    dump = served(
        None,
        [Segment("a", 0, 2, a)],
        None,
        [Segment("b", 0, 2, b), Segment("a", 2, 1, a)],
        padding=3,
    )
    assert dump["input_ids"].tolist() == dump["embed_tokens"][:, 0].tolist() == [11, 12, 21, 22, 13]
    assert dump["previous_rows"].tolist() == [-1, 0, -1, 2, 1]
    assert dump["logit_positions"].tolist() == [1, 3, 4] and len(dump["logits"]) == 3
    assert "position_ids" not in dump  # the requests say where each row stands


def test_a_prefix_may_come_from_later_rows_of_the_same_pass():
    dump = served([Segment("b", 2, 1, [1, 2, 9]), Segment("a", 0, 3, [1, 2, 3])])
    assert dump["previous_rows"].tolist() == [2, -1, 1, 2]


@pytest.mark.parametrize(("slots", "row"), [([10, 11, 30], 1), ([20, 21, 30], 3), (None, 3)])
def test_slots_tell_apart_a_prefix_that_was_computed_twice(slots, row):
    twice = [Segment("a", 0, 2, [1, 2], [10, 11]), Segment("b", 0, 2, [1, 2], [20, 21])]
    assert served(twice, [Segment("c", 2, 1, [1, 2, 3], slots)])["previous_rows"][-1] == row


def test_a_prefix_that_no_recorded_row_holds_is_refused():
    """Not while recording, since another node's recording may supply it."""
    dump = served([Segment("a", 0, 2, [1, 2])], [Segment("b", 2, 1, [1, 7, 3])])
    with pytest.raises(InputError, match="continues from a cache, but no recorded rows lead there"):
        kimi_ref.diff(kimi_ref.load("kimi-k2-tiny"), dump)


def test_a_branch_that_was_dropped_cannot_be_resumed_unannounced():
    port, ids = kimi_ref.load("kimi-k2-tiny", torch.float32), torch.tensor([[1, 2]])
    with (
        pytest.raises(InputError, match="resumes a branch that was dropped"),
        kimi_ref.record(port),
    ):
        root = port(ids).cache
        left = port(ids, cache=root).cache
        port(ids + 1, cache=root)
        port(ids, cache=left)
