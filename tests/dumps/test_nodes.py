"""Disaggregated serving: one node computes a prompt's cache, and another decodes from it."""

import pytest
import torch

import kimi_ref
from kimi_ref import Segment

IDS = torch.randint(3, 250, (2, 12), generator=torch.Generator().manual_seed(0))
PROMPT = 9


def recordings(tmp_path, transfer):
    port, paths = kimi_ref.load("kimi-linear-tiny", torch.float32), []

    def node(name, start, stop, cache):
        at = [start]

        def traffic(given):
            length = given["input_ids"].shape[1]
            return [Segment(f"{name}{n}", at[0], length, IDS[n].tolist()) for n in range(2)]

        paths.append(tmp_path / f"{name}.safetensors")
        with kimi_ref.record(port, paths[-1], traffic=traffic):
            for end in range(PROMPT + 1, stop + 1) if start else [stop]:
                cache, at[0] = port(IDS[:, at[0] : end], cache=cache).cache, end
        return cache

    node("decode", PROMPT, 12, transfer(node("prefill", 0, PROMPT, None)))
    return paths


def test_the_two_nodes_are_judged_as_one(tmp_path):
    model, (prefill, decode) = kimi_ref.load("kimi-linear-tiny"), recordings(tmp_path, lambda x: x)
    report = kimi_ref.diff(model, [prefill, decode])
    assert (report.verdict, report.part, report.taps[0].rows) == ("pass", None, IDS.numel())
    with pytest.raises(kimi_ref.InputError, match="give that node's recording and then this one"):
        kimi_ref.diff(model, decode)


def test_a_state_that_the_transfer_loses_is_located(tmp_path):
    def transfer(cache):
        first, second, *rest = cache.layers
        return cache._replace(layers=(first, second._replace(state=0 * second.state), *rest))

    report = kimi_ref.diff(kimi_ref.load("kimi-linear-tiny"), recordings(tmp_path, transfer))
    assert report.first_failure == "model.layers.1.self_attn"
    assert f"position {PROMPT}" in report.pattern[0]
