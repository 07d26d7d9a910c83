"""`kimi-ref demo`: why logits cannot tell an honest run from a faulty one, and the judge can."""

import argparse

from kimi_ref.cli.options import emit

PRESET, MISTAKE = "kimi-k3-tiny", "mla-scale-without-rope-dims"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mistake", default=MISTAKE, help=f"to plant (default {MISTAKE})")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and inputs")


def run(args: argparse.Namespace) -> int:
    import torch

    from kimi_ref import diff, load, trace
    from kimi_ref.parity.mistakes import plant
    from kimi_ref.parity.probes.combined import probing_inputs

    golden, port = (load(PRESET, t, seed=args.seed) for t in (torch.float64, torch.bfloat16))
    inputs = probing_inputs(golden.config, args.seed)
    real = inputs["attention_mask"].bool()
    truth = trace(golden, "logits", **inputs)["logits"][real]
    runs = {
        "honest": ("An honest run", port),
        "faulty": (f"A run with {args.mistake} planted", plant(port, args.mistake)),
    }
    lines = [f"Two bfloat16 runs of {PRESET} on images, a clip and text, judged against float64."]
    reports = {}
    for name, (title, model) in runs.items():
        dump = trace(model, **inputs)
        off = float((dump["logits"][real] - truth).norm() / truth.norm())
        reports[name] = diff(golden, dump)
        lines += ["", f"{title}. Its logits are {off:.0%} off.", reports[name].summary()]
    lines += ["", "Now yours: kimi-ref diff CHECKPOINT DUMP"]
    emit(args, "\n".join(lines), {name: report.to_dict() for name, report in reports.items()})
    return 0 if [report.verdict for report in reports.values()] == ["pass", "fail"] else 1
