"""The probes reach every mechanism, catch the bugs that they are for, and pass honest runs."""

from functools import cache

import pytest
import torch
from hypothesis import given

import kimi_ref
from kimi_ref.parity.taps.idle import TOWER, idle_in_all, idle_mechanisms, mechanisms
from kimi_ref.parity.taps.inputs import plan_case
from kimi_ref.presets import PRESETS, RELEASES, get_preset
from kimi_ref.testing import presets
from kimi_ref.weights.config.write import context_length
from kimi_ref.weights.names import skeleton

load = cache(kimi_ref.load)


def planner(config):
    """A model that can lay inputs out, and holds no weights."""
    model = skeleton(config)
    model.like = torch.zeros(0)
    return model


def assert_each_mechanism_has_its_probe(config):
    model, probes = planner(config), kimi_ref.probes(config)
    left = {
        name: idle_mechanisms(config, plan_case(model, inputs), None, [])
        for name, inputs in probes.items()
    }
    assert [m.name for m in mechanisms(config) if m.idle in left[m.probe]] == []
    assert idle_in_all(list(left.values())) == []


@pytest.mark.parametrize("name", [name for name in PRESETS if name not in RELEASES] + ["kimi-k2.5"])
def test_each_mechanism_is_reached_by_the_probe_that_it_names(name):
    assert_each_mechanism_has_its_probe(get_preset(name).config)


@given(presets())
def test_drawn_configs_get_probes_that_they_accept(preset):
    model = planner(preset.config)
    assert all(plan_case(model, x).layout for x in kimi_ref.probes(preset.config).values())


@pytest.mark.parametrize(
    ("release", "expected"),
    [
        ("kimi-k2.5", ["RoPE at long range", "prefill in pieces", "packing"]),
        ("kimi-k3.1", ["KDA on parallel keys", "prefill in pieces", "packing"]),
    ],
)
def test_the_probing_set_is_told_what_only_the_probes_reach(release, expected):
    config = get_preset(f"{release}-tiny").config
    case = plan_case(planner(config), kimi_ref.probing_inputs(config))
    assert [line.split(" (")[0] for line in idle_mechanisms(config, case, None, [])] == expected


def test_a_run_without_media_does_not_hide_what_the_others_left_idle():
    no_clip = "time embedding and frame pooling (no clip)"
    runs = [
        [TOWER.idle, "100% of the experts (never chosen)"],
        [no_clip, "30% of the experts (never chosen)"],
    ]
    assert idle_in_all(runs) == [no_clip, "30% of the experts (never chosen)"]


def test_both_forms_of_placeholder_are_the_same_prompt():
    model = load("kimi-k2.5-tiny")
    probes = kimi_ref.probes(model.config)
    for name in ("image", "images", "clip"):
        once, expanded = probes[name], probes[f"{name}-expanded"]
        assert (once["input_ids"] == model.config.media_token_id).sum() == len(once["grid_thws"])
        assert expanded["input_ids"].numel() > once["input_ids"].numel()
        assert model(**once).logits.equal(model(**expanded).logits)


def test_probes_follow_the_seed_and_end_at_the_last_position():
    config = get_preset("kimi-k2.5-small").config
    first, again, other = (kimi_ref.probes(config, seed) for seed in (0, 0, 1))
    assert all(x.equal(again[name][key]) for name in first for key, x in first[name].items())
    assert not first["plain"]["input_ids"].equal(other["plain"]["input_ids"])
    assert list(first["plain"]) == ["input_ids"]
    assert first["far-positions"]["position_ids"].max() == context_length(config.text) - 1 == 262143


def judged(name, inputs, dtype=torch.bfloat16, mistake=None):
    port = load(name, dtype)
    port = kimi_ref.plant(port, mistake) if mistake else port
    return kimi_ref.diff(load(name), kimi_ref.trace(port, **inputs), diagnose=bool(mistake))


@pytest.mark.parametrize(
    ("name", "probe", "mistake"),
    [
        ("kimi-linear-tiny", "chunked-prefill", "multi-token-step-drops-cache"),
        ("kimi-k2-tiny", "chunked-prefill", "multi-token-step-drops-cache"),
        ("kimi-k2-tiny", "far-positions", "mla-rope-frequencies-in-bfloat16"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("kimi-k3-small", "chunked-prefill", "multi-token-step-drops-cache"),
                ("kimi-k2.5-small", "far-positions", "mla-rope-frequencies-in-bfloat16"),
                ("kimi-linear-small", "plain", "kda-summed-decay-clamped"),
            ]
        ),
    ],
)
def test_a_probe_catches_a_public_bug_in_bfloat16(name, probe, mistake):
    report = judged(name, kimi_ref.probes(load(name).config)[probe], mistake=mistake)
    assert report.first_failure.endswith("layers.0.self_attn") and mistake in report.diagnosis


QUICK = ["kimi-k2-tiny", "kimi-k3.1-tiny"]
OTHERS = [name for name in PRESETS if name not in [*RELEASES, *QUICK]]


@pytest.mark.parametrize("name", QUICK + [pytest.param(n, marks=pytest.mark.slow) for n in OTHERS])
def test_an_honest_bfloat16_run_passes_every_probe(name):
    probes = kimi_ref.probes(load(name).config)
    reports = {probe: judged(name, inputs) for probe, inputs in probes.items()}
    load.cache_clear()
    assert {probe: r.summary() for probe, r in reports.items() if r.verdict != "pass"} == {}
