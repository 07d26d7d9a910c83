"""`diff` of an honest dump, beside one float64 forward pass of the same input."""

from functools import partial

import torch

import kimi_ref
from benchmarks.measure import heading, race, show
from benchmarks.workloads import FOUR_LINEAR_LAYERS, passing_report, prompt
from kimi_ref.presets import Preset, get_preset

CASES = {
    "tiny K3, 512 tokens and 1,024 patches": (get_preset("kimi-k3-tiny"), 512, 1024),
    "four full-width Kimi-Linear layers, streamed, 128 tokens": (FOUR_LINEAR_LAYERS, 128, 0),
}


def compare(preset: Preset, tokens: int, patches: int) -> None:
    model, inputs = kimi_ref.load(preset), prompt(preset.config, tokens, patches)
    runs = {"forward": partial(model, **inputs)}
    for dtype in (torch.bfloat16, torch.float32):
        dump = dict(kimi_ref.trace(kimi_ref.load(preset, dtype), **inputs))
        runs[f"diff of a {dtype} dump"] = partial(passing_report, model, dump)
    times = race(runs, rounds=3)
    show("float64 forward pass", f"{(forward := times.pop('forward')):.2f} s")
    for name, seconds in times.items():
        show(name, f"{seconds:.2f} s", f"{seconds / forward:.2f}x")


def main() -> None:
    heading("The judge's time")
    for name, case in CASES.items():
        print(name)
        compare(*case)


if __name__ == "__main__":
    main()
