"""Judging the first four layers of seeded `kimi-k3`, with all 896 experts, on 64 tokens."""

from pathlib import Path
from tempfile import TemporaryDirectory

import kimi_ref
from benchmarks.measure import GB, heading, in_fresh_process, show
from benchmarks.workloads import passing_report, prompt, reordered
from kimi_ref.parity.report import Report
from kimi_ref.parity.run.tracing import save_trace

LAYERS, TOKENS = "0-3", 64


def write_dump(path: Path) -> None:
    backend = reordered("kimi-k3", layers=LAYERS)
    save_trace(kimi_ref.trace(backend, **prompt(backend.config, TOKENS)), path)


def judge(path: Path) -> Report:
    return passing_report(kimi_ref.load("kimi-k3", layers=LAYERS), path)


def main() -> None:
    heading(f"K3's layers {LAYERS} on {TOKENS} tokens")
    with TemporaryDirectory() as folder:
        path = Path(folder) / "dump.safetensors"
        show("the bfloat16 backend's time", f"{in_fresh_process(write_dump, path).seconds:.0f} s")
        cost = in_fresh_process(judge, path)
    show("the judge's time", f"{cost.seconds:.0f} s")
    show("its peak memory", f"{cost.peak / GB:.2f} GB")
    show("largest share of a budget used", f"{cost.result.budget_used:.2f}")
    show("tokens routed otherwise, within the margin", str(cost.result.flips))


if __name__ == "__main__":
    main()
