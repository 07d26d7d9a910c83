"""`kimi-ref kit`"""

import argparse
import shlex
from functools import partial
from pathlib import Path

from kimi_ref.cli.options import emit
from kimi_ref.cli.synth import CUTS, add_synthesis, blueprint_of
from kimi_ref.errors import InputError
from kimi_ref.presets import find_preset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_synthesis(parser, "a checkpoint, a config.json, a folder with only that, or a preset")


def _has_weights(source: str) -> bool:
    """Whether it is to be loaded rather than synthesised. What is not here may be a repo id."""
    path = Path(source).expanduser()
    if find_preset(source) or path.is_file():
        return False
    return not (path / "config.json").is_file() or any(path.glob("*.safetensors*"))


def run(args: argparse.Namespace) -> int:
    from kimi_ref.parity.kit.writing import adopt_checkpoint, write_kit

    warnings: tuple[str, ...] = ()
    if not _has_weights(args.source):
        blueprint = blueprint_of(args)
        write_checkpoint, warnings = partial(blueprint.write, args.seed), blueprint.warnings
    elif args.decoded or any(getattr(args, name) is not None for name in CUTS):
        raise InputError(
            f"{args.source}: only seeded weights are cut or decoded; name a preset or a config.json"
        )
    else:
        write_checkpoint = partial(adopt_checkpoint, args.source)
    probes = write_kit(write_checkpoint, args.folder, args.seed)
    emit(
        args,
        f"{args.folder}: wrote a checkpoint, and {len(probes)} probes with their golden results\n"
        f"Next: read {args.folder / 'README.md'}, put your port's dumps beside it, and run\n"
        f"  kimi-ref diff {shlex.quote(str(args.folder))}",
        {"folder": str(args.folder), "probes": probes, "warnings": list(warnings)},
    )
    return 0
