"""`check_kernel`: search a mechanism's inputs for the smallest case that a kernel gets wrong."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, cycle, islice, takewhile
from math import inf
from random import Random
from time import monotonic
from typing import Any

import torch

from kimi_ref.errors import InputError
from kimi_ref.progress import progress
from kimi_ref.testing.calls import KernelMismatch
from kimi_ref.testing.compare import check_call
from kimi_ref.testing.kernel_cases import (
    LARGE_EVERY,
    KernelCase,
    Values,
    large_values,
    real_values,
    values_to_draw,
)
from kimi_ref.testing.mechanisms import as_mechanism

# Shrinking tries each of a choice's first 130 values, then about 16 of the rest.
SCANNED = 130


class PassedCases(list[KernelCase]):
    """The different cases that a kernel passed. Printed, it says how many there were."""

    out_of_time = False  # the time limit stopped the search

    def __str__(self) -> str:
        stopped = " before the time limit stopped the search" * self.out_of_time
        return f"{self[0].mechanism}: {len(self)} case{'s' * (len(self) > 1)} passed{stopped}."


class _OutOfTime(Exception):
    pass


def check_kernel(
    kernel: Callable[..., Any],
    mechanism: str,
    *,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    backward: bool = False,
    tf32: bool = False,
    ignore: str | Iterable[str] = (),
    examples: int = 100,
    seed: int = 0,
    time_limit: float | None = None,
    shrink: bool = True,
    **pins: Any,
) -> PassedCases:
    """Return the cases that `kernel` passed, or raise `KernelMismatch` with the smallest failure.

    Args:
        kernel: takes the positional arguments of `golden(mechanism)` and returns what it does.
        backward: also judge the gradient of every float input.
        tf32: the kernel multiplies float32 in TF32 on purpose.
        ignore: results that the kernel does not give, such as "state" or "gradient of state".
        time_limit: seconds after which no further case starts, shrinking included.
        shrink: if false, report the first failing case as it was drawn.
        pins: a value, list or range for any of `choices(mechanism)`, such as
            `key_dim=128, tokens=[64, 128], packed=False`.
    """
    __tracebackhide__ = True
    if not callable(kernel):
        raise InputError(f"kernel: expected a function, got {kernel!r}")
    if examples < 1:
        raise InputError(f"examples: expected at least 1, got {examples}")
    if time_limit is not None and not (isinstance(time_limit, int | float) and time_limit > 0):
        raise InputError(f"time_limit: expected a positive number of seconds, got {time_limit!r}")
    deadline = monotonic() + (time_limit or inf)
    drawn, golden = values_to_draw(mechanism, dtype, device, pins), as_mechanism(mechanism, ignore)
    large = large_values(mechanism, drawn, pins)
    passed: dict[str, KernelCase] = {}
    unchecked: list[list[str]] = []  # for each case, the outputs where zeros would pass too
    failures: list[KernelMismatch] = []

    def fails(case: KernelCase) -> bool:
        if str(case) in passed:
            return False
        if monotonic() >= deadline:
            raise _OutOfTime
        try:
            unchecked.append(check_call(kernel, golden, case.args, {}, backward, tf32))
        except KernelMismatch as mismatch:
            mismatch.case = case
            failures.append(mismatch)
            return True
        passed[str(case)] = case
        return False

    picks = islice(_picks(drawn, large, real_values(mechanism, drawn, pins), seed), examples)
    out_of_time = False
    try:
        for picked in progress(picks, mechanism, examples):
            if fails(KernelCase(mechanism, dtype, device, picked)):
                break
    except _OutOfTime:
        out_of_time = True
    if failures:
        cases_run, which = len(passed) + 1, "A"
        # After an illegal access, a GPU takes no more work.
        with suppress(_OutOfTime, torch.AcceleratorError):
            if shrink:
                _shrink(failures[0].case, drawn, fails)
                which = "The smallest"
        options = {"backward": backward, "tf32": tf32, "ignore": sorted(golden.ignored)}
        raise _with_reproduction(failures[-1], which, cases_run, options)
    if not passed:
        raise KernelMismatch(f"inconclusive: no case ran within the time limit of {time_limit} s.")
    if all(unchecked):
        name = unchecked[0][0]
        raise KernelMismatch(
            f"inconclusive: with these pins, round-off in {dtype} could hide all of {name}."
        )
    result = PassedCases(passed.values())
    result.out_of_time = out_of_time
    if out_of_time or sys.stderr.isatty():
        print(result, file=sys.stderr)
    return result


def _picks(
    drawn: Values, large: Sequence[Values], real: Sequence[Values], seed: int
) -> Iterator[dict[str, Any]]:
    """Each case's choices. From the tenth case on, the kinds of large case take turns, and every
    other case has the next of the releases' sizes."""
    random, turns, sizes, first = (
        Random(seed),
        cycle(large or [drawn]),
        iter(real),
        LARGE_EVERY // 2,
    )
    for number in count(1):
        kind = next(turns) if number % LARGE_EVERY == first else drawn
        kind = next(sizes, kind) if number > first and number % 2 else kind
        yield {name: random.choice(values) for name, values in kind.items()}


def _shrink(case: KernelCase, drawn: Values, fails: Callable[[KernelCase], bool]) -> None:
    """Simplify one choice at a time until none can be. The last case to fail is the smallest.

    Hypothesis's own shrinker meets far more failing cases, which are the slow ones to check.
    """
    simplest = {name: values[0] for name, values in drawn.items()}
    # Most faults depend on one choice, so first try each choice with all the others at their
    # simplest. Such cases are small and quick.
    shortcuts = [simplest, *(simplest | {name: case.choices[name]} for name in reversed(simplest))]
    case = next(filter(fails, (replace(case, choices=shortcut) for shortcut in shortcuts)), case)
    # Long scans come last, when the tensors are already small.
    names = sorted(drawn.keys() - {"data"}, key=lambda name: (len(drawn[name]), name))
    before = None
    while case != before:
        before = case
        for name in names:
            case = next(filter(fails, _simpler(case, name, drawn)), case)


def _simpler(case: KernelCase, name: str, drawn: Values) -> Iterator[KernelCase]:
    values = list(takewhile(lambda value: value != case.choices[name], dict.fromkeys(drawn[name])))
    # Other sizes give other numbers, which a rare fault may need a second try to meet.
    seeds = [*drawn["data"][: 2 if len(values) < 16 else 0], case.choices["data"]]
    for value in values[:SCANNED] + values[SCANNED :: len(values) // 16 + 1]:
        for data in seeds:
            yield replace(case, choices={**case.choices, name: value, "data": data})


def _with_reproduction(
    mismatch: KernelMismatch, which: str, cases_run: int, options: Mapping[str, Any]
) -> KernelMismatch:
    flags = "".join(f", {name}={value}" for name, value in options.items() if value)
    mismatch.args = (
        f"{mismatch.case.mechanism}: {mismatch}\n{which} failing case, whose tensors are in "
        f"this error's `case.args`:\n  check_kernel(kernel, {mismatch.case}{flags})",
    )
    mismatch.cases_run = cases_run
    mismatch.add_note(f"Cases run: {cases_run}, of which the last failed.")
    return mismatch
