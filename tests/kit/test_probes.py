"""The probes reach every mechanism, catch the bugs that they are for, and pass honest runs."""

from functools import cache

import pytest
import torch
from hypothesis import given

import kimi_ref
from kimi_ref.parity.probes.idle import (
    SPLIT_LENGTH,
    TOWER,
    exercised_and_idle,
    idle_in_all,
    mechanisms,
)
from kimi_ref.parity.run.case import plan_case
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.edits import change_input, change_output
from kimi_ref.presets import PRESETS, RELEASES, get_preset
from kimi_ref.testing import presets
from kimi_ref.weights.config.write import context_length
from kimi_ref.weights.names import planner

load = cache(kimi_ref.load)


def reached_by(config, inputs):
    return exercised_and_idle(config, plan_case(planner(config), inputs))


@pytest.mark.parametrize("name", [name for name in PRESETS if name not in RELEASES] + ["kimi-k2.5"])
def test_some_probe_reaches_each_mechanism_that_needs_no_traffic(name):
    config = get_preset(name).config
    runs = [reached_by(config, inputs) for inputs in kimi_ref.probes(config).values()]
    exercised = {name for names, _ in runs for name in names}
    wanted = {m.name for m in mechanisms(config) if not m.traffic and m.components != ("experts",)}
    beyond = {"long prompts"} if context_length(config.text) <= SPLIT_LENGTH else set()
    assert exercised == wanted - beyond
    idle = idle_in_all(exercised, [line for _, lines in runs for line in lines])
    assert {line.split(" (")[0] for line in idle} == beyond


@given(presets())
def test_drawn_configs_get_probes_that_they_accept(preset):
    model = planner(preset.config)
    assert all(plan_case(model, x).rows for x in kimi_ref.probes(preset.config).values())


@pytest.mark.parametrize(
    ("probes", "apart", "together"),
    [
        (["left-padding", "image"], ["left padding", "the vision tower"], "padding with media"),
        (["right-padding"], ["right padding"], "left padding"),
        (["image", "images"], ["item boundaries"], "one size in two shapes"),
        (["packed"], ["packing"], "an empty sequence"),
        (["long"], ["KDA's state across chunks"], "long prompts"),
    ],
)
def test_mechanisms_that_ran_apart_do_not_count_as_run_together(probes, apart, together):
    config = get_preset("kimi-k3.1-tiny").config
    runs = [reached_by(config, kimi_ref.probes(config)[probe]) for probe in probes]
    exercised = {name for names, _ in runs for name in names}
    idle = idle_in_all(exercised, [line for _, lines in runs for line in lines])
    assert exercised >= set(apart) and any(line.startswith(f"{together} (") for line in idle)


def test_keys_are_dropped_through_the_cache_only_after_a_long_prefill():
    config = get_preset("kimi-k3.1-small").config
    probes = kimi_ref.probes(config)
    reaching = [
        n
        for n, x in probes.items()
        if "key selection through the cache" in reached_by(config, x)[0]
    ]
    assert reaching == ["long-decode"]


def test_of_several_runs_the_one_that_chose_most_experts_counts():
    lines = ["100% of the experts (never chosen)", TOWER.idle, "30% of the experts (never chosen)"]
    assert idle_in_all({TOWER.name}, lines) == ["30% of the experts (never chosen)"]


@pytest.mark.parametrize("fault", [None, "experts", "ids"])
def test_a_wide_preset_shows_ids_that_are_kept_in_too_few_bits(fault):
    port = copy_of(load("kimi-k2-wide", torch.float32))
    if fault == "experts":
        change_output(port.decoder.layers[-1].mlp.gate, lambda chosen: chosen % 2**8)
    elif fault:
        change_input(port.decoder.embed_tokens, lambda ids: ids % 2**16)
    dump = kimi_ref.trace(port, **kimi_ref.probes(port.config)["plain"])
    report = kimi_ref.diff(load("kimi-k2-wide"), dump, diagnose=False)
    assert report.verdict == ("fail" if fault else "pass")
    assert fault or {"token ids past 16 bits", "expert ids past 8 bits"} <= set(report.exercised)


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
@pytest.mark.thorough
def test_an_honest_bfloat16_run_passes_every_probe(name, request):
    probes = kimi_ref.probes(load(name).config)
    if not (request.config.getoption("--slow") and name in QUICK):  # a minute, even when tiny
        probes.pop("very-long", None)
    reports = {probe: judged(name, inputs) for probe, inputs in probes.items()}
    load.cache_clear()
    assert {probe: r.summary() for probe, r in reports.items() if r.verdict != "pass"} == {}
