"""Run every backend on every release that it has, and write the tables in backend_table.md.

    python -m benchmarks.backend_table [--backend NAME ...] [--release NAME ...]

Rows that are not chosen, or whose backend is not installed, stay as they are.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import kimi_ref
from kimi_ref.backends import CheckResult, Options, Shape, check, get_backend
from kimi_ref.backends.checking.drawing import standard_shapes
from kimi_ref.backends.graphs.backend import GraphBackend
from kimi_ref.backends.registry import BUILT_IN, missing_packages, open_backend
from kimi_ref.errors import InputError
from kimi_ref.export import export
from kimi_ref.files import staged
from kimi_ref.model import Kimi
from kimi_ref.presets import RELEASES
from tests.export.small import small_model

PAGE = Path(__file__).parents[1] / "benchmarks/backend_table.md"
HEADINGS = {
    "verdicts": "Backend | Release | Version | float32 | Deviations undone | bfloat16, undone",
    "deviations": "Backend | Release | Deviation | Smallest input | First failure",
}
Row = list[str]


def verdict(result: CheckResult) -> str:
    if result.verdict != "pass":
        print(result, flush=True)
    return result.verdict


def reproduction(name: str, model: Kimi, others: tuple[str, ...]) -> Row:
    """What is left to find when all of a backend's other deviations are undone."""
    backend = open_backend(name, model, None, Options(corrections=others))
    cases = standard_shapes(model.config, backend.capabilities)
    cases += [replace(shape, stray_pad=True) for shape in cases if shape.grids][:1]
    result = check(backend.model, backend, cases=cases)
    if result.verdict != "fail":
        return ["none: within round-off", ""]
    failure = result.failures[0]
    assert isinstance(failure.shape, Shape) and failure.report, str(result)
    tap = next(tap for tap in failure.report.taps if tap.status == "fail")
    return [str(failure.shape), f"`{tap.name}`"]


def measure(name: str, release: str, exports: Path) -> Iterator[tuple[str, Row]]:
    backend = get_backend(name)
    if issubclass(backend, GraphBackend):
        model, folder = small_model(release), exports / release / backend.format
        if not folder.exists():
            export(model, folder, backend.format, taps=True)
        result = check(model, folder, backend=name)
        yield "verdicts", [str(result.version), verdict(result), "", ""]
        return
    model = kimi_ref.load(f"{release}-tiny")
    known = [deviation for deviation in backend.deviations if release in deviation.releases]
    shipped = check(model, name, shrink=False)
    undone = verdict(check(model, name, correct="all")) if known else ""
    try:
        narrow = verdict(check(model, name, correct="all", precision="bfloat16"))
    except InputError as refusal:
        print(name, release, refusal, sep="  ", flush=True)
        narrow = "cannot run"
    as_shipped = "fail" if shipped.verdict == "fail" and known else verdict(shipped)
    yield "verdicts", [str(shipped.version), as_shipped, undone, narrow]
    for deviation in known:
        others = tuple(other.name for other in known if other is not deviation)
        what = f"`{deviation.name}`: {deviation.summary}"
        yield "deviations", [what, *reproduction(name, model, others)]


def with_rows(page: str, table: str, key: Row, rows: list[Row]) -> str:
    """The page with one backend's rows for one release replaced in one of its tables."""
    found = re.search(f"(?s)<!-- {table} -->\n(.*?)<!-- end -->", page)
    assert found, f"{PAGE} has lost its marks for the {table}"
    old = [[cell.strip() for cell in line.split("|")[1:-1]] for line in found[1].splitlines()[2:]]
    new = [row for row in old if row[:2] != key] + [key + row for row in rows]
    new.sort(key=lambda row: (list(BUILT_IN).index(row[0]), list(RELEASES).index(row[1])))
    lines = [f"| {HEADINGS[table]} |", "|---" * (HEADINGS[table].count("|") + 1) + "|"]
    lines += [f"| {' | '.join(row)} |" for row in new]
    return page[: found.start(1)] + "\n".join(lines) + "\n" + page[found.end(1) :]


def refresh(name: str, release: str, exports: Path) -> None:
    measured, page = list(measure(name, release, exports)), PAGE.read_text()
    for table in HEADINGS:
        rows = [row for kind, row in measured if kind == table]
        page = with_rows(page, table, [name, release], rows)
    with staged(PAGE) as scratch:
        scratch.write_text(page)
    print(name, release, *measured[0][1], sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [name for name in BUILT_IN if not get_backend(name).remote]
    parser.add_argument("--backend", nargs="+", choices=names, default=names)
    parser.add_argument("--release", nargs="+", choices=RELEASES, default=RELEASES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kimi-ref-") as exports:
        for name in args.backend:
            if missing := missing_packages(backend := get_backend(name)):
                print(f"{name}: left as it is; {missing}")
                continue
            for release in args.release:
                if release in (backend.releases or RELEASES):
                    refresh(name, release, Path(exports))


if __name__ == "__main__":
    main()
