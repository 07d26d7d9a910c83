"""The manual's examples run, and its links and the tests that it names exist."""

import os
import re
import shlex
from pathlib import Path

import pytest

from kimi_ref.cli import main
from tests.judge.test_diagnosis import PUBLIC

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES += [ROOT / "tests/port-bugs.md", ROOT / "benchmarks/README.md"]
EXAMPLE = re.compile(r"^(<!-- not run: .*-->\n)?```(python|console)\n((?s:.*?))^```", re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def _examples(page):
    return [(kind, text) for excuse, kind, text in EXAMPLE.findall(page.read_text()) if not excuse]


def _run_commands(text, capsys):
    """A command that is followed by output must print a first line like that one."""
    for example in re.split(r"^\$ ", text.replace("\\\n", " "), flags=re.MULTILINE)[1:]:
        command, *shown = example.splitlines()
        program, *words = shlex.split(command, comments=True)
        if program == "cd":
            os.chdir(*words)
        elif program == "kimi-ref":
            capsys.readouterr()
            status, printed = main(words), capsys.readouterr()
            assert status in (0, 1, 3), f"{command}: {printed.err}"
            if shown and re.match("PASS|FAIL|INCONCLUSIVE", shown[0]):
                assert printed.out.split(",")[0].splitlines()[0] == shown[0].split(",")[0]


@pytest.mark.parametrize("page", [p for p in PAGES if _examples(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    namespace = {"__name__": "__main__"}
    for kind, text in _examples(page):
        monkeypatch.chdir(tmp_path)
        if kind == "python":
            exec(compile(text, page.name, "exec"), namespace)
        else:
            _run_commands(text, capsys)


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in _anchors(target), f"{path}#{anchor}"


def test_each_public_bug_has_a_test_or_is_marked_as_not_caught():
    text = (ROOT / "tests/port-bugs.md").read_text()
    found = re.findall(r"^\| (\d+) \|.*\|.*\| (.*) \|$", text, re.MULTILINE)
    rows = {int(number): caught_by for number, caught_by in found}
    assert list(rows) == list(range(1, 46))
    for number, caught_by in rows.items():
        assert re.search(r"^judge|^kernel|::test_|^\*\*Not caught\.\*\* \S", caught_by), number
    assert {number for number in rows if rows[number].startswith("judge")} == PUBLIC.keys()
    for path, test in re.findall(r"`(\w+/test_\w+\.py)::(\w+)", text):
        assert f"def {test}(" in (ROOT / "tests" / path).read_text(), test


def test_the_kits_page_has_the_manuals_diagrams():
    (diagrams,) = re.findall(r"(?s)```text\n.*?```", (ROOT / "docs/model.md").read_text())
    assert diagrams in (ROOT / "kimi_ref/parity/kit/page.md").read_text()
