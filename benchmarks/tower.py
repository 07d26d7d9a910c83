"""K2.5's whole tower on 1,024 patches in float32, beside transformers and a plain matmul."""

import argparse
from dataclasses import replace

import torch

import kimi_ref
from benchmarks.measure import heading, race, require_agreement, show, show_profile
from benchmarks.workloads import image
from kimi_ref.backends.transformers import to_transformers
from kimi_ref.config import VisionConfig
from kimi_ref.presets import get_preset

PATCHES, SIDE = 1024, 2048
VISION = get_preset("kimi-k2.5").config.vision


def flops(c: VisionConfig) -> int:
    """Of the matrix products alone, attention's included."""
    weights = 4 * c.width * c.attention_width + 2 * c.width * c.mlp_width
    block = weights + 2 * PATCHES * c.attention_width
    return 2 * PATCHES * (c.layers * block + 3 * c.patch_size**2 * c.width)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=VISION.layers, help="fewer, in more rounds")
    vision = replace(VISION, layers=parser.parse_args().blocks)
    products, rounds = 2 * vision.layers, max(4, 30 // vision.layers)
    heading(f"K2.5's tower, {vision.layers} blocks, {PATCHES} patches")
    preset = get_preset("kimi-k2.5-tiny")  # only its decoder, which is not run
    preset = replace(preset, config=replace(preset.config, vision=vision))
    model = kimi_ref.load(preset, torch.float32, on_demand=False)
    pixels, grid = image(PATCHES).values()
    peer = to_transformers(model).model.vision_tower
    square, product = torch.randn(2, SIDE, SIDE)
    runs = {
        "kimi_ref": lambda: model.vision_tower(pixels, model.plan_media(pixels, grid)),
        "transformers": lambda: peer(pixels, grid).pooler_output,
    }
    with torch.no_grad():
        require_agreement("transformers", runs["transformers"](), runs["kimi_ref"](), 1e-4)
    # As many products as take about the tower's time, so that both meet the same load.
    runs["matmul"] = lambda: [torch.mm(square, square, out=product) for _ in range(products)]
    times = race(runs, rounds)
    for name in ("kimi_ref", "transformers"):
        show(name, f"{times[name]:.2f} s")
        show_profile(name, runs[name])
    ratio = times["transformers"] / times["kimi_ref"]
    show("speed-up", f"{ratio:.2f}x")
    rate, best = flops(vision) / times["kimi_ref"], products * 2 * SIDE**3 / times["matmul"]
    show(f"matmul of {SIDE} x {SIDE}", f"{best / 1e9:.1f} GFLOP/s")
    show("the tower's share of that rate", f"{rate / best:.0%}")


if __name__ == "__main__":
    main()
