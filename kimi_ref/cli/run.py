"""`kimi-ref run`: write the golden model's trace."""

import argparse
from pathlib import Path

from kimi_ref.cli.options import (
    PRECISIONS,
    add_inputs,
    add_part,
    add_source,
    emit,
    given_inputs,
    load_model,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run the golden model and write a trace. With no inputs, it runs a probing set that "
        "reaches every mechanism: give the trace's inputs to your backend."
    )
    add_source(parser)
    add_inputs(parser)
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        default=Path("golden.safetensors"),
        metavar="FILE",
        help=".safetensors, .npz or .pt (default: golden.safetensors)",
    )
    parser.add_argument(
        "--precision", "--dtype", choices=PRECISIONS, default="float64", help="default: float64"
    )
    parser.add_argument(
        "--taps",
        nargs="+",
        default=["standard"],
        metavar="GLOB",
        help="standard (default), all, or names",
    )
    parser.add_argument("--plant", metavar="MISTAKE", help="make a known mistake, to try the judge")
    add_part(parser)


def run(args: argparse.Namespace) -> int:
    from kimi_ref.parity.dumps.writer import TraceWriter
    from kimi_ref.parity.mistakes import plant
    from kimi_ref.parity.run.tracing import stream_trace

    writer = TraceWriter(args.out)  # refuses a suffix before the model is loaded
    model = load_model(args, args.precision)
    inputs, shapes = given_inputs(args, model), {}
    model = plant(model, args.plant) if args.plant else model
    with writer:
        for name, value in stream_trace(model, args.taps, **inputs):
            writer.add(name, value)
            shapes[name] = list(value.shape)
    given = ", ".join(f"{name} {shapes[name]}" for name in inputs if name in shapes)
    text = f"Wrote {len(shapes.keys() - inputs.keys())} taps to {args.out}, with the inputs {given}"
    emit(args, text, {"out": str(args.out), "tensors": shapes})
    return 0
