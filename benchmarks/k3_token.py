"""One token through all 93 layers of seeded `kimi-k3`, in float64."""

import torch

import kimi_ref
from benchmarks.measure import GB, cost_of, heading, show


def next_token() -> int:
    logits = kimi_ref.load("kimi-k3")(torch.tensor([[1000]])).logits
    if not logits.isfinite().all():
        raise SystemExit("the logits are not finite")
    return int(logits.argmax())


def main() -> None:
    heading("One token through seeded kimi-k3")
    cost = cost_of(next_token)
    show("next token", str(cost.result))
    show("time", f"{cost.seconds:.0f} s")
    show("peak memory", f"{cost.peak / GB:.2f} GB")


if __name__ == "__main__":
    main()
