"""Ways to alter a throwaway copy of a module from outside."""

from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from typing import Any, TypeVar

from torch import Tensor, nn

from kimi_ref.common.op import Op

M = TypeVar("M", bound=nn.Module)


def find(root: nn.Module, kind: type[M]) -> Iterator[M]:
    return (module for module in list(root.modules()) if isinstance(module, kind))


def parameter_names(module: nn.Module) -> list[str]:
    """The names of a module's arguments, in order. Those of an `Op` are its function's."""
    return list(signature(module.fn if isinstance(module, Op) else module.forward).parameters)


def change_input(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Pass a module's first argument through `change`."""
    module.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))


def change_arguments(
    module: nn.Module, *changes: Callable[[Any], Any] | None, **named: Callable[[Any], Any]
) -> None:
    """Pass arguments through functions, by name: `change_arguments(kda.core, beta=torch.sqrt)`."""
    names = parameter_names(module) if named else []
    places = {names.index(name): change for name, change in named.items()}
    places |= {n: change for n, change in enumerate(changes) if change}

    def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(places[n](x) if n in places else x for n, x in enumerate(args))

    module.register_forward_pre_hook(before)


def change_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Of several outputs, the first is changed."""
    module.register_forward_hook(
        lambda _, args, out: change(out) if isinstance(out, Tensor) else (change(out[0]), *out[1:])
    )


def change_use(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Change what the caller makes of a module's output. A tap on the module is not affected."""

    def before(*_: Any) -> None:  # hooks run in the order of their making, so this one is last
        def after(_: nn.Module, args: Any, out: Tensor) -> Tensor:
            handle.remove()
            return change(out)

        handle = module.register_forward_hook(after)

    module.register_forward_pre_hook(before)


def watch_output(module: nn.Module) -> list[Tensor]:
    """A list that holds the module's latest output."""
    latest: list[Tensor] = []

    def keep(out: Tensor) -> Tensor:
        latest[:] = [out]
        return out

    change_use(module, keep)
    return latest


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    module.__dict__["forward"] = forward


def wrap(op: Op, wrapper: Callable[..., Any]) -> None:
    """Have a seam call `wrapper(what it did before, *its arguments)`."""
    replace_forward(op, partial(wrapper, op.forward))


def watch_arguments(module: nn.Module) -> list[Any]:
    """A list that holds the arguments of the module's latest call."""
    latest: list[Any] = []
    module.register_forward_pre_hook(lambda _, args: latest.__setitem__(slice(None), args))
    return latest
