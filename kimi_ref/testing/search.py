"""`check_kernel`: search a mechanism's inputs for the smallest case that a kernel gets wrong."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from random import Random
from typing import Any

import torch

from kimi_ref.errors import InputError
from kimi_ref.testing.calls import KernelMismatch
from kimi_ref.testing.compare import check_call
from kimi_ref.testing.kernel_cases import KernelCase, values_to_draw
from kimi_ref.testing.mechanisms import as_mechanism

Values = Mapping[str, Sequence[Any]]
# Shrinking tries each of a choice's first 130 values, then about 16 of the rest.
SCANNED = 130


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
    **pins: Any,
) -> list[KernelCase]:
    """Return the cases that `kernel` passed, or raise `KernelMismatch` with the smallest failure.

    Args:
        kernel: takes the positional arguments of `golden(mechanism)` and returns what it does.
        backward: also judge the gradient of every float input.
        tf32: the kernel multiplies float32 in TF32 on purpose.
        ignore: results that the kernel does not give, such as "state" or "gradient of state".
        pins: a value, list or range for any of `choices(mechanism)`, such as
            `key_dim=128, tokens=[64, 128], packed=False`.
    """
    __tracebackhide__ = True
    if not callable(kernel):
        raise InputError(f"kernel: expected a function, got {kernel!r}")
    if examples < 1:
        raise InputError(f"examples: expected at least 1, got {examples}")
    drawn, golden = values_to_draw(mechanism, dtype, device, pins), as_mechanism(mechanism, ignore)
    passed: dict[str, KernelCase] = {}
    unchecked: list[list[str]] = []  # for each case, the outputs where zeros would pass too
    failures: list[KernelMismatch] = []

    def fails(case: KernelCase) -> bool:
        if str(case) in passed:
            return False
        try:
            unchecked.append(check_call(kernel, golden, case.args, {}, backward, tf32))
        except KernelMismatch as mismatch:
            mismatch.case = case
            failures.append(mismatch)
            return True
        passed[str(case)] = case
        return False

    random = Random(seed)
    for _ in range(examples):
        picked = {name: random.choice(values) for name, values in drawn.items()}
        if fails(case := KernelCase(mechanism, dtype, device, picked)):
            with suppress(torch.AcceleratorError):  # after an illegal access, a GPU takes no work
                _shrink(case, drawn, fails)
            options = {"backward": backward, "tf32": tf32, "ignore": sorted(golden.ignored)}
            raise _with_reproduction(failures[-1], options)
    if all(unchecked):
        name = unchecked[0][0]
        raise KernelMismatch(
            f"inconclusive: with these pins, round-off in {dtype} could hide all of {name}."
        )
    return list(passed.values())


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


def _with_reproduction(mismatch: KernelMismatch, options: Mapping[str, Any]) -> KernelMismatch:
    flags = "".join(f", {name}={value}" for name, value in options.items() if value)
    mismatch.args = (
        f"{mismatch.case.mechanism}: {mismatch}\nThe smallest failing case, whose tensors are in "
        f"this error's `case.args`:\n  check_kernel(kernel, {mismatch.case}{flags})",
    )
    return mismatch
