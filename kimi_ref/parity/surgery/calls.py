"""Hooks for the length of one run. Unlike those in `edits`, they need not survive a copy."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from kimi_ref.parity.surgery.edits import Call, bound_call, parameter_names
from kimi_ref.parity.surgery.watching import wrap_forward
from kimi_ref.text.moe import Experts

Product = Callable[[Tensor], Tensor]
"""A matrix product that has just run, to run again on another input. It adds no bias."""


def visit_input(module: nn.Module, visit: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Pass a module's first argument through `visit`, ahead of any other hook."""
    return module.register_forward_pre_hook(
        lambda _, args: (visit(args[0]), *args[1:]), prepend=True
    )


def visit_result(module: nn.Module, visit: Callable[[Any], Any]) -> RemovableHandle:
    """Pass all that a module returns through `visit`."""
    return module.register_forward_hook(lambda _, args, out: visit(out))


def before_call(module: nn.Module, change: Callable[[Call], dict[str, Any]]) -> RemovableHandle:
    """Replace the arguments that `change` returns by name, ahead of any other hook."""

    def before(called: nn.Module, args: Any, kwargs: Any) -> Any:
        call = bound_call(called, lambda *args, **kwargs: (args, kwargs), args, kwargs)
        return call(**change(call))

    return module.register_forward_pre_hook(before, with_kwargs=True, prepend=True)


def around_call(module: nn.Module, handle: Callable[[Call], Any]) -> AbstractContextManager[None]:
    """Have a module return `handle(call)`, outside whatever else has replaced its `forward`."""
    return wrap_forward(
        module, lambda forward, *args, **kwargs: handle(bound_call(module, forward, args, kwargs))
    )


def after_call(module: nn.Module, visit: Callable[[dict[str, Any], Any], Any]) -> RemovableHandle:
    """Call `visit(arguments by name, result)`. What it returns, unless None, is the new result."""
    names = parameter_names(module)
    return module.register_forward_hook(
        lambda _, args, kwargs, out: visit(dict(zip(names, args, strict=False)) | kwargs, out),
        with_kwargs=True,
    )


def after_matmul(module: nn.Module, visit: Callable[[Product, Tensor, Tensor], Any]) -> None:
    """Call `visit(product, input, result)` after each call of a linear map."""

    def after(module: nn.Module, args: tuple[Any, ...], out: Tensor) -> Any:
        x, *weights = args

        def product(other: Tensor) -> Tensor:
            bias = getattr(module, "bias", None)
            return module.forward(other, *weights) - (0 if bias is None else bias)

        return visit(product, x, out)

    module.register_forward_hook(after)


def after_expert_matmul(
    experts: Experts, visit: Callable[[Product, Tensor, Tensor, bool], Any]
) -> None:
    """`after_matmul`, with a last argument that is true for an expert's down projection.

    All three projections go through one seam. The down projection is the call that follows the
    activation.
    """
    activated: list[bool] = []
    experts.activation.register_forward_hook(lambda *_: activated.append(True))
    after_matmul(
        experts.linear,
        lambda product, x, out: visit(product, x, out, bool(activated) and activated.pop()),
    )
