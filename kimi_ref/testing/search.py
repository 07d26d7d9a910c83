"""`check_kernel`: search a mechanism's inputs for the smallest case that a kernel gets wrong."""

from collections.abc import Callable, Iterable
from random import Random
from typing import Any

import torch
from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis.errors import NoSuchExample

from kimi_ref.errors import InputError
from kimi_ref.testing.calls import KernelMismatch
from kimi_ref.testing.compare import judge
from kimi_ref.testing.kernel_cases import KernelCase, cases
from kimi_ref.testing.mechanisms import as_mechanism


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
        pins: a value, list, range or strategy for any of `choices(mechanism)`, such as
            `key_dim=128, tokens=[64, 128], packed=False`.
    """
    __tracebackhide__ = True
    if not callable(kernel):
        raise InputError(f"kernel: expected a function, got {kernel!r}")
    if examples < 1:
        raise InputError(f"examples: expected at least 1, got {examples}")
    strategy = cases(mechanism, dtype=dtype, device=device, **pins)
    golden = as_mechanism(mechanism, ignore)
    passed: dict[str, KernelCase] = {}
    failed: dict[str, KernelMismatch] = {}
    telling: set[str] = set()

    def fails(case: KernelCase) -> bool:
        # A case runs once, so a kernel that fails only now and then still shrinks.
        if (key := str(case)) not in passed and key not in failed:
            try:
                if not judge(kernel, golden, case.args, {}, backward, tf32):
                    telling.add(key)
                passed[key] = case
            except KernelMismatch as mismatch:
                failed[key] = mismatch
            except torch.AcceleratorError:  # after an illegal access, a GPU refuses all work
                if not failed:
                    raise
        return key in failed

    search = settings(
        max_examples=examples,
        phases=(Phase.generate, Phase.shrink),
        derandomize=False,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    try:
        case = find(strategy, fails, settings=search, random=Random(seed))
    except NoSuchExample:
        if telling:
            return list(passed.values())
        raise KernelMismatch(
            f"inconclusive: with these pins, round-off in {dtype} could hide a whole result."
        ) from None
    found = failed[str(case)]
    options = {"backward": backward, "tf32": tf32, "ignore": sorted(golden.ignored)}
    flags = "".join(f", {name}={value}" for name, value in options.items() if value)
    error = KernelMismatch(
        f"{mechanism}: {found}\nThe smallest failing case, whose tensors are in this error's "
        f"`case.args`:\n  check_kernel(kernel, {case}{flags})",
        found.name,
        found.row,
    )
    error.case = case
    raise error from found.__cause__
