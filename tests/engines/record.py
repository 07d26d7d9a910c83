"""Makes `recordings/` afresh: `python -m tests.engines.record`. Needs both engines installed."""

import shutil
from dataclasses import replace
from pathlib import Path

import kimi_ref
from kimi_ref.backends import Options, Shape
from kimi_ref.backends.registry import open_backend
from kimi_ref.weights.writing.writer import write_checkpoint
from tests.export.small import small_preset

FOLDER = Path(__file__).parent / "recordings"
SHAPE = Shape(tokens=16, grids=((1, 2, 8), (1, 4, 2)), steps=(3, 1))
RUNS = [
    ("kimi-vl", "mlx", "mlx-vlm-0.8.6", ()),
    ("kimi-vl", "mlx", "mlx-vlm-0.8.6-repaired", ("bicubic-edges", "exact-gelu")),
    ("kimi-k3.1", "llamacpp", "llama-cpp-python-0.3.38", ()),
]


def narrow_preset(release):
    preset = small_preset(release)
    text, vision = preset.config.text, preset.config.vision
    text = replace(
        text,
        vocab_size=64,
        width=32,
        dense_width=40,
        kda=text.kda and replace(text.kda, head_dim=8),
        indexer=text.indexer and replace(text.indexer, top_k=7),
        moe=replace(text.moe, experts=6, latent_width=text.moe.latent_width and 32),
    )
    attention_width = 16 if vision.attention_width == vision.width else 24
    vision = replace(vision, width=16, attention_width=attention_width, mlp_width=20)
    pad = preset.config.pad_token_id and 63
    config = replace(preset.config, text=text, vision=vision, media_token_id=61, pad_token_id=pad)
    return replace(preset, config=config)


def main():
    for release in {run[0] for run in RUNS}:
        shutil.rmtree(FOLDER / release, ignore_errors=True)
        write_checkpoint(kimi_ref.load(narrow_preset(release)), FOLDER / release / "checkpoint")
    for release, backend, name, repairs in RUNS:
        model = kimi_ref.load(FOLDER / release / "checkpoint")
        inputs = SHAPE.inputs(model.config)
        inputs["pixel_values"] = inputs["pixel_values"].half()  # to halve the file
        taps = open_backend(backend, model, None, Options(corrections=repairs)).run(inputs)
        kimi_ref.save_trace(inputs | taps, FOLDER / release / f"{name}.safetensors")


if __name__ == "__main__":
    main()
