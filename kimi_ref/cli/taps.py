"""`kimi-ref taps`: what a dump may hold."""

import argparse

from kimi_ref.cli.options import add_source, emit, settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "--standard", action="store_true", help="only those that suffice to judge bfloat16"
    )


def run(args: argparse.Namespace) -> int:
    from kimi_ref.parity.run.taps import tap_table
    from kimi_ref.settings import apply_settings
    from kimi_ref.weights.loading.loader import read_config

    table = tap_table(apply_settings(read_config(args.source), settings(args)))
    taps = [tap for tap in table.values() if tap.standard or not args.standard]
    width = max(len(tap.name) for tap in taps)
    shapes = [", ".join(map(str, tap.dimensions)) for tap in taps]
    lines = [
        f"{'*' if tap.standard else ' '} {tap.name:{width}}  [{shape}]"
        for tap, shape in zip(taps, shapes, strict=True)
    ]
    legend = "In the order of execution. The taps marked * suffice to judge bfloat16."
    listed = [{"name": t.name, "shape": t.dimensions, "standard": t.standard} for t in taps]
    emit(args, "\n".join([*lines, "", legend]), {"taps": listed})
    return 0
