"""`kimi-ref synth`"""

import argparse
from pathlib import Path

from kimi_ref.cli.options import emit
from kimi_ref.errors import InputError
from kimi_ref.presets import PRESETS, get_preset
from kimi_ref.weights.writing.shrink import shrink


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("preset", metavar="PRESET", help=", ".join(PRESETS))
    parser.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    parser.add_argument("--seed", type=int, default=0, help="of the weights (default 0)")
    for option, what in {
        "--layers": "decoder layers",
        "--experts": "routed experts of each layer",
        "--vision-layers": "blocks of the tower",
        "--vocab": "vocabulary entries",
    }.items():
        parser.add_argument(option, type=int, metavar="N", help=f"keep only the first N {what}")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--decoded", action="store_true", help="plain float32, nothing quantised")
    form.add_argument(
        "--for",
        dest="backend",
        metavar="BACKEND",
        help="write that backend's dialect: transformers, mlx, mlx-lm, llamacpp, or a plugin's",
    )


def run(args: argparse.Namespace) -> int:
    from kimi_ref.weights.loading.checkpoint import readable_size
    from kimi_ref.weights.loading.loader import load
    from kimi_ref.weights.writing.writer import write_checkpoint

    sizes = args.layers, args.experts, args.vision_layers, args.vocab
    preset = shrink(get_preset(args.preset), *sizes)
    model = load(preset, seed=args.seed, on_demand=True)
    if args.backend:
        from kimi_ref.backends.registry import get_backend, install_command

        backend = get_backend(args.backend)
        if backend.releases and preset.release not in backend.releases:
            known = ", ".join(backend.releases)
            raise InputError(f"{args.backend}: has no {preset.release}, only {known}")
        try:
            backend.write_checkpoint(model, args.folder)
        except ImportError as error:
            raise InputError(f"{args.backend}: {error}; {install_command(backend)}") from error
    else:
        write_checkpoint(model, args.folder, args.decoded)
    files = sorted(path for path in args.folder.rglob("*") if path.is_file())
    size = sum(path.stat().st_size for path in files)
    emit(
        args,
        f"{args.folder}: wrote {args.preset} with seed {args.seed}, {readable_size(size)}",
        {"folder": str(args.folder), "files": list(map(str, files)), "bytes": size},
    )
    return 0
