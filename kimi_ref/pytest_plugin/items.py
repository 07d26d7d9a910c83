"""The tests that `--kimi-artifacts` adds, and the rule that judging nothing is no pass."""

import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from kimi_ref.backends import CheckResult, check
from kimi_ref.backends.checking.reproduction import FAILURES
from kimi_ref.errors import InputError
from kimi_ref.parity.diff import diff
from kimi_ref.parity.dumps.engines import ENGINES
from kimi_ref.parity.report import Report
from kimi_ref.parity.report.terminal import printable
from kimi_ref.pytest_plugin.discovery import CHECKPOINT, Subject, discover, listing
from kimi_ref.settings import SETTINGS
from kimi_ref.weights.loading.loader import load

HEADLINE = "kimi_ref_verdict"


def judge(root: Path, subject: Subject, failures: Path) -> Report | CheckResult:
    options = dict(subject.options)
    for key in ("names", "weights"):
        if isinstance(options.get(key), str) and options[key] not in ENGINES:
            options[key] = root / options[key]
    if "images" in options:
        options["images"] = [root / str(image) for image in options["images"]]
    settings = options.pop("settings", {})
    if unknown := settings.keys() - SETTINGS.keys():
        raise InputError(f"settings: no {min(unknown)}; there are {', '.join(SETTINGS)}")
    part = {key: options.pop(key, None) for key in ("layers", "only")}
    model = load(root / CHECKPOINT, **part, **settings)
    if subject.kind == "artifact":
        return check(model, subject.path, out=failures, **options)
    ranks = "shards" in options and subject.path.is_dir()
    return diff(model, listing(subject.path) if ranks else subject.path, **options)


class ParityItem(pytest.Item):
    def __init__(self, *, root: Path, subject: Subject, failures: Path, **node: Any) -> None:
        super().__init__(**node)
        self.root, self.subject, self.failures = root, subject, failures
        self.add_marker("parity")

    def runtest(self) -> None:
        try:
            result = judge(self.root, self.subject, self.failures)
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
        if headline := dict(report.user_properties).get(HEADLINE):
            self.headlines[report.nodeid] = str(headline)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = session.config
        only_listing = config.getoption("collectonly") or hasattr(config, "workerinput")  # xdist's
        self.judged_nothing = not (self.headlines or only_listing)
        if self.judged_nothing and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("kimi-ref")
        for nodeid, headline in self.headlines.items():
            terminalreporter.line(f"{nodeid}  {headline}")
        for folder, subjects in self.found.items():
            if unknown := [subject.name for subject in subjects if subject.kind == "unknown"]:
                listed = printable(f"{folder}: neither dumps nor artifacts: {', '.join(unknown)}")
                terminalreporter.line(listed, yellow=True)
        if self.judged_nothing:
            terminalreporter.line("Nothing was judged, which is no pass: see -m and -k", red=True)
