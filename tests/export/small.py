"""Two-layer cuts of the tiny presets: every kind of layer, at a third of the export time."""

from dataclasses import replace

import pytest

import kimi_ref
from kimi_ref.backends import get_backend
from kimi_ref.backends.registry import missing_packages
from kimi_ref.presets import get_preset


def small_preset(release):
    preset = get_preset(f"{release}-tiny")
    text, vision = preset.config.text, preset.config.vision
    text = replace(
        text,
        layers=2,
        kda_layers=(0,) if text.kda else (),
        sparse_layers=(1,) if text.indexer else (),
        moe_layers=(1,),
    )
    config = replace(preset.config, text=text, vision=vision and replace(vision, layers=1))
    return replace(preset, config=config)


def small_model(release, **options):
    return kimi_ref.load(small_preset(release), **options)


def needs(*backends):
    for name in backends:
        if missing := missing_packages(get_backend(name)):
            pytest.skip(f"{name} {missing}")


def assert_passes(result):
    print(f"{result!r}: {result.budget_used:.2f} of the budget")
    assert result.verdict == "pass", str(result)
