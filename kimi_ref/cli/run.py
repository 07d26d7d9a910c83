"""`kimi-ref run`: write the golden model's trace."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kimi_ref.cli.options import (
    PRECISIONS,
    add_part,
    add_source,
    emit,
    load_model,
    refuse_overwriting,
)
from kimi_ref.errors import InputError

if TYPE_CHECKING:
    from kimi_ref.model import Kimi


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run the golden model and write a trace. With no inputs, it runs a probing set that "
        "reaches every mechanism: give the trace's inputs to your backend."
    )
    add_source(parser)
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--ids", nargs="+", metavar="ID", help="one prompt, as 1,2,3 or 1 2 3")
    given.add_argument("--inputs", type=Path, metavar="DUMP", help="take a dump's inputs")
    parser.add_argument(
        "--images",
        "--image",
        nargs="+",
        action="extend",
        type=Path,
        metavar="FILE",
        help="one for each placeholder among the ids; without ids, they are the whole prompt",
    )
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


def _ids(words: list[str]) -> list[int]:
    pieces = " ".join(words).strip("[] ").replace(",", " ").split()
    for piece in pieces:
        if not piece.isdecimal() or len(piece) > 18:
            raise InputError(f"--ids: {piece!r} is not a token id")
    return [int(piece) for piece in pieces]


def _inputs(args: argparse.Namespace, model: "Kimi") -> dict[str, Any]:
    import torch

    from kimi_ref.media import preprocess
    from kimi_ref.parity.dumps import open_dump
    from kimi_ref.parity.taps.probing import probing_inputs
    from kimi_ref.parity.taps.tracing import inputs_of

    if not (args.ids or args.inputs or args.images):
        return probing_inputs(model.config, args.seed)
    inputs: dict[str, Any] = inputs_of(model, open_dump(args.inputs)) if args.inputs else {}
    if args.images:
        inputs |= preprocess(args.images, model)
    if args.ids:
        inputs["input_ids"] = torch.tensor([_ids(args.ids)], dtype=torch.long)
    elif not args.inputs:
        inputs["input_ids"] = torch.tensor([[model.config.media_token_id] * len(args.images)])
    return inputs


def run(args: argparse.Namespace) -> int:
    from kimi_ref.parity.dumps.writer import TraceWriter
    from kimi_ref.parity.mistakes import plant
    from kimi_ref.parity.taps.tracing import stream_trace

    refuse_overwriting(args.out, [args.inputs, *(args.images or []), *Path(args.source).glob("*")])
    writer = TraceWriter(args.out)  # refuses a suffix before the model is loaded
    model = load_model(args, args.precision)
    inputs, shapes = _inputs(args, model), {}
    model = plant(model, args.plant) if args.plant else model
    with writer:
        for name, value in stream_trace(model, args.taps, **inputs):
            writer.add(name, value)
            shapes[name] = list(value.shape)
    given = ", ".join(f"{name} {shapes[name]}" for name in inputs if name in shapes)
    text = f"Wrote {len(shapes.keys() - inputs.keys())} taps to {args.out}, with the inputs {given}"
    emit(args, text, {"out": str(args.out), "tensors": shapes})
    return 0
