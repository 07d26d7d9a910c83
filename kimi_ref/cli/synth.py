"""`kimi-ref synth`"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kimi_ref.cli.options import emit
from kimi_ref.errors import InputError
from kimi_ref.presets import PRESETS

if TYPE_CHECKING:
    from kimi_ref.weights.writing.synthesis import Blueprint

CUTS = {
    "layers": "decoder layers",
    "experts": "routed experts of each layer",
    "vision_layers": "blocks of the tower",
    "vocab": "vocabulary entries",
}


def add_synthesis(parser: argparse.ArgumentParser, sources: str) -> None:
    """The arguments that `kit` shares."""
    parser.add_argument("source", metavar="SOURCE", help=f"{sources}: {', '.join(PRESETS)}")
    parser.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    parser.add_argument("--seed", type=int, default=0, help="of what is drawn (default 0)")
    for name, what in CUTS.items():
        option = f"--{name.replace('_', '-')}"
        parser.add_argument(option, type=int, metavar="N", help=f"keep only the first N {what}")
    parser.add_argument("--decoded", action="store_true", help="plain float32, nothing quantised")


def blueprint_of(args: argparse.Namespace) -> "Blueprint":
    from kimi_ref.weights.writing.synthesis import plan_synthesis

    cuts = {name: getattr(args, name) for name in CUTS}
    blueprint = plan_synthesis(args.source, args.decoded, **cuts)
    for warning in () if args.json else blueprint.warnings:  # the JSON holds them
        print(f"kimi-ref: warning: {warning}", file=sys.stderr)
    return blueprint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_synthesis(parser, "a config.json, a folder with one, or a preset")
    parser.add_argument(
        "--for",
        dest="backend",
        metavar="BACKEND",
        help="write that backend's dialect: transformers, mlx, mlx-lm, llamacpp, or a plugin's",
    )


def _write_dialect(blueprint: "Blueprint", args: argparse.Namespace) -> None:
    from kimi_ref.backends.registry import get_backend, install_command

    backend, release = get_backend(args.backend), blueprint.preset.release
    if backend.releases and release not in backend.releases:
        raise InputError(f"{args.backend}: has no {release}, only {', '.join(backend.releases)}")
    try:
        backend.write_checkpoint(blueprint.model(args.seed), args.folder)
    except ImportError as error:
        raise InputError(f"{args.backend}: {error}; {install_command(backend)}") from error


def run(args: argparse.Namespace) -> int:
    from kimi_ref.weights.loading.checkpoint import readable_size

    if args.backend and args.decoded:
        raise InputError("--decoded: cannot go with --for, as a dialect has its own storage")
    blueprint = blueprint_of(args)
    if args.backend:
        _write_dialect(blueprint, args)
    else:
        blueprint.write(args.seed, args.folder)
    files = sorted(path for path in args.folder.rglob("*") if path.is_file())
    size = sum(path.stat().st_size for path in files)
    emit(
        args,
        f"{args.folder}: wrote {args.source} with seed {args.seed}, {readable_size(size)}",
        {
            "folder": str(args.folder),
            "files": list(map(str, files)),
            "bytes": size,
            "warnings": list(blueprint.warnings),
        },
    )
    return 0
