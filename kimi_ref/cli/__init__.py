"""`kimi-ref`. Each command is a module with `add_arguments(parser)` and `run(args) -> status`.

Command modules import torch only inside `run`, so that `--help` answers at once.
"""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from kimi_ref import __version__
from kimi_ref.errors import InputError, LostRankError, printable

__all__ = ["main"]

COMMANDS = {
    "demo": "judge an honest and a faulty bfloat16 run of tiny K3",
    "kit": "write a checkpoint, probes and golden results: the place to start",
    "run": "run the golden model and write a trace",
    "diff": "judge a dump: is it right, and where does it first go wrong?",
    "compare": "judge a converted checkpoint, and measure what it costs",
    "taps": "list a model's taps with their shapes",
    "synth": "write a seeded checkpoint from a preset or a config.json",
    "inspect": "check a checkpoint against its config, from headers alone",
    "export": "write vision and text graphs as .pt2, ONNX or ExecuTorch",
    "check": "run an exported artifact or a backend on drawn inputs, and judge it",
    "kernels": "check the Triton kernels of fla, vLLM or SGLang, with or without a GPU",
}
BAD_INPUT, CRASHED, INTERRUPTED = 2, 4, 130
STATUSES = "exit status: 0 pass, 1 fail, 2 bad input, 3 inconclusive, 4 internal error"


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kimi-ref",
        description="The golden model of the Kimi family, and a judge for ports of it.",
        epilog=STATUSES,
    )
    parser.add_argument("--version", action="version", version=f"kimi-ref {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=STATUSES, allow_abbrev=False
        )
        if name in argv[:1]:
            module = import_module(f"kimi_ref.cli.{name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print JSON, for machines")
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = _parser(argv).parse_args(argv)
    try:
        return args.run(args)
    except (InputError, LostRankError) as error:
        print("kimi-ref:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        if args.json:
            print(json.dumps({"error": str(error)}))
        return BAD_INPUT if isinstance(error, InputError) else CRASHED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # `| head`; without this, Python complains again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:  # Python's own status for this is 1, which would read as "fail"
        traceback.print_exc()
        return CRASHED
