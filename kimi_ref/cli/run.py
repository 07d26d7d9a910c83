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
    gives_inputs,
    load_model,
)
from kimi_ref.errors import InputError
from kimi_ref.progress import progress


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
        help=".safetensors, .npz or .pt, or .kld for llama.cpp's base file (golden.safetensors)",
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
    parser.add_argument("--gradients", action="store_true", help="trace a training step")
    parser.add_argument("--plant", metavar="MISTAKE", help="make a known mistake, to try the judge")
    parser.add_argument(
        "--context", type=int, default=512, help="of each chunk of a .kld file, in tokens (512)"
    )
    add_part(parser)


def _write_kl_base(args: argparse.Namespace) -> int:
    from kimi_ref.parity.dumps.kl_base import scored_positions, write_kl_base
    from kimi_ref.parity.mistakes import plant
    from kimi_ref.parity.trace import trace

    model, length = load_model(args, args.precision), args.context
    inputs = given_inputs(args, model) if gives_inputs(args) else {}
    if inputs.keys() - {"logit_positions"} != {"input_ids"}:
        raise InputError(f"{args.out}: holds text alone; give --text, --ids or --inputs")
    ids = inputs["input_ids"].flatten()
    if not 3 <= length <= len(ids):
        raise InputError(f"--context: expected from 3 to the {len(ids)} tokens that there are")
    ids, kept = ids[: len(ids) // length * length].view(-1, length), scored_positions(length)
    model = plant(model, args.plant) if args.plant else model
    runs = (trace(model, "logits", input_ids=x[None], logit_positions=kept) for x in ids)
    logits = (run["logits"][0] for run in progress(runs, "chunks", len(ids)))
    write_kl_base(args.out, ids, model.config.text.vocab_size, logits)
    document = {"out": str(args.out), "chunks": len(ids), "context": length}
    emit(args, f"Wrote {args.out}: {len(ids)} chunks of {length} tokens.", document)
    return 0


def run(args: argparse.Namespace) -> int:
    from kimi_ref.parity.dumps.writer import TraceWriter
    from kimi_ref.parity.mistakes import plant
    from kimi_ref.parity.run.tracing import stream_trace
    from kimi_ref.parity.trace import trace

    if args.out.suffix.lower() == ".kld":
        return _write_kl_base(args)
    writer = TraceWriter(args.out)  # refuses a suffix before the model is loaded
    model = load_model(args, args.precision)
    inputs, shapes = given_inputs(args, model), {}
    if args.gradients:  # a training step has no cache
        inputs = {name: x for name, x in inputs.items() if name != "step_lengths"}
    model = plant(model, args.plant) if args.plant else model
    with writer:
        step = trace(model, args.taps, gradients=True, **inputs).items() if args.gradients else ()
        for name, value in step or stream_trace(model, args.taps, **inputs):
            writer.add(name, value)
            shapes[name] = list(value.shape)
    given = ", ".join(f"{name} {shapes[name]}" for name in inputs if name in shapes)
    text = f"Wrote {len(shapes.keys() - inputs.keys())} taps to {args.out}, with the inputs {given}"
    emit(args, text, {"out": str(args.out), "tensors": shapes})
    return 0
