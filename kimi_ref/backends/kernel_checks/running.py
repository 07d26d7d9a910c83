"""Finds a library's ready checks, prepares it to run here, and runs one."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kimi_ref.backends.interpreter import interpret_triton
from kimi_ref.backends.serving import loopback
from kimi_ref.errors import InputError
from kimi_ref.testing import KernelMismatch, check_kernel, choices


@dataclass(frozen=True)
class ReadyCheck:
    """`pins` keep the cases to what the kernel is meant for. `known` is a fault that it has at
    the version that we pin."""

    mechanism: str
    kernel: Callable[..., Any]
    pins: Mapping[str, Any] = field(default_factory=dict)
    known: str | None = None

    def __str__(self) -> str:
        return ", ".join([self.mechanism, *(f"{name}={x}" for name, x in self.pins.items())])


@dataclass(frozen=True)
class KernelResult:
    verdict: str  # pass, fail or inconclusive
    cases: int
    message: str
    case: Mapping[str, Any] | None = None  # the choices of the failing one


def ready_checks(library: str, names: Sequence[str] = ()) -> dict[str, ReadyCheck]:
    """The named checks, or all of them."""
    checks = import_module(f"kimi_ref.backends.kernel_checks.{library}").CHECKS
    if unknown := [name for name in names if name not in checks]:
        raise InputError(f"{unknown[0]}: no such check; {library} has {', '.join(checks)}")
    return {name: checks[name] for name in names or checks}


def pins_for(checks: Mapping[str, ReadyCheck], given: Mapping[str, Any]) -> dict[str, dict]:
    """Each check's own pins, overridden by those of `given` that it draws.

    What a check fixes at one value is not drawn: a decode kernel keeps its single token.
    """
    pins, used = {}, set()
    for name, check in checks.items():
        fixed = {key for key, x in check.pins.items() if not isinstance(x, list | range)}
        taken = given.keys() & {"data", *choices(check.mechanism)} - fixed
        pins[name] = {**check.pins, **{key: given[key] for key in taken}}
        used |= taken
    if unused := sorted(given.keys() - used):
        raise InputError(f"{unused[0]}: none of these checks draws it")
    return pins


def prepare(library: str, device: str, tf32: bool) -> None:
    for package in (library, "triton"):
        if not find_spec(package):
            raise InputError(f"{package}: is not installed in this Python's environment")
    os.environ.update(loopback.ENVIRONMENT)
    if device != "cpu":
        return
    if library != "fla":
        without_gpu = import_module(f"kimi_ref.backends.{library}.without_gpu")
        getattr(without_gpu, f"prepare_{library}")()
    interpret_triton(tf32=tf32)


def run_check(check: ReadyCheck, **options: Any) -> KernelResult:
    """`options` are those of `check_kernel`, with the pins."""
    try:
        passed = check_kernel(_or_stop(check.kernel), check.mechanism, **options)
    except _NoKernel as absent:
        return KernelResult("inconclusive", 0, f"it cannot be imported: {absent}")
    except KernelMismatch as mismatch:
        if mismatch.case is None:
            return KernelResult("inconclusive", 0, str(mismatch).removeprefix("inconclusive: "))
        known = f"\nA known fault: {check.known}." if check.known else ""
        return KernelResult("fail", mismatch.cases_run, f"{mismatch}{known}", mismatch.case.choices)
    return KernelResult("pass", len(passed), "")


class _NoKernel(BaseException):
    """Not an Exception, which `check_kernel` would take for a fault of the kernel."""


def _or_stop(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            return kernel(*args)
        except ImportError as error:
            raise _NoKernel(error) from error

    return call
