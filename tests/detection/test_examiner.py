"""The detection benchmark's ports are honest, and its faults start where it says."""

from dataclasses import replace
from functools import cache

import pytest
import torch

import kimi_ref
from benchmarks.detection.effects import effect_of
from benchmarks.detection.engines import ARITHMETIC, use_arithmetic
from benchmarks.detection.faults import CATALOGUED, FAULTS, places, plant, starting_tap
from benchmarks.detection.harsh import EDITS, FLOAT32
from benchmarks.detection.inputs import inputs_of
from benchmarks.detection.models import golden_model
from benchmarks.detection.recipes import Recipe, recipe_of
from benchmarks.detection.runs import trial
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.taps import tap_table

golden_model = cache(golden_model)


@cache
def right_run(name, kind, dtype=torch.float64):
    golden = golden_model(name)
    inputs = inputs_of(kind, golden.config, 0)
    return golden, inputs, kimi_ref.trace(copy_of(golden, dtype), **inputs)


def changed_taps(dump, right, limit=1e-10):
    return [n for n, x in dump.items() if not (x.double() - right[n]).abs().max() <= limit]


@pytest.mark.parametrize("arithmetic", ARITHMETIC)
def test_each_arithmetic_is_exact_in_float64_and_shows_in_bfloat16(arithmetic):
    name = "kimi-linear" if arithmetic.startswith("kda") else "kimi-k2.5"
    for dtype in (torch.float64, torch.bfloat16):
        golden, inputs, right = right_run(name, "batch", dtype)
        dump = kimi_ref.trace(use_arithmetic(copy_of(golden, dtype), [arithmetic], 0), **inputs)
        assert bool(changed_taps(dump, right)) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("name, kind", [("kimi-k3.1", "batch"), ("kimi-linear", "packed")])
def test_all_arithmetic_together_is_exact_in_float64(name, kind):
    golden, inputs, right = right_run(name, kind)
    dump = kimi_ref.trace(use_arithmetic(copy_of(golden), ARITHMETIC, 1), **inputs)
    assert not changed_taps(dump, right)


@pytest.mark.parametrize("fault", FAULTS | CATALOGUED)
def test_each_fault_first_changes_its_tap(fault):
    place = (FAULTS | CATALOGUED)[fault].place
    name = "kimi-k2.5" if places(golden_model("kimi-k2.5"))[place] else "kimi-linear"
    golden, inputs, right = right_run(name, "batch")
    stage, table = starting_tap(golden, fault, 0), tap_table(golden.config)
    taps = [n for n, tap in table.items() if tap.standard and tap.unit <= table[stage].unit]
    changed = changed_taps(
        kimi_ref.trace(plant(copy_of(golden), fault, 1.1, 0), taps, **inputs), right
    )
    assert next(name for name in changed if not name.startswith(f"{stage}.gate.")) == stage


@pytest.mark.parametrize("edit", EDITS)
def test_each_edit_changes_weights_that_bfloat16_then_holds(edit):
    plain, harsh = (golden_model("kimi-k3", edits).state_dict() for edits in [(), (edit,)])
    assert changed_taps(harsh, plain)
    narrow = {n: x.bfloat16() for n, x in harsh.items() if not n.endswith(FLOAT32)}
    assert not changed_taps(narrow, harsh, limit=0)


def test_an_effect_is_the_faults_size_on_its_rows_beside_their_round_off():
    recipe = Recipe(model="kimi-k2", fault="mla-decode-steps", gain=1.1)
    run = trial(recipe)
    effect = effect_of(recipe, run.model, run.inputs, run.stage)
    assert effect.moved[effect.moved > 0].tolist() == pytest.approx([0.1] * 6)
    assert 1e-3 < effect.round_off.median() < 2e-2 and effect.must_show
    assert not effect_of(replace(recipe, gain=1.03), run.model, run.inputs, run.stage).must_show


def test_an_id_gives_the_same_dump_again():
    assert not changed_taps(trial("h3").dump, trial("h3").dump, limit=0)
    with pytest.raises(ValueError, match="expected an id"):
        recipe_of("f:no-such-fault:0")
