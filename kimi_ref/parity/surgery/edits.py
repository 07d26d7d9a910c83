"""Ways to alter a copy of a module from outside. Arguments are picked by their names."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from inspect import Parameter, signature
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import get_testing_overrides

from kimi_ref.common.op import Op
from kimi_ref.parity.surgery.closures import Hook
from kimi_ref.text.moe import Router

M = TypeVar("M", bound=nn.Module)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def find(root: nn.Module, kind: type[M]) -> Iterator[M]:
    return (module for module in list(root.modules()) if isinstance(module, kind))


@lru_cache(maxsize=256)
def _defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        parameters = signature(function).parameters
    except ValueError:  # torch's built-ins, such as F.linear, keep their signatures apart
        parameters = signature(get_testing_overrides()[function]).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


def _defaults(module: nn.Module) -> dict[str, Any]:
    """Each argument's default, in order. A replaced `forward` or `fn` does not change the names."""
    if isinstance(module, Op):
        return _defaults_of(module.definition)
    _, *after_self = _defaults_of(type(module).forward).items()
    return dict(after_self)


def parameter_names(module: nn.Module) -> list[str]:
    """The names of a module's arguments, in order. Those of an `Op` are its definition's."""
    return list(_defaults(module))


class _Binding:
    """The arguments of one call, by name."""

    def __init__(self, defaults: dict[str, Any], args: tuple[Any, ...], kwargs: Any) -> None:
        self.positional = list(defaults)[: len(args)]
        self.given = dict(zip(self.positional, args, strict=True)) | kwargs
        self.values = {n: x for n, x in defaults.items() if x is not Parameter.empty} | self.given

    def replaced(self, changed: dict[str, Any]) -> Arguments:
        """As the caller passed them, with some changed."""
        named = self.given | changed
        return tuple(named.pop(name) for name in self.positional), named


def change_input(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Pass a module's first argument through `change`."""
    module.register_forward_pre_hook(Hook(lambda _, args: (change(args[0]), *args[1:])))


def change_arguments(module: nn.Module, /, **changes: Callable[[Any], Any]) -> None:
    """Pass arguments through functions, by name: `change_arguments(kda.core, beta=torch.sqrt)`."""
    defaults = _defaults(module)
    if unknown := changes.keys() - defaults.keys():
        raise TypeError(f"no argument {min(unknown)!r}; there are {', '.join(defaults)}")
    pairs = tuple(changes.items())  # unlike a dict, a tuple follows the model into a copy

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        call = _Binding(defaults, args, kwargs)
        return call.replaced({name: change(call.values[name]) for name, change in pairs})

    module.register_forward_pre_hook(Hook(before), with_kwargs=True)


def change_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Pass a module's output through `change`. Of several outputs, the first is changed."""

    def after(_: nn.Module, args: Any, out: Any) -> Any:
        return change(out) if isinstance(out, Tensor) else (change(out[0]), *out[1:])

    module.register_forward_hook(Hook(after))


def change_use(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Change what the caller makes of a module's output. A tap on the module is not affected."""

    def before(called: nn.Module, args: Any) -> None:
        def after(_: nn.Module, args: Any, out: Tensor) -> Tensor:
            handle.remove()
            return change(out)

        # Hooks run in the order in which they were added, so this one runs after every tap.
        handle = called.register_forward_hook(after)

    module.register_forward_pre_hook(Hook(before))


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    module.__dict__["forward"] = Hook(forward)


def replace_module(root: nn.Module, path: str, function: Callable[..., Any]) -> None:
    """Put a plain function in a module's place. The module's hooks go with it."""
    root.set_submodule(path, Op(function))


def replace_weight(module: nn.Module, name: str, value: Tensor) -> None:
    """Give a module a new parameter, which later casts and moves then follow."""
    setattr(module, name, nn.Parameter(value.detach().clone(), requires_grad=False))


def wrap(op: Op, wrapper: Callable[..., Any]) -> None:
    """Have a seam call `wrapper(what it did before, *its arguments)`."""
    replace_forward(op, Hook(wrapper, op.forward))


def replace_logits(router: Router, logits: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Have a router score `logits(x, weight)`. Its own product then only meets an identity."""

    def scores(score: Callable[..., Tensor], x: Tensor, weight: Tensor) -> Tensor:
        given = logits(x, weight)
        return score(given, torch.eye(len(weight)).to(given))

    wrap(router.score, scores)


class Call:
    """An intercepted call. Its arguments are its attributes, and calling it lets it go ahead.

    For example, `call(q=call.k, k=call.q)` gives the result with q and k swapped.
    """

    def __init__(self, forward: Callable[..., Any], binding: _Binding) -> None:
        self._forward, self._binding = forward, binding

    def __getattr__(self, name: str) -> Any:
        if name not in self._binding.values:
            raise AttributeError(f"no argument {name!r} in {', '.join(self._binding.values)}")
        return self._binding.values[name]

    def __call__(self, **changed: Any) -> Any:
        args, kwargs = self._binding.replaced(changed)
        return self._forward(*args, **kwargs)


def bound_call(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Call:
    return Call(forward, _Binding(_defaults(module), args, kwargs))


def intercept(module: nn.Module, handle: Callable[[Call], Any]) -> None:
    """Have a module return `handle(call)` in place of its own result."""
    defaults, forward = _defaults(module), module.forward

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return handle(Call(forward, _Binding(defaults, args, kwargs)))

    replace_forward(module, intercepted)


def watch_arguments(module: nn.Module) -> SimpleNamespace:
    """An object whose attributes are the arguments of the module's latest call."""
    defaults, latest = _defaults(module), SimpleNamespace()

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        vars(latest).update(_Binding(defaults, args, kwargs).values)

    module.register_forward_pre_hook(before, with_kwargs=True)
    return latest


def watch_output(module: nn.Module) -> SimpleNamespace:
    """An object whose `output` is that of the module's latest call."""
    latest = SimpleNamespace()

    def keep(out: Tensor) -> Tensor:
        latest.output = out
        return out

    change_use(module, keep)
    return latest
