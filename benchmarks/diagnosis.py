"""A failing full-width layer, diagnosed, beside the same layer passing and its forward pass.

The port is in bfloat16. KDA's layer is the first, whose MLP is dense, so that KDA is as large a
share of it as it can be. The others' is layer 3, which has MLA and experts.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import kimi_ref
from benchmarks.measure import GB, cost_of, heading, show
from benchmarks.workloads import passing_report, prompt
from kimi_ref.model import Kimi
from kimi_ref.parity.mistakes import plant
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.edits import change_input, find
from kimi_ref.presets import Preset, get_preset
from kimi_ref.text.kda import KDA
from kimi_ref.weights.writing.shrink import shrink


class Fault(NamedTuple):
    layer: int
    mistake: str | None  # None is not in the catalogue, so that every search comes up empty


FAULTS = {
    "kda": Fault(0, "kda-decay-base-2"),
    "unknown": Fault(0, None),
    "mla": Fault(3, "mla-softmax-scale"),
    "moe": Fault(3, "gate-and-up-swapped"),
}


def faulty(port: Kimi, mistake: str | None) -> Kimi:
    if mistake:
        return plant(port, mistake)
    port = copy_of(port)
    for kda in find(port, KDA):
        change_input(kda.o_norm, lambda heads: heads.roll(1, -2))
    return port


def inputs_of(model: Kimi, layer: int, tokens: int) -> dict[str, Tensor]:
    """A later layer starts from seeded noise, so that the layers before it need not run."""
    inputs, name = prompt(model.config, tokens), f"{model.text_prefix}model.layers.{{}}".format
    seeded = torch.Generator().manual_seed(0)
    for tap in [name("0.input"), name(layer - 1)] if layer else []:
        inputs[tap] = torch.randn(1, tokens, model.config.text.width, generator=seeded).bfloat16()
    return inputs


def compare(preset: Preset, layer: int, faults: list[str], tokens: int) -> Iterator[float]:
    model, port = (
        kimi_ref.load(preset, x, layers=[layer]) for x in (torch.float64, torch.bfloat16)
    )
    inputs = inputs_of(model, layer, tokens)
    forward = cost_of(lambda: kimi_ref.trace(model, f"*.layers.{layer}", **inputs))
    passing = cost_of(passing_report, model, kimi_ref.trace(port, **inputs))
    show(f"layer {layer}: float64 forward pass", f"{forward.seconds:.1f} s")
    show("passing", f"{passing.seconds:.1f} s", f"{passing.seconds / forward.seconds:.1f}x forward")
    for name in faults:
        mistake = FAULTS[name].mistake
        cost = cost_of(kimi_ref.diff, model, kimi_ref.trace(faulty(port, mistake), **inputs))
        if cost.result.verdict != "fail" or next(iter(cost.result.diagnosis), None) != mistake:
            raise SystemExit(f"expected {mistake or 'a failure with no name'}:\n{cost.result}")
        ratio = f"{cost.seconds / passing.seconds:.1f}x passing"
        show(f"failing: {mistake or 'an unknown fault in KDA'}", f"{cost.seconds:.1f} s", ratio)
        yield cost.peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?", default="kimi-linear", help="or kimi-k3")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--experts", type=int, help="keep only so many; by default, all")
    args = parser.parse_args()
    preset, peaks = shrink(get_preset(args.release), experts=args.experts), list[float]()
    heading(f"One layer of {args.release}, {args.tokens} tokens")
    for layer in sorted({FAULTS[name].layer for name in args.faults}):
        faults = [name for name in args.faults if FAULTS[name].layer == layer]
        peaks += compare(preset, layer, faults, args.tokens)
    show("peak memory", f"{max(peaks) / GB:.2f} GB")


if __name__ == "__main__":
    main()
