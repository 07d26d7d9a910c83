"""Two-layer cuts of the tiny presets: every kind of layer, at a third of the export time."""

from dataclasses import replace

import kimi_ref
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
