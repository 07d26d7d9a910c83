"""Edits: the one way to alter what a module does, from outside.

An edit is a function that is handed each `Call` of a module, and returns its result. `intercept`
adds one to a throwaway copy of the module, and the other functions here are short forms of that.
A later edit wraps the earlier ones. torch's hooks, and so the taps, lie outside them all.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from inspect import Parameter, signature
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import get_testing_overrides

from kimi_ref.common.op import Op
from kimi_ref.parity.run.closures import Hook
from kimi_ref.text.moe import Experts, Router

M = TypeVar("M", bound=nn.Module)
Forward = Callable[..., Any]
Change = Callable[[Tensor], Tensor]


def find(root: nn.Module, kind: type[M]) -> Iterator[M]:
    return (module for module in list(root.modules()) if isinstance(module, kind))


@lru_cache(maxsize=256)
def _defaults(definition: Any) -> dict[str, Any]:
    """Each argument of a function, or of a module's `forward`, with its default."""
    if hasattr(definition, "forward"):
        return dict(list(_defaults(definition.forward).items())[1:])
    try:
        parameters = signature(definition).parameters
    except ValueError:  # torch's built-ins, such as F.linear, keep their signatures apart
        parameters = signature(get_testing_overrides()[definition]).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


def _definition(module: nn.Module) -> Any:
    """What names a module's arguments. A replaced `forward` or `fn` does not."""
    return module.definition if isinstance(module, Op) else type(module)


class Call:
    """An intercepted call. Its arguments are its attributes, and calling it lets it go ahead.

    For example, `call(q=call.k, k=call.q)` gives the result with q and k swapped.
    """

    def __init__(self, forward: Forward, definition: Any, args: Any, kwargs: Any) -> None:
        self.forward, self._definition, self.args, self.kwargs = forward, definition, args, kwargs

    @property
    def arguments(self) -> dict[str, Any]:
        defaults = _defaults(self._definition)
        left_out = {name: x for name, x in defaults.items() if x is not Parameter.empty}
        return left_out | dict(zip(defaults, self.args, strict=False)) | self.kwargs

    def __getattr__(self, name: str) -> Any:
        if name not in (arguments := self.arguments):
            raise AttributeError(f"no argument {name!r} in {', '.join(arguments)}")
        return arguments[name]

    def __call__(self, **changed: Any) -> Any:
        if not changed:
            return self.forward(*self.args, **self.kwargs)
        named = zip(_defaults(self._definition), self.args, strict=False)
        args = [changed.pop(name, value) for name, value in named]
        return self.forward(*args, **self.kwargs | changed)

    def on(self, first: Any) -> Any:
        """Go ahead with another first argument."""
        if self.args:
            return self.forward(first, *self.args[1:], **self.kwargs)
        return self(**{next(iter(_defaults(self._definition))): first})

    @property
    def first(self) -> Any:
        return self.args[0] if self.args else self.kwargs[next(iter(_defaults(self._definition)))]


Edit = Callable[[Call], Any]


def _edited(
    definition: Any, base: Forward, edits: tuple[Edit, ...], /, *args: Any, **kwargs: Any
) -> Any:
    inner = partial(_edited, definition, base, edits[:-1]) if edits[1:] else base
    return edits[-1](Call(inner, definition, args, kwargs)) if edits else base(*args, **kwargs)


def _parts(module: nn.Module) -> tuple[Forward, tuple[Edit, ...]]:
    """What a module computes without edits, and its edits from the innermost out."""
    forward: Any = module.forward
    return forward.args[1:] if getattr(forward, "func", None) is _edited else (forward, ())


def intercept(module: nn.Module, edit: Edit, innermost: bool = False) -> None:
    """Have a module return `edit(call)` in place of its own result."""
    base, edits = _parts(module)
    edits = (edit, *edits) if innermost else (*edits, edit)
    vars(module)["forward"] = Hook(_edited, _definition(module), base, edits)


def replace_forward(module: nn.Module, forward: Forward) -> None:
    """Replace what a module computes. Its edits stay, and wrap that."""
    vars(module)["forward"] = Hook(_edited, _definition(module), forward, _parts(module)[1])


def release(root: nn.Module) -> None:
    """Drop a copy's edits. They refer to their modules, so its weights would outlive it."""
    for module in root.modules():
        vars(module).pop("forward", None)


def change_input(module: nn.Module, change: Change) -> None:
    """Pass a module's first argument through `change`."""
    intercept(module, lambda call: call.on(change(call.first)))


def change_arguments(module: nn.Module, /, **changes: Callable[[Any], Any]) -> None:
    """Pass arguments through functions, by name: `change_arguments(kda.core, beta=torch.sqrt)`."""
    if unknown := changes.keys() - (names := _defaults(_definition(module))).keys():
        raise TypeError(f"no argument {min(unknown)!r}; there are {', '.join(names)}")
    pairs = tuple(changes.items())  # unlike a dict, a tuple follows the model into a copy
    intercept(module, lambda call: call(**{n: change(getattr(call, n)) for n, change in pairs}))


def _on_first(change: Change, out: Any) -> Any:
    return change(out) if isinstance(out, Tensor) else (change(out[0]), *out[1:])


def change_output(module: nn.Module, change: Change) -> None:
    """Pass a module's output through `change`. Of several outputs, the first is changed."""
    intercept(module, lambda call: _on_first(change, call()))


def change_use(module: nn.Module, change: Change) -> None:
    """Change what the caller makes of a module's output, after any tap has seen it."""

    def before(called: nn.Module, args: Any) -> None:
        def after(_: nn.Module, args: Any, out: Any) -> Any:
            handle.remove()
            return _on_first(change, out)

        # Hooks run in the order in which they were added, so this one runs last.
        handle = called.register_forward_hook(after)

    module.register_forward_pre_hook(Hook(before))


def watch_arguments(module: nn.Module) -> SimpleNamespace:
    """An object whose attributes are the arguments of the module's latest call, as edited."""
    latest = SimpleNamespace()

    def keep(call: Call) -> Any:
        vars(latest).update(call.arguments)
        return call()

    intercept(module, keep, innermost=True)
    return latest


def watch_output(module: nn.Module) -> SimpleNamespace:
    """An object whose `output` is what the caller got from the module's latest call."""
    latest = SimpleNamespace()

    def keep(out: Tensor) -> Tensor:
        latest.output = out
        return out

    change_use(module, keep)
    return latest


def replace_weight(module: nn.Module, name: str, value: Tensor) -> None:
    """Give a module a new parameter, which later casts and moves then follow."""
    setattr(module, name, nn.Parameter(value.detach().clone(), requires_grad=False))


def replace_logits(router: Router, logits: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Have a router score `logits(x, weight)`. Its own product then only meets an identity."""

    def score(call: Call) -> Tensor:
        given = logits(call.x, call.weight)
        return call(x=given, weight=torch.eye(len(call.weight)).to(given))

    intercept(router.score, score, innermost=True)


def intercept_projections(experts: Experts, edit: Callable[[Call, bool], Tensor]) -> None:
    """All three go through one seam. `edit` is told which call is an expert's down projection,
    which is the one that follows the activation."""
    activated: list[bool] = []

    def activate(call: Call) -> Tensor:
        activated.append(True)
        return call()

    intercept(experts.activation, activate)
    intercept(experts.linear, lambda call: edit(call, bool(activated) and activated.pop()))
