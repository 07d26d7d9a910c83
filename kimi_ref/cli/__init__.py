"""`kimi-ref`. Each command is a module with `add_arguments(parser)` and `run(args) -> status`.

Command modules import torch only inside `run`, so that `--help` answers at once.
"""

import argparse
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from kimi_ref import __version__
from kimi_ref.errors import InputError, LostRankError, is_out_of_memory, printable
from kimi_ref.files import refuse_overwriting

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
OUT_OF_MEMORY = (
    "ran out of memory, so there is no result. Take fewer layers with --layers, or fewer tokens"
)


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


def _check_outputs(args: argparse.Namespace) -> None:
    """Before any work is done. Every other argument that may name a file or folder is an input."""
    given = {name: x if isinstance(x, list) else [x] for name, x in vars(args).items()}
    outputs = [path for name in ("out", "html") for path in given.pop(name, ()) if path]
    inputs = [x for values in given.values() for x in values if isinstance(x, Path)]
    inputs += [Path(x) for name in ("source", "other", "names") for x in given.get(name, ()) if x]
    for output in outputs:
        refuse_overwriting(output, inputs)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default these end Python on the spot, and leave half-written folders behind."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in signal.Signals if is_main and n.name in ("SIGTERM", "SIGHUP")]
    numbers = [n for n in numbers if signal.getsignal(n) == signal.SIG_DFL]  # not under nohup
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _refuse(args: argparse.Namespace, message: str, status: int) -> int:
    print("kimi-ref:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    if args.json:
        print(json.dumps({"error": message}))
    return status


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = _parser(argv).parse_args(argv)
    try:
        _check_outputs(args)
        with _unwinding_on_signals():
            return args.run(args)
    except InputError as error:
        return _refuse(args, str(error), BAD_INPUT)
    except LostRankError as error:
        return _refuse(args, str(error), CRASHED)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # `| head`; without this, Python complains again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:  # Python's own status for this is 1, which would read as "fail"
        if is_out_of_memory(error):
            return _refuse(args, OUT_OF_MEMORY, CRASHED)
        traceback.print_exc()
        return CRASHED
