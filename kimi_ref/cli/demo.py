"""`kimi-ref demo`: why logits cannot tell an honest run from a faulty one, and the judge can."""

import argparse
from typing import Any

from kimi_ref.cli.options import emit

PRESET, MISTAKE = "kimi-k3-tiny", "mla-scale-without-rope-dims"
INTRODUCTION = """\
A toy Kimi K3 runs twice in bfloat16 on images, a clip and text: once rightly, once with a bug.
Round-off moves the logits of both. So each is compared with the same model in float64, one module
at a time. A "tap" is a module's output, and its "budget" is the error that round-off explains."""
NEXT = """\
To check a port of your own, write a kit: a small checkpoint, inputs for it, and the steps to take.
    kimi-ref kit kimi-k3-small kit"""
_LEFT_OUT = ("Finds", "Flips", "Left idle", "Precision")  # the manual explains these lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mistake", default=MISTAKE, help=f"to plant (default {MISTAKE})")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and inputs")


def run(args: argparse.Namespace) -> int:
    import torch

    from kimi_ref import diff, load, trace
    from kimi_ref.parity.mistakes import plant
    from kimi_ref.parity.probes.combined import probing_inputs

    golden, port = (load(PRESET, t, seed=args.seed) for t in (torch.float64, torch.bfloat16))
    inputs: dict[str, Any] = probing_inputs(golden.config, args.seed)
    real = inputs["attention_mask"].bool()
    truth = trace(golden, "logits", **inputs)["logits"][real]
    runs = {
        "honest": ("An honest run", port),
        "faulty": (f"A run with {args.mistake} planted", plant(port, args.mistake)),
    }
    lines, reports = [INTRODUCTION], {}
    for name, (title, model) in runs.items():
        dump = trace(model, **inputs)
        off = float((dump["logits"][real] - truth).norm() / truth.norm())
        reports[name] = diff(golden, dump)
        shown = (x for x in reports[name].summary().split("\n  ") if not x.startswith(_LEFT_OUT))
        lines += ["", f"{title}. Its logits are {off:.0%} off.", "\n  ".join(shown)]
    lines += ["", NEXT]
    emit(args, "\n".join(lines), {name: report.to_dict() for name, report in reports.items()})
    return 0 if [report.verdict for report in reports.values()] == ["pass", "fail"] else 1
