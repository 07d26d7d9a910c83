"""`compare` on full-width K3's layer 3, beside only reading and decoding both sides' weights.

One conversion keeps every value. The other holds a few experts, rounded again to 4 bits.
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import kimi_ref
from benchmarks.measure import GB, heading, in_fresh_process, race, show, show_profile
from kimi_ref.presets import get_preset
from kimi_ref.weights.formats import FORMATS
from kimi_ref.weights.loading.foreign import open_foreign
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.names import weight_shapes
from kimi_ref.weights.part import Part
from kimi_ref.weights.writing.shrink import shrink
from kimi_ref.weights.writing.writer import write_checkpoint

LAYER = 3


def decode(names: list[str], *sides: Weights) -> None:
    for weights in sides:
        for name in names:
            for _ in weights.blocks(name):
                pass


def passing(model: Any, other: Any) -> None:
    if (comparison := kimi_ref.compare(model, other)).verdict != "sound":
        raise SystemExit(f"an honest conversion failed:\n{comparison}")


def requantised(source: Weights, names: list[str], kind: str) -> dict[str, Any]:
    return {
        name.removesuffix("weight") + part: value
        for name in names
        for part, value in FORMATS[kind].encode(source.read(name)).items()
    }


def beside_decoding(folder: Path, kind: str | None) -> None:
    model = kimi_ref.load(folder, layers=[LAYER])
    part = Part.of(model.config, [LAYER], None)
    source, other = open_foreign(folder, model.config, part)[0], folder
    names = [n for n, shape in weight_shapes(model.config) if part.holds(n) and len(shape) == 2]
    if kind:
        names = [name for name in names if ".experts." in name][:12]
        other = requantised(source, names, kind)
    port = open_foreign(other, model.config, part)[0]
    runs = {"decode": partial(decode, names, source, port), "all": partial(passing, model, other)}
    times = race(runs, rounds=2)
    show("reading and decoding both", f"{times['decode']:.2f} s")
    show("compare", f"{times['all']:.2f} s", f"{times['all'] / times['decode']:.1f}x")
    if kind:
        show_profile("compare", runs["all"], most=10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=32, help="of 896, at 18 MB of disk each")
    preset = shrink(get_preset("kimi-k3"), LAYER + 1, parser.parse_args().experts)
    heading(f"One layer of K3 with {preset.config.text.moe.experts} experts")
    with TemporaryDirectory() as scratch:
        write_checkpoint(kimi_ref.load(preset, layers=[LAYER]), folder := Path(scratch) / "layer")
        for kind in None, "int4", "nvfp4":
            print(f"experts in {kind.upper()}" if kind else "the same values", flush=True)
            peak = in_fresh_process(beside_decoding, folder, kind).peak
            show("peak memory", f"{peak / GB:.2f} GB")


if __name__ == "__main__":
    main()
