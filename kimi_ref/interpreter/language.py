"""Points `triton.language` at the interpreter, once. Triton does so anew for every call."""

import dataclasses
import functools
import types

import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as stock
from triton.runtime.autotuner import Autotuner

from kimi_ref.interpreter import launch, libdevice, reductions
from kimi_ref.interpreter.arithmetic import Builder, Handle

if not hasattr(stock, "_LangPatchScope"):
    raise ImportError(f"interpret_triton() needs Triton 3.7, but found {triton.__version__}")

BUILDER = Builder()


@functools.cache
def install() -> None:
    # Outside Triton's debug mode the check for overflow is computed and then thrown away.
    BUILDER.options = dataclasses.replace(BUILDER.options, sanitize_overflow=False)
    stock.interpreter_builder, stock.TensorHandle = BUILDER, Handle
    stock.interpreter_semantic = TritonSemantic(BUILDER)
    stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    for module in (tl, tl.core):
        module.reduce, module.associative_scan = reductions.reduce, reductions.associative_scan
    libdevice.install(stock.interpreter_semantic)
    stock.InterpretedFunction.run, stock.InterpretedFunction.__call__ = launch.run, launch.call
    Autotuner._bench = launch.count_programs
    Autotuner.check_disk_cache = lambda tuner, key, configs, tune: tune()
