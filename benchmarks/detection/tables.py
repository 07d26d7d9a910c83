"""The Markdown that the faults, targets and honest suites print."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from benchmarks.detection.effects import ABOVE_ROUND_OFF, LARGE
from benchmarks.detection.engines import AUTOCAST
from benchmarks.detection.recipes import FULL_TAPS, TARGETS
from benchmarks.detection.runs import Result

Groups = dict[str, Sequence[Result]]
IDLE = 1e-9  # a fault that moves no row further changed nothing


def share(items: Sequence[Any], test: Callable[[Any], object]) -> str:
    hits = sum(map(bool, map(test, items)))
    return f"{hits:,} of {len(items):,} ({hits / len(items):.1%})" if items else "none run"


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|")


def _table(
    title: str, groups: Groups, columns: dict[str, Callable[[Sequence[Result]], str]]
) -> None:
    print()
    print_row(title, *columns)
    print_row(*["---"] * (1 + len(columns)))
    for name, group in groups.items():
        print_row(name, *(column(group) for column in columns.values()))


def _by(results: Sequence[Result], field: str) -> Groups:
    key = attrgetter(f"recipe.{field}")
    return {name: [r for r in results if key(r) == name] for name in sorted(set(map(key, results)))}


def _under_autocast(results: Sequence[Result]) -> Groups:
    return {AUTOCAST: [r for r in results if AUTOCAST in r.recipe.arithmetic]}


def _list(title: str, results: Iterable[Result]) -> None:
    lines = []
    for r in results:
        found = f"{r.verdict}{f' at {r.tap}' if r.tap else ''}, {r.budget_used:.2f} of the budget"
        if r.stage:
            found += f"; moves a row of {r.stage} by {r.moved:.1%}, round-off {r.round_off:.2%}"
        lines.append(f"- `{r.id}`: {found} ({r.recipe})")
    print(f"\n{title}:" + ("\n\n" + "\n".join(lines) if lines else " none."))


def print_faults(results: Sequence[Result]) -> None:
    active, located = [r for r in results if r.moved > IDLE], attrgetter("located")
    print(f"\n## Faults outside the catalogue\n\n{len(_by(results, 'fault'))} kinds.", end=" ")
    print(f"A large fault moves some row by over {LARGE:.0%}, and by {ABOVE_ROUND_OFF} times that")
    print(
        f"row's own round-off. {len(results) - len(active)} draws changed nothing and are left out."
    )
    groups = {"all": active} | _by(active, "weights") | _by(active, "precision")
    groups |= _under_autocast(active)
    columns = {
        "Large: fail where they start": lambda g: share([r for r in g if r.must_show], located),
        "Smaller: fail where they start": lambda g: share(
            [r for r in g if not r.must_show], located
        ),
    }
    _table("Faults", groups, columns)
    _list("Large faults missed", (r for r in active if r.must_show and not r.located))
    elsewhere = (r for r in results if r.verdict == "fail" and not r.located and not r.must_show)
    _list("Other faults that fail at another tap", elsewhere)


def print_targets(results: Sequence[Result]) -> None:
    print("\n## Faults smaller than round-off, in bfloat16")
    groups = {
        f"{name}, {abs(recipe.gain - 1):.0%} off": [
            r for r in results if r.id.split(":")[1] == name
        ]
        for name, recipe in TARGETS.items()
    }
    _table("Target", groups, {"Fail where they start": lambda g: share(g, attrgetter("located"))})
    _list("Targets missed", (r for r in results if not r.located))


def print_honest(results: Sequence[Result]) -> None:
    def inconclusive(group: Sequence[Result], full: bool) -> str:
        tapped = [r for r in group if (r.recipe.taps in FULL_TAPS) == full]
        return share(tapped, lambda r: r.verdict == "inconclusive")

    print("\n## Honest runs")
    columns = {
        "Fail": lambda g: share(g, lambda r: r.verdict == "fail"),
        "Inconclusive, fully tapped": lambda g: inconclusive(g, True),
        "Inconclusive, sparse taps": lambda g: inconclusive(g, False),
    }
    groups = {"all": results} | _by(results, "weights") | _by(results, "precision")
    _table("Runs", groups | _under_autocast(results), columns)
    used = sorted(r.budget_used for r in results)
    print(f"\nShare of the budget used: median {used[len(used) // 2]:.2f}, most {used[-1]:.2f}.")
    _list("False alarms", (r for r in results if r.verdict == "fail"))
    doubted = (r for r in results if r.verdict == "inconclusive" and r.recipe.taps in FULL_TAPS)
    _list("Inconclusive although fully tapped", doubted)
