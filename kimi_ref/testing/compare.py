"""`assert_close`: one call of a kernel against the golden function, within a derived budget."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.testing.calls import GRADIENT, Call, KernelMismatch, is_float
from kimi_ref.testing.margins import with_kernels_choice
from kimi_ref.testing.mechanisms import as_mechanism
from kimi_ref.testing.mechanisms.base import Mechanism
from kimi_ref.testing.tolerance import HOPELESS, Tolerance


def assert_close(
    actual: Any,
    golden: str | Callable[..., Any],
    /,
    *args: Any,
    backward: bool = False,
    tf32: bool = False,
    ignore: str | Iterable[str] = (),
    **kwargs: Any,
) -> None:
    """Raise `KernelMismatch` unless `actual` is `golden(*args, **kwargs)` up to round-off.

    Args:
        actual: a kernel, which is called with these arguments and must not change them; or
            the tensors that one returned.
        golden: a mechanism's name, or a pure function that also works in float64.
        args, kwargs: in the kernel's precision and on its device.
        backward: also judge the gradient of every float input.
        tf32: the kernel multiplies float32 in TF32 on purpose.
        ignore: results that the kernel does not give, such as "state" or "gradient of state".
    """
    __tracebackhide__ = True
    if backward and not callable(actual):
        raise InputError("backward: needs the kernel itself, not its results")
    kernel = actual if callable(actual) else lambda *_, **__: actual
    unchecked = check_call(kernel, as_mechanism(golden, ignore), args, kwargs, backward, tf32)
    if unchecked:
        raise KernelMismatch(
            f"inconclusive: on these inputs round-off could hide all of {unchecked[0]}, so zeros "
            "would pass too. Use inputs of an ordinary size, or a wider dtype.",
            unchecked[0],
        )


def check_call(
    kernel: Callable[..., Any],
    mechanism: Mechanism,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    backward: bool,
    tf32: bool,
) -> list[str]:
    """Raises on a mismatch. Returns the outputs for which even zeros would have passed."""
    __tracebackhide__ = True
    if mechanism.outputs[0] in mechanism.ignored:
        raise InputError(f"ignore: {mechanism.outputs[0]} is the result that must be judged")
    call = Call(args, kwargs, _argument_names(mechanism.golden, len(args)))
    pristine = call.map(lambda x: x.detach().cpu().clone(memory_format=torch.contiguous_format))
    with torch.device("cpu"):
        tolerance = Tolerance(mechanism, pristine, backward, tf32)
    results = _run_kernel(kernel, mechanism, call, tolerance.cotangents)
    _check_shapes(results, tolerance.expected)
    with torch.device("cpu"):
        if "chosen" in mechanism.outputs:
            mechanism = with_kernels_choice(mechanism, pristine, results["chosen"].long(), tf32)
            tolerance = Tolerance(mechanism, pristine, backward, tf32)
        return _check_values(results, tolerance)


def _argument_names(golden: Callable[..., Any], count: int) -> tuple[str, ...]:
    names = [f"argument {n}" for n in range(count)]
    with suppress(ValueError):  # torch's built-in functions have no signature
        parameters = inspect.signature(golden).parameters.values()
        named = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        names[: len(named)] = named[:count]
    return tuple(names)


def _memory(x: Tensor) -> Tensor:
    """All the bytes that a tensor is a view of, so that a write beside it shows too."""
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def _run_kernel(
    kernel: Callable[..., Any],
    mechanism: Mechanism,
    call: Call,
    cotangents: Mapping[str, Tensor] | None,
) -> dict[str, Tensor]:
    inputs = call.tensors()
    before = {name: _memory(x).clone() for name, x in inputs.items()}
    try:
        results = call.run(kernel, mechanism, cotangents)
    except KernelMismatch:
        raise
    except Exception as error:
        at = traceback.extract_tb(error.__traceback__)[-1]
        what = str(error) or f"{at.line} ({at.filename}:{at.lineno})"  # a bare assert says nothing
        raise KernelMismatch(f"the kernel raised {type(error).__name__}: {what}") from error
    for name, x in inputs.items():
        if not torch.equal(_memory(x), before[name]):
            raise KernelMismatch(
                f"the kernel changed its input {name}, or the memory around it. If it works in "
                "place on purpose, give it a clone.",
                name,
            )
    return results


def _check_shapes(results: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    if results.keys() != expected.keys():
        wanted, got = ([n for n in x if not n.startswith(GRADIENT)] for x in (expected, results))
        raise KernelMismatch(f"expected the results ({', '.join(wanted)}), got {len(got)}")
    for name, x in expected.items():
        actual = results[name]
        if actual.shape != x.shape:
            raise KernelMismatch(
                f"{name} has shape {list(actual.shape)}, not {list(x.shape)}", name
            )
        if is_float(actual) != is_float(x) or actual.is_complex():
            kind = "floats" if is_float(x) else "integers"
            raise KernelMismatch(f"{name} is {actual.dtype}, but should hold {kind}", name)


def _check_values(results: dict[str, Tensor], tolerance: Tolerance) -> list[str]:
    __tracebackhide__ = True
    for name, x in tolerance.expected.items():
        if not is_float(x) and (differs := results[name] != x).any():
            at = tuple(differs.nonzero()[0].tolist())
            message = f"{name}{list(at)} is {results[name][at].item()}, not {x[at].item()}"
            raise KernelMismatch(message, name, at)
    errors = {name: tolerance.distance(name, x) for name, x in results.items() if is_float(x)}
    for runs, allowed in enumerate(tolerance.budgets(results)):
        shares = {name: errors[name] / limit for name, limit in allowed.items()}
        wrong = [name for name, share in shares.items() if not (share <= 1).all()]
        if not wrong:
            zeros = {name: tolerance.distance(name, torch.zeros(())) for name in allowed}
            return [
                name
                for name, error in zeros.items()
                if error.any() and (error <= allowed[name]).all() and not name.startswith(GRADIENT)
            ]
        worst = shares[wrong[0]].max()
        if worst.isinf() or (runs >= HOPELESS and worst > HOPELESS):
            break
    raise _mismatch(wrong[0], results[wrong[0]], allowed[wrong[0]], tolerance)


def _mismatch(name: str, actual: Tensor, allowed: Tensor, tolerance: Tolerance) -> KernelMismatch:
    errors = tolerance.distance(name, actual)
    over = ~(errors <= allowed)
    row = tuple(over.nonzero()[0].tolist())
    got, expected = (
        tolerance.rows(actual)[row].double(),
        tolerance.rows(tolerance.expected[name])[row],
    )
    if not got.isfinite().all():
        what = "is not finite"
    elif norm := float(expected.norm()):
        error, limit = errors[row] / norm, allowed[row] / norm
        what = f"is off by {error:.3g} of its norm, where round-off explains {limit:.2g}"
    else:
        what = "should be zero"
    start = max(0, int((got - expected).abs().nan_to_num(torch.inf).argmax()) - 2)
    got_text, expected_text = (
        " ".join(f"{value:13.6g}" for value in x[start : start + 5].tolist())
        for x in (got, expected)
    )
    return KernelMismatch(
        f"{name}{list(row) or ''} {what}. Over budget: {int(over.sum())} of {over.numel()} rows."
        f"\n  from channel {start}:\n  got      {got_text}\n  expected {expected_text}",
        name,
        row,
    )
