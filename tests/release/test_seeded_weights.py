"""Users' traces are judged against the presets' seeded weights, so those never change."""

import pytest

import kimi_ref
from kimi_ref.presets import get_preset
from tests.release import pins
from tests.release.pins import each


@each("presets.json")
def test_config_and_storage(folder, name, pinned):
    assert pins.differences(pinned["preset"], pins.plain(get_preset(name))) == []


@pytest.mark.parametrize("seed", [0, 1])
@each("presets.json", holding="seeds")
def test_every_weight_of_a_preset(folder, name, pinned, seed, tmp_path):
    assert pins.whole_weights(name, seed, tmp_path / "checkpoint") == pinned["seeds"][seed]


@each("presets.json", holding="rows")
def test_some_rows_of_a_full_size_preset(folder, name, pinned):
    assert pins.sampled_weights(name) == pinned["rows"]


@each("presets.json", holding="logits")
def test_float64_logits(folder, name, pinned):
    assert pins.some_logits(kimi_ref.load(name)) == pytest.approx(
        pinned["logits"], rel=0, abs=1e-10
    )
