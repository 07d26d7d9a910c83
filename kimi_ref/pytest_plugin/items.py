"""The tests that `--kimi-artifacts` adds, and the rule that judging nothing is no pass."""

import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import pytest

from kimi_ref.backends import CheckResult, check, get_backend
from kimi_ref.backends.checking.reproduction import FAILURES
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.diff import diff
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.dumps.engines import ENGINES
from kimi_ref.parity.kit.exercise import Exercise, exercise_of, summary
from kimi_ref.parity.kit.folder import CHECKPOINT, Kit
from kimi_ref.parity.report import Report
from kimi_ref.parity.report.terminal import printable
from kimi_ref.pytest_plugin.discovery import Subject, discover, listing
from kimi_ref.settings import SETTINGS
from kimi_ref.weights.loading.loader import load, read_config
from kimi_ref.weights.part import Part

# A test's properties, by which its results reach the summary even from another process.
HEADLINE, EXERCISE = "kimi_ref_verdict", "kimi_ref_exercise"


def _judge_dump(model: Kimi, root: Path, path: Path, options: dict[str, Any]) -> Report:
    source = listing(path) if "shards" in options and path.is_dir() else path
    if (kit := Kit.find(root)) is None:
        return diff(model, source, **options)
    dump = open_dump(source, options.pop("names", None), options.pop("shards", None))
    if probe := kit.probe_of(path):
        dump = kit.with_inputs(dump, probe)
    report = diff(model, dump, **options)
    kit.refuse_golden(dump, report)
    return report


def judge(
    root: Path, subject: Subject, failures: Path, python: str | None = None
) -> tuple[Report | CheckResult, Exercise]:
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
    report = _judge_dump(model, root, subject.path, options)
    return report, exercise_of(model.config, report, Part.of(model.config, **part))


class ParityItem(pytest.Item):
    def __init__(self, *, root: Path, subject: Subject, failures: Path, **node: Any) -> None:
        super().__init__(**node)
        self.root, self.subject, self.failures = root, subject, failures
        self.add_marker("parity")

    def runtest(self) -> None:
        try:
            python = self.config.getoption("kimi_python")
            result, shown = judge(self.root, self.subject, self.failures, python)
            lists = {"modules": sorted(shown.modules), "mechanisms": sorted(shown.mechanisms)}
            self.user_properties.append((EXERCISE, {"root": str(self.root)} | lists))
            text, passed = str(result), result.verdict == "pass"
        except InputError as error:
            text, passed = "\n".join(map(printable, f"BAD INPUT: {error}".splitlines())), False
        self.user_properties.append((HEADLINE, text.splitlines()[0]))
        if not passed:
            pytest.fail(text, pytrace=False)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.subject.path, None, self.name


class ParityRun:
    """The hooks, which are registered only when the option is given."""

    def __init__(self, config: pytest.Config) -> None:
        here = config.invocation_params.dir
        try:
            self.found = {
                folder: discover(here / folder) for folder in config.getoption("kimi_artifacts")
            }
        except InputError as error:
            raise pytest.UsageError(f"--kimi-artifacts: {printable(str(error))}") from None
        unused = Path(tempfile.gettempdir()) / f"{FAILURES}-{uuid.uuid4().hex[:12]}"
        self.here, self.failures = here, here / (config.getoption("kimi_failures") or unused)
        self.headlines: dict[str, str] = {}
        self.exercised: dict[str, Exercise] = defaultdict(Exercise)  # by folder
        self.judged_nothing = False

    def _items(self, session: pytest.Session) -> Iterator[ParityItem]:
        for folder, subjects in self.found.items():
            for subject in subjects:
                if subject.kind != "unknown":
                    yield ParityItem.from_parent(
                        session,
                        name=printable(subject.name),
                        nodeid=printable(f"{Path(folder).as_posix()}::{subject.name}"),
                        root=self.here / folder,
                        subject=subject,
                        failures=self.failures,
                    )

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # before -m and -k choose among them
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Any:
        items += (added := list(self._items(session)))
        collected = pytest.CollectReport("", "passed", None, list(added))
        session.ihook.pytest_collectreport(report=collected)
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        properties: dict[str, Any] = dict(report.user_properties)
        if headline := properties.get(HEADLINE):
            self.headlines[report.nodeid] = headline
        if shown := properties.get(EXERCISE):
            sets = frozenset(shown["modules"]), frozenset(shown["mechanisms"])
            self.exercised[shown["root"]] |= Exercise(*sets)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = session.config
        only_listing = config.getoption("collectonly") or hasattr(config, "workerinput")  # xdist's
        self.judged_nothing = not (self.headlines or only_listing)
        if self.judged_nothing and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # after pytest's own list of failures
    def pytest_terminal_summary(self, terminalreporter: Any) -> Any:
        yield
        terminalreporter.section("kimi-ref")
        for nodeid, headline in self.headlines.items():
            terminalreporter.line(f"{nodeid}  {headline}")
        for folder, subjects in self.found.items():
            if unknown := [subject.name for subject in subjects if subject.kind == "unknown"]:
                listed = printable(f"{folder}: neither dumps nor artifacts: {', '.join(unknown)}")
                terminalreporter.line(listed, yellow=True)
            if (exercise := self.exercised.get(str(self.here / folder))) is not None:
                terminalreporter.line(printable(f"Over all that passed in {folder}"), bold=True)
                for line in summary(read_config(self.here / folder / CHECKPOINT), exercise):
                    terminalreporter.line(f"  {line}")
        if self.judged_nothing:
            terminalreporter.line("Nothing was judged, which is no pass: see -m and -k", red=True)
