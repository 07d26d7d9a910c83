"""The traffic that `check` gives a serving engine. No engine is needed."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kimi_ref.backends import Capabilities, Request, Traffic
from kimi_ref.backends.checking.drawing import drawn_shapes, smallest
from kimi_ref.backends.checking.drawing_traffic import standard_traffic, traffics
from kimi_ref.backends.checking.traffic import ALONE
from kimi_ref.backends.serving.served import in_request_order, tally
from kimi_ref.backends.serving.workload import Job, Workload
from kimi_ref.presets import get_preset

CONFIG = get_preset("kimi-k3-tiny").config
TEXT = Capabilities(traffic=True, prefix_block=16)
EVERYTHING = replace(TEXT, images=True, clips=True, drafts=True)


@given(st.sampled_from([TEXT, EVERYTHING]), st.data())
def test_drawn_traffic_is_what_the_engine_takes_and_what_it_says(able, data):
    traffic = data.draw(traffics(CONFIG, able))
    tensors = traffic.inputs(CONFIG)
    workload = Workload.of(tensors)
    torch.testing.assert_close(workload.tensors(), tensors, rtol=0, atol=0)
    assert able.drafts or not workload.drafts
    shared = [request.shared for request in traffic.requests]
    longest = workload.jobs[shared.index(max(shared))]
    for request, job in zip(traffic.requests, workload.jobs, strict=True):
        assert able.images or not job.images
        assert all(0 <= token < CONFIG.text.vocab_size for token in job.ids)
        assert job.prompt[: request.shared] == longest.prompt[: request.shared]
        assert len(job.answer) == request.steps + 1
        placed = [at for i in job.images for at in range(i.start, i.start + i.length)]
        assert placed == [at for at, id in enumerate(job.ids) if id == CONFIG.media_token_id]
        if workload.drafts and placed:  # or a draft would hold placeholders
            assert not {*job.answer} & {*job.prompt[: placed[-1]]}
        assert len(job.prompt) == request.shared + request.tokens + len(placed)


def test_draws_reach_each_feature():
    drawn = drawn_shapes(CONFIG, EVERYTHING, 40, seed=0)
    assert any(t.chunk and len(t.requests) > 1 for t in drawn)
    assert any(sum(r.shared >= EVERYTHING.prefix_block for r in t.requests) > 1 for t in drawn)
    assert any(r.delay == ALONE for t in drawn for r in t.requests)
    assert any(r.grids for t in drawn for r in t.requests)
    assert any(t.drafts and r.steps > 1 for t in drawn for r in t.requests)


def test_the_answer_keeps_as_much_of_each_draft_as_was_asked():
    traffic = Traffic(requests=[Request(tokens=12, steps=6)], drafts=4, kept=2)
    (job,) = Workload.of(traffic.inputs(CONFIG)).jobs
    for start in (0, 3):
        draft = job.prompt[job.prompt.index(job.answer[start]) + 1 :][:3]
        agrees = [a == b for a, b in zip(draft, job.answer[start + 1 :], strict=False)]
        assert agrees == [True, True, False]


def test_traffic_shrinks_to_what_the_failure_needs():
    def fails(traffic):
        first, *later = traffic.requests
        return first.tokens >= 3 and any(r.grids and r.delay for r in later)

    mixed = standard_traffic(CONFIG, EVERYTHING)[0]
    assert smallest(mixed, fails, CONFIG) == Traffic(
        requests=[Request(tokens=3), replace(mixed.requests[-1], tokens=1)]
    )


def test_a_request_joins_after_its_delay_or_when_the_engine_falls_idle():
    events, left = [], [0]

    def submit(n, job):
        events.append(n)
        left[0] = max(left[0], len(job.answer))

    def step():
        events.append("pass")
        left[0] -= 1
        return left[0] > 0

    jobs = [Job([1], [2] * 3), Job([1], [2], delay=1), Job([1], [2], delay=ALONE)]
    Workload(tuple(jobs)).drive(submit, step)
    assert events == [0, "pass", 1, "pass", "pass", 2, "pass"]


def test_an_engine_that_runs_other_tokens_than_it_was_given_fails():
    workload = Workload((Job([5, 6, 7], [8, 0]), Job([5, 6, 9], [0])))
    trace = {
        "input_ids": torch.tensor([5, 6, 7, 8, 3, 9]),
        "previous_rows": torch.tensor([-1, 0, 1, 2, 3, 1]),
    }
    reached = tally(workload, trace)
    assert reached["tokens taken from the prefix cache"] == 2
    assert reached["draft tokens rejected"] == 1
    trace["previous_rows"][-1] = 0
    with pytest.raises(RuntimeError, match="request 1 never ran token 9 at position 2"):
        tally(workload, trace)


def test_images_that_were_encoded_out_of_turn_are_put_back_and_others_fail():
    requests = [Request(grids=[(1, 2, 2)]), Request(grids=[(2, 2, 4)])]
    workload = Workload.of(Traffic(requests=requests).inputs(CONFIG))
    first, second = (job.images[0] for job in workload.jobs)

    def encoded(*images):
        pixels = torch.cat([image.pixel_values for image in images]).bfloat16()
        return {
            "pixel_values": pixels,
            "grid_thws": torch.tensor([image.grid for image in images]),
            "vision_tower.patch_embed": pixels.flatten(1),
            "mm_projector": torch.cat([i.pixel_values[: i.length, 0, 0] for i in images]),
            "input_ids": torch.arange(20),
        }

    put_back = in_request_order(workload, encoded(second, first))
    torch.testing.assert_close(put_back, encoded(first, second), rtol=0, atol=0)
    for wrong in ([first], [first, replace(second, grid=(2, 4, 2))]):
        with pytest.raises(RuntimeError, match="other images than the requests hold"):
            in_request_order(workload, encoded(*wrong))
