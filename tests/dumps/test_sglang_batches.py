"""Requests from the batch metadata that SGLang's dumper saves."""

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.dumps.sglang_batches import Batch, batch_segments
from kimi_ref.parity.dumps.traffic import Segment
from tests.dumps.test_engines import dump_file

LAYER = "model.layers.1.self_attn"


def batch(**requests):
    """Each request is the position of its first row, and its rows' ids."""
    spans = [range(start, start + len(ids)) for start, ids in requests.values()]
    tokens = [token for _, ids in requests.values() for token in ids]
    return Batch([*requests], [s.stop for s in spans], [p for s in spans for p in s], tokens)


def test_requests_join_leave_and_change_places():
    passes = [batch(a=(0, [1, 2])), batch(b=(0, [5, 6]), a=(2, [3])), batch(b=(2, [7]))]
    assert batch_segments(passes) == [
        [Segment(0, 0, 2)],
        [Segment(1, 0, 2), Segment(0, 2, 1)],
        [Segment(1, 2, 1)],
    ]


def test_a_name_that_is_used_again_is_a_new_request():
    passes = [batch(a=(0, [1, 2])), batch(a=(0, [8])), batch(a=(1, [9]))]
    assert [found[0].request for found in batch_segments(passes)] == [0, 1, 1]


def test_a_cached_prefix_is_spelt_out_where_only_one_fits():
    passes = [batch(a=(0, [1, 2, 3]), b=(0, [1, 2, 4]), short=(0, [9])), batch(c=(2, [7]))]
    assert batch_segments(passes)[1] == [Segment(3, 2, 1, [1, 2, 7])]


@pytest.mark.parametrize(
    ("passes", "cause"),
    [
        ([batch(a=(0, [1, 2]), b=(0, [3, 4])), batch(c=(2, [7]))], "2 different earlier prompts"),
        ([batch(a=(0, [1])), batch(c=(2, [7]))], "no request in the dump computed them"),
        ([Batch(["a"], [4], [4, 5, 5], [1, 2, 3])], "speculation"),  # a tree of drafts
        ([Batch(["a"], [3], [0, 1], [1, 2])], "do not count up to its length of 3"),
        ([Batch(["a", "b"], [1, 1], [0], [1])], "those of request 'b'"),
        ([Batch(["a"], [1, 1], [0], [1])], "lengths disagree in pass 0"),
    ],
)
def test_what_the_metadata_leaves_open_is_refused(passes, cause):
    with pytest.raises(InputError, match=cause):
        batch_segments(passes)


def write_batch(folder, step, found, index=0, **taps):
    values = {name: torch.tensor(x) for name, x in found._asdict().items() if name != "rids"}
    values |= {"rids": found.rids, "req_pool_indices": torch.arange(len(found.rids))} | taps
    for n, (name, value) in enumerate(values.items(), index):
        dump_file(folder, value, step=step, rank=0, dump_index=n, name=name)


def test_a_folder_of_traffic_is_judged_and_a_wrong_row_is_located(tmp_path):
    golden, port = kimi_ref.load("kimi-k2-tiny"), kimi_ref.load("kimi-k2-tiny", torch.float32)
    ids = {"a": [1, 2, 3, 4], "b": [1, 2, 7, 8]}
    rows = {n: kimi_ref.trace(port, input_ids=torch.tensor([x]))[LAYER][0] for n, x in ids.items()}
    passes = [{"a": slice(0, 3)}, {"b": slice(2, 3), "a": slice(3, 4)}, {"b": slice(3, 4)}]

    def judged(folder):
        for step, spans in enumerate(passes):
            found = batch(**{n: (span.start, ids[n][span]) for n, span in spans.items()})
            tap = torch.cat([rows[n][span] for n, span in spans.items()])
            write_batch(folder, step, found, **{f"non_intrusive__{LAYER}.output": tap})
        return kimi_ref.diff(golden, folder)

    assert judged(tmp_path / "honest").verdict == "pass"
    rows["b"][3] = rows["a"][3]
    report = judged(tmp_path / "wrong")
    assert report.first_failure == LAYER
    assert "request 1" in str(report) and "position 3" in str(report)


def test_a_dummy_pass_within_a_step_is_refused(tmp_path):
    for index in (0, 10):
        write_batch(tmp_path, 0, batch(a=(0, [1, 2])), index)
    with pytest.raises(InputError, match="--disable-flashinfer-autotune"):
        open_dump(tmp_path)
