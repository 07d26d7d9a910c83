"""`kimi-ref diff KIT`: what the pytest plugin does, without pytest."""

import argparse
from pathlib import Path

from kimi_ref.cli.options import EXIT_STATUS, emit
from kimi_ref.errors import InputError, printable
from kimi_ref.progress import progress
from kimi_ref.pytest_plugin.discovery import OPTIONS, discover
from kimi_ref.pytest_plugin.judging import BAD_INPUT, judge, overview, unused_folder

WORST_FIRST = ("fail", BAD_INPUT, "inconclusive", "pass")


def run(args: argparse.Namespace, defaults: argparse.Namespace) -> int:
    """`defaults` are the arguments that no option was given for."""
    for name in vars(defaults).keys() - {"source", "no_diagnose"}:
        if getattr(args, name) != getattr(defaults, name):
            option = f"--{name.replace('_', '-')}"
            raise InputError(f"{option}: is for one DUMP; a folder's options go in its {OPTIONS}")
    root, failures = Path(args.source).expanduser(), unused_folder()
    if (root / "config.json").is_file() or not root.is_dir():
        raise InputError(f"{args.source}: not a kit, so a DUMP must follow it")
    subjects = discover(root)
    judged = {
        subject.name: judge(root, subject, failures, diagnose=not args.no_diagnose)
        for subject in progress([x for x in subjects if x.kind != "unknown"], "dumps")
    }
    verdict = min((x.verdict for x in judged.values()), key=WORST_FIRST.index)
    closing = list(overview(root, args.source, subjects, [x.exercise for x in judged.values()]))
    lines = [f"{printable(name)}\n{x.text}\n" for name, x in judged.items() if x.verdict != "pass"]
    lines += [
        f"{printable(f'{root.as_posix()}::{name}')}  {x.headline}" for name, x in judged.items()
    ]
    reports = {name: x.document for name, x in judged.items()}
    document = {"verdict": verdict, "reports": reports, "summary": closing}
    emit(args, "\n".join(lines + closing), document)
    return EXIT_STATUS.get(verdict, 2)
