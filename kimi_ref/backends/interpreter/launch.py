"""Launches a kernel: picks its configuration, converts its arguments, and runs each program."""

import functools
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import _normalize_ty

from kimi_ref.backends.interpreter.syntax import rewritten

LAUNCHES: Counter[str] = Counter()


@functools.cache
def _signature(function: Callable) -> tuple[inspect.Signature, dict[str, str]]:
    annotations = {name: _normalize_ty(ty) for name, ty in function.__annotations__.items()}
    return inspect.signature(function), annotations


def _arguments(function: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    signature, _ = _signature(function)
    own = {name: x for name, x in kwargs.items() if name in signature.parameters}  # not num_warps
    bound = signature.bind(*args, **own)
    bound.apply_defaults()
    return bound.arguments


def _grid(grid: Any, arguments: dict[str, Any]) -> tuple[int, ...]:
    sizes = grid(arguments) if callable(grid) else grid
    return (*map(int, sizes), *[1] * (3 - len(sizes)))


def _converted(x: Any, annotation: str) -> Any:
    """An argument as a compiled kernel sees it. A float is float32, and no longer weakly typed."""
    semantic = stock.interpreter_semantic
    if annotation == "constexpr":
        return x
    if isinstance(x, int | float):
        if annotation[1:].lstrip("fp").isdigit():  # such as i64 or fp32
            return semantic.scalar_constant(x, tl.str_to_ty(annotation, None))
        if isinstance(x, float):
            return semantic.scalar_constant(x, tl.float32)
        return semantic.to_tensor(x)
    if getattr(getattr(x, "device", None), "type", "cpu") != "cpu":
        raise ValueError(f"an interpreted kernel takes CPU tensors, but one is on {x.device}")
    return stock._implicit_cvt(x)


def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    function, builder = kernel.fn, stock.interpreter_builder
    LAUNCHES[f"{function.__module__}.{function.__name__}"] += 1
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    given = _arguments(function, args, kwargs)
    builder.grid_dim = _grid(grid, given)
    _, annotations = _signature(function)
    program = rewritten(function)
    with np.errstate(all="ignore"):  # masked lanes overflow and divide by zero, as on a GPU
        arguments = {name: _converted(x, annotations.get(name, "")) for name, x in given.items()}
        for index in itertools.product(*map(range, builder.grid_dim)):
            builder.grid_idx = index
            program(**arguments)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call from one kernel to another."""
    return rewritten(function.fn)(*args, **kwargs)


def count_programs(tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> list[float]:
    """Stands in for the autotuner's timing, which needs a GPU. Fewer programs are faster here."""
    kwargs |= config.all_kwargs()
    inner = tuner.fn
    while not isinstance(inner, stock.InterpretedFunction):
        for name, heuristic in getattr(inner, "values", {}).items():
            kwargs[name] = heuristic(dict(zip(inner.arg_names, args, strict=False)) | kwargs)
        inner = inner.fn
    return [math.prod(_grid(kwargs["grid"], _arguments(inner.fn, args, kwargs)))] * 3
