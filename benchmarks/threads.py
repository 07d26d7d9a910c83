"""Judging four full-width Kimi-Linear layers on one thread and on several, in wall time.

Run it on an idle machine. The dump is in bfloat16. The weights are streamed, from a checkpoint and
then from a seed, whose generator has only one thread.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import kimi_ref
from benchmarks.measure import show
from benchmarks.workloads import FOUR_LINEAR_LAYERS, passing_report, prompt
from kimi_ref.model import Kimi
from kimi_ref.weights.writing.writer import write_checkpoint

TOKENS, ROUNDS = 128, 3


def compare(model: Kimi, dump: Any, threads: int) -> None:
    best = dict.fromkeys((1, threads), float("inf"))
    for count in [*best] * ROUNDS:
        torch.set_num_threads(count)
        start = time.perf_counter()
        passing_report(model, dump)
        best[count] = min(best[count], time.perf_counter() - start)
    for count, seconds in best.items():
        show(f"threads: {count}", f"{seconds:.2f} s", f"{best[1] / seconds:.2f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("threads", nargs="?", type=int, default=2)
    threads = parser.parse_args().threads
    print(f"The judge, {TOKENS} tokens (wall time, torch {torch.__version__})", flush=True)
    seeded, port = (kimi_ref.load(FOUR_LINEAR_LAYERS, x) for x in (torch.float64, torch.bfloat16))
    dump = kimi_ref.trace(port, **prompt(seeded.config, TOKENS))
    with TemporaryDirectory() as scratch:
        write_checkpoint(seeded, folder := Path(scratch) / "checkpoint")
        for label, model in {"a checkpoint": kimi_ref.load(folder), "a seed": seeded}.items():
            print(f"from {label}", flush=True)
            compare(model, dump, threads)


if __name__ == "__main__":
    main()
