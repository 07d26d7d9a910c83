"""Points `triton.language` at the interpreter, once. Triton does so anew for every call."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as stock
from triton.runtime.autotuner import Autotuner

from kimi_ref.backends.interpreter import launch, libdevice, reductions, replay
from kimi_ref.backends.interpreter.arithmetic import Handle
from kimi_ref.backends.interpreter.memory import Builder

BUILDER = Builder()
# These have the shape of their operands broadcast together, which NumPy finds by itself.
ELEMENTWISE = {
    *replay.OPERATORS,
    *(
        "__neg__",
        "__invert__",
        "to",
        "cast",
        "where",
        "minimum",
        "maximum",
        "clamp",
        "fma",
        "load",
        "store",
    ),
    *("abs", "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "floor", "ceil"),
}
SHAPING = {
    *(
        "__getitem__",
        "arange",
        "full",
        "broadcast_to",
        "expand_dims",
        "reshape",
        "trans",
        "permute",
        "dot",
    ),
    *("program_id", "num_programs", "make_block_ptr", "advance"),
}


def _bind(owner: object, name: str, member: Callable, *_: Any) -> None:
    fast = name in ELEMENTWISE | SHAPING
    call = replay.replayed(member, name in ELEMENTWISE) if fast else replay.direct(member)
    setattr(owner, name, call)


@functools.cache
def install() -> None:
    if not hasattr(stock, "_LangPatchScope"):
        raise ImportError(f"interpret_triton() needs Triton 3.7, but found {triton.__version__}")
    # Outside Triton's debug mode the check for overflow is computed and then thrown away.
    BUILDER.options = dataclasses.replace(BUILDER.options, sanitize_overflow=False)
    stock.interpreter_builder, stock.TensorHandle, stock._patch_attr = BUILDER, Handle, _bind
    stock.interpreter_semantic = TritonSemantic(BUILDER)
    stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    for module in (tl, tl.core):
        module.reduce, module.associative_scan = reductions.reduce, reductions.associative_scan
    libdevice.install(stock.interpreter_semantic)
    stock.InterpretedFunction.run, stock.InterpretedFunction.__call__ = launch.run, launch.call
    Autotuner._bench = launch.count_programs
    Autotuner.check_disk_cache = lambda tuner, key, configs, tune: tune()
