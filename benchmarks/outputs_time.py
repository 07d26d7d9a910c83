"""`diff` of the top five log-probabilities of 512 tokens, beside one float64 forward pass."""

from functools import partial

import torch

import kimi_ref
from benchmarks.measure import heading, race, show
from benchmarks.workloads import passing_report

PRESET, MISTAKE, TAPS = "kimi-k3-small", "kda-beta-dropped", ["top_ids", "top_logprobs"]


def main() -> None:
    heading(f"Judging the outputs of {PRESET}, 512 tokens in bfloat16")
    model, port = kimi_ref.load(PRESET), kimi_ref.load(PRESET, torch.bfloat16)
    ids = torch.randint(3, 250, (4, 128), generator=torch.Generator().manual_seed(0))
    honest, faulty = (
        dict(kimi_ref.trace(x, TAPS, input_ids=ids)) for x in (port, kimi_ref.plant(port, MISTAKE))
    )

    def diagnosed() -> None:
        assert MISTAKE in kimi_ref.diff(model, faulty).diagnosis

    runs = {"forward": partial(model, ids), "a pass": partial(passing_report, model, honest)}
    times = race(runs, rounds=3) | race({"a failure, named": diagnosed}, rounds=1)
    show("float64 forward pass", f"{(forward := times.pop('forward')):.2f} s")
    for name, seconds in times.items():
        show(name, f"{seconds:.2f} s", f"{seconds / forward:.1f}x")


if __name__ == "__main__":
    main()
