"""`kimi-ref kernels`"""

import argparse
import ast
import sys
import textwrap
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from kimi_ref.backends.kernel_checks import LIBRARIES
from kimi_ref.cli.options import EXIT_STATUS, PRECISIONS, emit
from kimi_ref.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("library", choices=LIBRARIES, help="as this Python imports it")
    add("names", nargs="*", metavar="CHECK", help="such as kda-prefill (default: all)")
    add("--list", action="store_true", help="list the checks, and run none")
    add("--precision", choices=PRECISIONS[1:], default="bfloat16", help="(default bfloat16)")
    add("--device", help="cpu interprets the kernels (default: cuda, if there is a GPU)")
    add("--tf32", action="store_true", help="allow TF32 products; on a CPU, emulate them")
    add("--backward", action="store_true", help="also check gradients, which only fla has")
    add("--examples", type=int, default=100, metavar="N", help="cases for each check (100)")
    add("--time-limit", type=float, default=30, metavar="SECONDS", help="for each check (30)")
    add("--seed", type=int, default=0, metavar="N", help="of the drawn cases (default 0)")
    add("--no-shrink", action="store_true", help="report failures at the size they were found")
    add(
        "--pin",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="restrict a choice, as in tokens=64 or heads=[1,2]",
    )


def _pin(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value


def run(args: argparse.Namespace) -> int:
    import torch

    from kimi_ref.backends.kernel_checks.running import pins_for, prepare, ready_checks, run_check

    checks = ready_checks(args.library, args.names)
    if args.list:
        lines = [f"{name:24}{check}" for name, check in checks.items()]
        emit(args, "\n".join(lines), {name: str(check) for name, check in checks.items()})
        return 0
    pins = pins_for(checks, dict(map(_pin, args.pin)))
    if args.backward and args.library != "fla":
        raise InputError(f"--backward: {args.library}'s kernels have no gradients")
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    options = {name: getattr(args, name) for name in ("tf32", "backward", "examples", "seed")}
    options |= {"dtype": getattr(torch, args.precision), "device": device}
    options |= {"time_limit": args.time_limit, "shrink": not args.no_shrink}
    say = (lambda _: None) if args.json else lambda text: print(text, flush=True)
    where = "interpreted on the CPU" if device == "cpu" else f"on {device}"
    with redirect_stdout(sys.stderr):  # vLLM logs to standard output
        prepare(args.library, device, args.tf32)
    say(f"{args.library}'s kernels in {args.precision}, {where}")
    outcomes = {}
    for name, check in checks.items():
        with redirect_stdout(sys.stderr):
            outcome = outcomes[name] = run_check(check, **options, **pins[name])
        say(f"{name:24}{outcome.verdict:14}cases run: {outcome.cases}")
        if outcome.message:
            say(textwrap.indent(outcome.message, "    "))
    verdicts = {outcome.verdict for outcome in outcomes.values()}
    verdict = next(x for x in ("fail", "inconclusive", "pass") if x in verdicts)
    document = {"verdict": verdict, "checks": {name: asdict(x) for name, x in outcomes.items()}}
    emit(args, verdict.upper(), document)
    return EXIT_STATUS[verdict]
