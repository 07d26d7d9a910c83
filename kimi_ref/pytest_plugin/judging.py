"""The verdict on each dump and artifact of a folder, and on all of them together."""

import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

from kimi_ref.backends import CheckResult, check, get_backend
from kimi_ref.backends.checking.reproduction import FAILURES
from kimi_ref.errors import InputError, printable
from kimi_ref.parity.diff import diff
from kimi_ref.parity.dumps.engines import ENGINES
from kimi_ref.parity.dumps.formats import READERS
from kimi_ref.parity.kit.exercise import Exercise, exercise_of, summary
from kimi_ref.parity.kit.folder import CHECKPOINT, Kit
from kimi_ref.parity.probes.named import probes
from kimi_ref.parity.report import Report
from kimi_ref.pytest_plugin.discovery import OPTIONS, Subject, listing
from kimi_ref.settings import SETTINGS
from kimi_ref.weights.loading.loader import load, read_config
from kimi_ref.weights.names import planner
from kimi_ref.weights.part import Part

BAD_INPUT = "bad input"


class Judgement(NamedTuple):
    verdict: str  # a report's, or `BAD_INPUT`
    text: str
    document: dict[str, Any]
    exercise: Exercise = Exercise()

    @property
    def headline(self) -> str:
        return self.text.splitlines()[0]


def unused_folder() -> Path:
    """For failing inputs, unless the user names a place. It is made only if there are any."""
    return Path(tempfile.gettempdir()) / f"{FAILURES}-{uuid.uuid4().hex[:12]}"


def _result(
    root: Path, subject: Subject, failures: Path, python: str | None, diagnose: bool
) -> tuple[Report | CheckResult, Exercise]:
    if subject.kind == "stray":
        what = "holds nothing" if subject.path.is_dir() else f"not one of {', '.join(READERS)}"
        raise InputError(f"{subject.path}: {what}. Remove it, or give it null in {OPTIONS}")
    options = dict(subject.options)
    for key in ("names", "weights"):
        if isinstance(options.get(key), str) and options[key] not in ENGINES:
            options[key] = root / options[key]
    if "python" in options:
        options["python"] = root / options["python"]
    if python and "backend" in options and get_backend(options["backend"]).serves:
        options["python"] = python
    if "images" in options:
        options["images"] = [root / str(image) for image in options["images"]]
    settings = options.pop("settings", {})
    if unknown := settings.keys() - SETTINGS.keys():
        raise InputError(f"settings: no {min(unknown)}; there are {', '.join(SETTINGS)}")
    part = {key: options.pop(key, None) for key in ("layers", "only")}
    model = load(root / CHECKPOINT, **part, **settings)
    if subject.kind == "artifact":
        checked = check(model, subject.path, out=failures, **options)
        reports = checked.reports if checked.verdict == "pass" else []
        shown = (exercise_of(model.config, report, Part()) for report in reports)
        return checked, reduce(or_, shown, Exercise())
    source = listing(path) if (path := subject.path).is_dir() and "shards" in options else path
    report = diff(model, source, diagnose=diagnose, **options)
    return report, exercise_of(model.config, report, Part.of(model.config, **part))


def judge(
    root: Path, subject: Subject, failures: Path, python: str | None = None, diagnose: bool = True
) -> Judgement:
    """`failures` is where an artifact's failing inputs are saved."""
    try:
        result, shown = _result(root, subject, failures, python, diagnose)
    except InputError as error:
        text = "\n".join(map(printable, f"BAD INPUT: {error}".splitlines()))
        return Judgement(BAD_INPUT, text, {"error": str(error)})
    return Judgement(result.verdict, str(result), result.to_dict(), shown)


def overview(
    root: Path, label: str, subjects: Iterable[Subject], exercises: Sequence[Exercise]
) -> Iterator[str]:
    """What follows the verdicts. `exercises` are of the subjects that were judged."""
    if unknown := [subject.name for subject in subjects if subject.kind == "unknown"]:
        yield printable(f"{label}: neither dumps nor artifacts: {', '.join(unknown)}")
    if not exercises:
        return
    try:
        config, kit = read_config(root / CHECKPOINT), Kit.find(root)
        asked = {name: dict(kit.inputs(name)) for name in kit.pictures} if kit else probes(config)
        lines = list(summary(planner(config), asked, reduce(or_, exercises)))
    except InputError as error:
        lines = [printable(f"Unknown, since {error}")]
    yield printable(f"Over all that passed in {label}")
    yield from (f"  {line}" for line in lines)
