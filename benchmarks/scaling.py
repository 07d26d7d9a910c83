"""Tiny models on large inputs, in float64: how memory and time grow."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import kimi_ref
from benchmarks.measure import GB, clock, heading, in_fresh_process, show, tensor_peak
from benchmarks.workloads import image, passing_report, prompt
from kimi_ref.common.op import Op
from kimi_ref.fast.attention import blocked_attention
from kimi_ref.presets import get_preset
from kimi_ref.text.indexer import select_keys
from kimi_ref.vision.encoder import item_attention

Work = Callable[[], Any]


class Stopwatch:
    """Adds up the time spent in attention's quadratic cores, in a model and in its copies."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def load(self, source: Any) -> Any:
        model = kimi_ref.load(source)
        for op in model.modules():
            if isinstance(op, Op) and op.fn in (blocked_attention, item_attention, select_keys):
                op.register_forward_pre_hook(lambda *_: self._add(-clock()))
                op.register_forward_hook(lambda *_: self._add(clock()))
        return model

    def _add(self, seconds: float) -> None:
        self.seconds += seconds

    @torch.no_grad()
    def outside_attention(self, work: Work) -> float:
        self.seconds, start = 0.0, clock()
        work()
        return clock() - start - self.seconds


def tokens(watch: Stopwatch, factor: int) -> Work:
    model = watch.load("kimi-k3.1-tiny")
    return partial(model, **prompt(model.config, 400 * factor))


def patches(watch: Stopwatch, factor: int) -> Work:
    return partial(watch.load("kimi-k3-tiny").encode_media, **image(1024 * factor))


def judged(watch: Stopwatch, source: Any, length: int) -> Work:
    model = watch.load(source)
    dump = kimi_ref.trace(kimi_ref.load(source, torch.float32), **prompt(model.config, length))
    return partial(passing_report, model, dump)


def judged_tokens(watch: Stopwatch, factor: int) -> Work:
    return judged(watch, "kimi-k3-tiny", 200 * factor)


def judged_taps(watch: Stopwatch, factor: int) -> Work:
    preset, layers = get_preset("kimi-k2-tiny"), 4 * factor
    text = replace(preset.config.text, layers=layers, moe_layers=tuple(range(layers)))
    return judged(watch, replace(preset, config=replace(preset.config, text=text)), 64)


GROWING = {
    "tiny K3.1, 400 to 4,000 tokens": tokens,
    "tiny K3's tower, 1,024 to 10,240 patches": patches,
    "diff on tiny K3, 200 to 2,000 tokens": judged_tokens,
    "diff on tiny K2, the taps of 4 to 40 layers": judged_taps,
}


def largest_prompt() -> int:
    model = kimi_ref.load("kimi-k3-tiny")
    return model(**prompt(model.config, 4000, 16384)).logits.shape[1]


def main() -> None:
    heading("Large inputs")
    cost = in_fresh_process(largest_prompt)
    print(f"tiny K3, 16,384 patches and 4,000 tokens of text: {cost.result:,} tokens in all")
    show("time", f"{cost.seconds:.1f} s")
    show("peak memory", f"{cost.peak / GB:.2f} GB")
    watch = Stopwatch()
    for name, prepare in GROWING.items():
        print(name)
        usual, large = prepare(watch, 1), prepare(watch, 10)
        rounds = [[watch.outside_attention(work) for work in (usual, large)] for _ in range(5)]
        short, long = map(min, zip(*rounds, strict=True))
        time, memory = long / short, tensor_peak(large) / tensor_peak(usual)
        show("memory of tensors", f"{memory:.1f}x")
        show("time outside attention", f"{time:.1f}x")


if __name__ == "__main__":
    main()
