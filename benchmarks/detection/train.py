"""Trains a tiny preset from scratch on bytes of English, so that its KDA and routers are learnt.

    python -m benchmarks.detection.train kimi-k3-tiny tests/cases/trained-k3

The text is Python's own language reference. The tower is left out.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor

import kimi_ref
from kimi_ref.config import Config
from kimi_ref.model import Kimi
from kimi_ref.parity.run.edits import find
from kimi_ref.presets import get_preset
from kimi_ref.progress import progress
from kimi_ref.text.kda import KDA
from kimi_ref.text.moe import Router

BATCH, LENGTH, PEAK_RATE, BIAS_STEP = 4, 96, 6e-3, 3e-3


def untrained(preset: str) -> Kimi:
    model = Kimi(Config(text=get_preset(preset).config.text))
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "conv" not in name:
            weight.data.normal_(0, 0.04)
    for kda in find(model, KDA):  # as fla starts them
        kda.A_log.data.uniform_(1, 16).log_()
        kda.dt_bias.data.uniform_(math.log(1e-3), math.log(0.1))
        if kda.config.gate_lower_bound:  # A then sharpens the sigmoid, and would saturate it
            kda.A_log.data.zero_()
    return model


def _balance(router: Router, inputs: tuple[Tensor], out: tuple[Tensor, Tensor]) -> None:
    """The bias has no gradient: it steps towards the experts that are chosen least."""
    load = out[0].flatten().bincount(minlength=router.config.experts).float()
    router.e_score_correction_bias.data += BIAS_STEP * (load.mean() - load).sign()


def train(model: Kimi, steps: int) -> float:
    """Returns the mean loss of the last 50 steps, in nats for each byte."""
    words = " ".join(" ".join(topics.values()).split())
    windows = torch.tensor(list(words.encode("ascii", "ignore"))).unfold(0, LENGTH + 1, 1)
    hooks = [router.register_forward_hook(_balance) for router in find(model, Router)]
    optimiser = torch.optim.AdamW(model.parameters(), PEAK_RATE, weight_decay=0.01, fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(optimiser, PEAK_RATE, steps, pct_start=0.1)
    losses = []
    for _ in progress(range(steps), "training"):
        text = windows[torch.randint(len(windows), (BATCH,))]
        loss = F.cross_entropy(model(text[:, :-1]).logits.flatten(0, 1), text[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        rate.step()
        losses.append(loss.item())
    for hook in hooks:
        hook.remove()
    return float(torch.tensor(losses[-50:]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("folder", help="the new checkpoint")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = untrained(args.preset)
    print(f"loss {train(model, args.steps):.2f}")
    kimi_ref.write_checkpoint(model.requires_grad_(False), args.folder)


if __name__ == "__main__":
    main()
