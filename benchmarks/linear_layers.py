"""Four Kimi-Linear layers at full width on 512 tokens in float32, beside transformers.

Each layer keeps 16 of its 256 experts, so that both models fit in 5 GB. A token still takes 8.
"""

import torch

import kimi_ref
from benchmarks.measure import heading, race, require_agreement, show
from benchmarks.workloads import FOUR_LINEAR_LAYERS, prompt
from kimi_ref.backends.transformers import to_transformers

TOKENS = 512


def main() -> None:
    heading(f"Four Kimi-Linear layers, {TOKENS} tokens")
    peer = to_transformers(kimi_ref.load(FOUR_LINEAR_LAYERS, on_demand=True))
    model = kimi_ref.load(FOUR_LINEAR_LAYERS, torch.float32, on_demand=False)
    ids = prompt(model.config, TOKENS)["input_ids"]
    runs = {"kimi_ref": lambda: model(ids).logits, "transformers": lambda: peer(ids).logits}
    with torch.no_grad():
        require_agreement("transformers", runs["transformers"](), runs["kimi_ref"](), 1e-3)
    times = race(runs, rounds=2)
    for name, seconds in times.items():
        show(name, f"{seconds:.1f} s")
    ratio = times["transformers"] / times["kimi_ref"]
    show("speed-up", f"{ratio:.2f}x")


if __name__ == "__main__":
    main()
