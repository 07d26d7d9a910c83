"""`kimi-ref compare`: judge a converted checkpoint, with no dump and no engine."""

import argparse

from kimi_ref.cli.options import (
    add_inputs,
    add_page,
    add_part,
    add_source,
    emit,
    given_inputs,
    gives_inputs,
    load_model,
    prepare_page,
    write_page,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Judge each weight of a converted checkpoint against the source's. Given inputs, also "
        "measure what the new weights cost, stage by stage and in the logits."
    )
    parser.epilog = "exit status: 0 sound, 1 suspect, 2 bad input, 3 inconclusive, 4 internal error"
    add_source(parser)
    parser.add_argument(
        "other",
        metavar="OTHER",
        help="its conversion: a checkpoint folder, a repo id, a .safetensors file, or GGUF",
    )
    add_part(parser)
    add_inputs(parser)
    parser.add_argument(
        "--probe", action="store_true", help="measure the cost on `run`'s probing inputs"
    )
    add_page(parser)


def run(args: argparse.Namespace) -> int:
    from kimi_ref.parity.port_weights.conversion import compare

    prepare_page(args)
    model = load_model(args)
    wants_cost = args.probe or gives_inputs(args)
    inputs = given_inputs(args, model) if wants_cost else None
    comparison = compare(model, args.other, inputs)
    write_page(args, comparison)
    emit(args, comparison, comparison.to_dict() if args.json else None)
    return {"sound": 0, "suspect": 1, "inconclusive": 3}[comparison.verdict]
