"""Rewrites the Python that means something else inside a compiled kernel."""

import ast
import builtins
import functools
import inspect
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from kimi_ref.backends.interpreter.arithmetic import Handle, numpy_type
from kimi_ref.backends.interpreter.tensors import tensor_of


class BlockAsCondition(TypeError):
    """An `if` was given several values. Triton's compiler refuses that too."""


def _is_block(x: object) -> bool:
    return isinstance(x, tl.tensor) and x.type.is_block()


def kernel_value(x: Any) -> Any:
    """An assigned number becomes a tensor."""
    return x if type(x) is tl.tensor else stock.interpreter_semantic.to_tensor(x, False)


def kernel_range(*bounds: Any, step: Any = None, **_: Any) -> Iterator[tl.tensor]:
    """A loop's counter is a tensor, as wide as its bounds."""
    given = [x for x in (*bounds, step) if x is not None]
    types = [kernel_value(x).dtype for x in given]
    dtype = functools.reduce(stock.interpreter_semantic.integer_promote_impl, types, tl.int32)
    if step is not None and len(given) == 2:
        given.insert(0, 0)
    for i in range(*given):
        yield tensor_of(Handle(np.array([i], numpy_type(dtype)), dtype), ())


def kernel_if(x: Any) -> Any:
    if type(x) is tl.tensor and x.handle.data.size > 1:
        raise BlockAsCondition("a condition must be a scalar, not a block")
    return x


def kernel_and(x: Any, rest: Callable[[], Any]) -> Any:
    return x.logical_and(rest()) if _is_block(x) else x and rest()


def kernel_or(x: Any, rest: Callable[[], Any]) -> Any:
    return x.logical_or(rest()) if _is_block(x) else x or rest()


def kernel_not(x: Any) -> Any:
    return x.__not__() if _is_block(x) else not x


def _extreme(name: str, *args: Any, **options: Any) -> Any:
    if any(isinstance(x, tl.tensor) for x in args):
        return functools.reduce(functools.partial(getattr(tl, f"{name}imum"), **options), args)
    return getattr(builtins, name)(*args)


HELPERS: dict[str, Callable] = {
    **{name: helper for name, helper in globals().items() if name.startswith("kernel_")},
    "kernel_min": functools.partial(_extreme, "min"),
    "kernel_max": functools.partial(_extreme, "max"),
}


def _call(helper: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(helper, ast.Load()), list(args), [])


class Rewriter(ast.NodeTransformer):
    """`shadowed` are the names that the kernel's module defines, as `tl` does its own `max`."""

    def __init__(self, shadowed: Container[str]) -> None:
        self.shadowed = shadowed

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.value, ast.Tuple) and isinstance(node.targets[0], ast.Tuple):
            node.value.elts = [_call("kernel_value", x) for x in node.value.elts]
        else:
            node.value = _call("kernel_value", node.value)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if (
            isinstance(node.iter, ast.Call)
            and ast.unparse(node.iter.func).split(".")[-1] == "range"
        ):
            node.iter.func = ast.Name("kernel_range", ast.Load())
        return node

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = _call("kernel_if", node.test)
        return node

    visit_IfExp = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        helper = "kernel_and" if isinstance(node.op, ast.And) else "kernel_or"
        no_arguments = ast.arguments([], [], None, [], [], None, [])
        return functools.reduce(
            lambda x, y: _call(helper, x, ast.Lambda(no_arguments, y)), node.values
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("kernel_not", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name in ("min", "max") and name not in self.shadowed:
            node.func = ast.Name(f"kernel_{name}", ast.Load())
        return node


@functools.cache
def rewritten(function: Any) -> Callable:
    """`function` as the interpreter must run it. Tracebacks still point into its file."""
    lines, first = inspect.getsourcelines(function)
    # A nested function is indented, and its strings may not be.
    tree: Any = ast.parse(("if 1:\n" if lines[0][0].isspace() else "\n") + "".join(lines))
    node = next(x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef))
    ast.increment_lineno(node, first - 2)
    node.decorator_list, node.returns, node.args.defaults = [], None, []
    for argument in node.args.args:
        argument.annotation = None
    names = {**HELPERS, **inspect.getclosurevars(function).nonlocals}
    outer: Any = ast.parse(f"def outer({', '.join(names)}): return {node.name}")
    outer.body[0].body.insert(0, Rewriter(function.__globals__).visit(node))
    made: dict[str, Any] = {}
    code = compile(ast.fix_missing_locations(outer), function.__code__.co_filename, "exec")
    exec(code, function.__globals__, made)
    result = made["outer"](**names)
    result.__defaults__ = function.__defaults__
    return result
