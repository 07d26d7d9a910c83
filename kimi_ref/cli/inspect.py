"""`kimi-ref inspect`"""

import argparse

from kimi_ref.cli.options import EXIT_STATUS, emit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="holds config.json and safetensors files")
    parser.add_argument("--layers", metavar="0-3,7", help="need only these decoder layers, from 0")
    parser.add_argument("--only", choices=["vision", "text"], help="need only this half")


def run(args: argparse.Namespace) -> int:
    from kimi_ref.weights.loading.inspection import inspect_checkpoint

    found = inspect_checkpoint(args.folder, args.layers, args.only)
    emit(args, found, found.to_dict())
    return EXIT_STATUS[found.verdict]
