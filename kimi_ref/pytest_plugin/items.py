"""The tests that `--kimi-artifacts` adds, and the rule that judging nothing is no pass."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from kimi_ref.errors import InputError, printable
from kimi_ref.parity.kit.exercise import Exercise
from kimi_ref.pytest_plugin.discovery import Subject, discover
from kimi_ref.pytest_plugin.judging import judge, overview, unused_folder

# A test's properties, by which its results reach the summary even from another process.
HEADLINE, EXERCISE = "kimi_ref_verdict", "kimi_ref_exercise"


class ParityItem(pytest.Item):
    def __init__(self, *, root: Path, subject: Subject, failures: Path, **node: Any) -> None:
        super().__init__(**node)
        self.root, self.subject, self.failures = root, subject, failures
        self.add_marker("parity")

    def runtest(self) -> None:
        judged = judge(self.root, self.subject, self.failures, self.config.getoption("kimi_python"))
        shown = judged.exercise
        lists = {"modules": sorted(shown.modules), "mechanisms": sorted(shown.mechanisms)}
        self.user_properties.append((EXERCISE, {"root": str(self.root)} | lists))
        self.user_properties.append((HEADLINE, judged.headline))
        if judged.verdict != "pass":
            pytest.fail(judged.text, pytrace=False)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.subject.path, None, self.name


class ParityRun:
    """The hooks, which are registered only when the option is given."""

    def __init__(self, config: pytest.Config, alone: bool) -> None:
        here, self.alone = config.invocation_params.dir, alone
        try:
            self.found = {
                folder: discover(here / folder) for folder in config.getoption("kimi_artifacts")
            }
        except InputError as error:
            raise pytest.UsageError(f"--kimi-artifacts: {printable(str(error))}") from None
        self.here, self.failures = (
            here,
            here / (config.getoption("kimi_failures") or unused_folder()),
        )
        self.headlines: dict[str, str] = {}
        self.exercised: dict[str, list[Exercise]] = defaultdict(list)  # by folder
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
            self.exercised[shown["root"]].append(Exercise(*sets))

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
            root = self.here / folder
            for line in overview(root, folder, subjects, self.exercised[str(root)]):
                terminalreporter.line(line)
        if self.alone:
            terminalreporter.line(
                "No other tests were collected. To run yours too, give their path"
            )
        if self.judged_nothing:
            terminalreporter.line("Nothing was judged, which is no pass: see -m and -k", red=True)
