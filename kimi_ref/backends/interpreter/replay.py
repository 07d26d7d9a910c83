"""Type-checks each operation once, where Triton's interpreter does so every time it runs.

Triton's front end turns `x + y` into instructions, such as a cast and an addition. Which ones
depends only on the operands' types, as in any compiler. So the first call with some types is
recorded, and later calls replay its instructions.
"""

import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as stock

Schedule = Callable[..., tl.tensor]
MOST_PLANS = 4096  # of one operation, so that constants that keep changing cannot fill memory
# Instructions whose result does not follow from their operands.
STATEFUL = ("create_get_", "create_load", "create_masked_", "create_store")
BROADCASTS = ("create_splat", "create_broadcast")
_BINARY = "add sub mul truediv floordiv mod and or xor lshift rshift gt ge lt le eq ne"
OPERATORS = {f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r")}


class _Symbol(tl.tensor):
    """A tensor of which only the type is known. Its handle is a `_Name`, or a constant."""

    def __bool__(self) -> bool:
        return True  # the front end writes `if mask` for `if mask is not None`


class _Name(str):
    """A variable of the plan."""

    def __getattr__(self, attribute: str) -> Any:
        raise _NeedsValues


class _NeedsValues(Exception):
    """The operation looks at its operands' values, so it cannot be recorded."""


class _Recorder:
    """Stands where the builder does, and writes its calls down as lines of Python."""

    def __init__(self, implicit_broadcast: bool) -> None:
        self.implicit_broadcast = implicit_broadcast
        self.inputs: list[str] = []
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        member = getattr(stock.interpreter_builder, name)
        return functools.partial(self.instruction, name, member) if callable(member) else member

    def instruction(self, name: str, method: Callable, *args: Any) -> Any:
        if name in BROADCASTS and self.implicit_broadcast:
            return next(x for x in args if isinstance(x, _Name | stock.TensorHandle))
        if not name.startswith(STATEFUL) and not _varies(args):
            return method(*args)
        result = _Name(f"v{len(self.lines)}")
        self.lines.append(f"{result} = {self.source(method)}({', '.join(map(self.source, args))})")
        return result

    def source(self, x: Any) -> str:
        if isinstance(x, _Name):
            return x
        if _varies(x):
            return f"[{', '.join(map(self.source, x))}]"
        self.constants[name := f"c{len(self.constants)}"] = x
        return name

    def symbolic(self, x: Any) -> Any:
        if type(x) is tl.tensor:
            self.inputs.append(_Name(f"x{len(self.inputs)}"))
            return _Symbol(self.inputs[-1], x.type)
        return type(x)(map(self.symbolic, x)) if type(x) in (tuple, list) else x

    def plan(self, operation: Callable, args: tuple, kwargs: dict[str, Any]) -> Schedule:
        semantic = TritonSemantic(self)
        semantic.tensor = _Symbol
        args = self.symbolic(args)
        kwargs = {name: self.symbolic(x) for name, x in kwargs.items()}
        result = operation(*args, **kwargs, _semantic=semantic)
        if not isinstance(result, tl.tensor):
            raise _NeedsValues
        body = [
            *self.lines,
            f"out = {self.source(object.__new__)}({self.source(tl.tensor)})",
            f"out.__dict__ = {self.source(vars(result))}.copy()",
            f"out.handle = {self.source(result.handle)}",
            "return out",
        ]
        exec(f"def plan({', '.join(self.inputs)}): {'; '.join(body)}", self.constants)
        return self.constants["plan"]


def _varies(x: Any) -> bool:
    return isinstance(x, _Name) or (type(x) in (tuple, list) and any(map(_varies, x)))


def _signature(args: Any, handles: list) -> Hashable:
    """All that the front end can see of `args`. The handles of its tensors go to `handles`."""
    key: list[Any] = []
    for x in args:
        kind = type(x)
        if kind is tl.tensor:
            handles.append(x.handle)
            key.append(x.type.name)
        elif x is None or kind is int:
            key.append(x)
        elif kind is float or kind is bool or kind is str or isinstance(x, enum.Enum):
            key.append((kind, x))
        elif kind is tuple or kind is list:
            key.append((kind, _signature(x, handles)))
        elif kind is slice:
            key.append((kind, x.start, x.stop, x.step))
        elif kind is tl.constexpr and type(x.value) is not tl.tensor:
            key.append((kind, _signature([x.value], handles)))
        elif isinstance(x, tl.dtype):
            key.append((kind, x.name))
        else:
            raise _NeedsValues
    return tuple(key)


def direct(operation: Callable) -> Callable:
    """One of the language's functions, callable outside the compiler."""

    def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        return operation(*args, **kwargs, _semantic=_semantic or stock.interpreter_semantic)

    return call


def replayed(operation: Callable, implicit_broadcast: bool) -> Callable:
    """As `direct`, but faster. With `implicit_broadcast`, NumPy broadcasts the operands."""
    plans: dict[Hashable, Schedule] = {}
    slowly = direct(operation)

    def call(*args: Any, **kwargs: Any) -> Any:
        if "_semantic" in kwargs:  # part of another operation, which may be being recorded
            return operation(*args, **kwargs)
        handles: list = []
        try:
            key = _signature(args, handles)
            if kwargs:
                key = key, *kwargs, _signature(kwargs.values(), handles)
            if (plan := plans.get(key)) is None:
                if len(plans) >= MOST_PLANS:
                    plans.clear()
                plan = plans[key] = _Recorder(implicit_broadcast).plan(operation, args, kwargs)
        except _NeedsValues:
            return slowly(*args, **kwargs)
        return plan(*handles)

    def operator(x: tl.tensor, y: Any, **kwargs: Any) -> Any:
        """Most calls have two operands and are known, so this looks there first."""
        if kwargs:
            return call(x, y, **kwargs)
        if type(y) is tl.tensor and (plan := plans.get((x.type.name, y.type.name))):
            return plan(x.handle, y.handle)
        if type(y) is int and (plan := plans.get((x.type.name, y))):
            return plan(x.handle)
        return call(x, y)

    return operator if operation.__name__ in OPERATORS else call
