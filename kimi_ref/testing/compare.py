"""`assert_close`: one call of a kernel against the golden function, up to round-off."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kimi_ref.errors import InputError
from kimi_ref.testing.calls import GRADIENT, KernelCall, KernelMismatch, is_float
from kimi_ref.testing.judging import judge_choice, judge_values
from kimi_ref.testing.mechanisms import as_mechanism
from kimi_ref.testing.mechanisms.base import Mechanism
from kimi_ref.testing.twins import Twins

_ALLOCATING = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)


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
    out = next(iter(tree_leaves(actual)), None)
    if isinstance(golden, str) and isinstance(out, Tensor) and out.numel():
        inputs = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        if out.data_ptr() in map(Tensor.data_ptr, inputs):
            raise InputError("actual: has overwritten one of the inputs; give the kernel a clone")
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
    call = KernelCall(args, kwargs, _argument_names(mechanism.golden, len(args)))
    pristine = call.map(lambda x: x.detach().cpu().clone(memory_format=torch.contiguous_format))
    with torch.device("cpu"):
        twins = Twins(mechanism, pristine, backward, tf32)
    if backward and not any(name.startswith(GRADIENT) for name in twins.golden):
        raise InputError("ignore: leaves no gradient to be judged")
    if not any(x.numel() for x in twins.golden.values()):
        raise InputError("golden: gives no value to judge on these inputs")
    results = _run_kernel(kernel, mechanism, call, twins.cotangents)
    _check_shapes(results, twins.golden)
    with torch.device("cpu"):
        if mechanism.choice:
            chosen = results.pop("chosen").long()
            judge_choice(chosen, twins)
            if mechanism.given_choice:
                mechanism = replace(mechanism, golden=partial(mechanism.given_choice, chosen))
                twins = Twins(mechanism, pristine, backward, tf32)
        hidden = [name for name, x in results.items() if _check_values(name, x, twins)]
    return [name for name in hidden if not name.startswith(GRADIENT)]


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


class _Poisoned(TorchFunctionMode):
    """Fills new memory with NaN. It might else hold the right values, left by the golden run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if func in _ALLOCATING and is_float(out):
            out.detach().fill_(torch.nan)
        return out


def _run_kernel(
    kernel: Callable[..., Any],
    mechanism: Mechanism,
    call: KernelCall,
    cotangents: Mapping[str, Tensor] | None,
) -> dict[str, Tensor]:
    inputs = call.tensors()
    before = {name: _memory(x).clone() for name, x in inputs.items()}
    try:
        with _Poisoned():
            results = call.run(kernel, mechanism, cotangents)
    except KernelMismatch:
        raise
    except (Exception, SystemExit) as error:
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


def _check_values(name: str, actual: Tensor, twins: Twins) -> bool:
    __tracebackhide__ = True
    if is_float(actual) and actual.numel():
        return judge_values(name, actual, twins)
    if (differs := actual != (expected := twins.golden[name])).any():
        at = tuple(differs.nonzero()[0].tolist())
        message = f"{name}{list(at)} is {actual[at].item()}, not {expected[at].item()}"
        raise KernelMismatch(message, name, at)
    return False
