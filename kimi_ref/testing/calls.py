"""One call of a kernel or of a golden function, with its results and gradients by name."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map

from kimi_ref.testing.mechanisms.base import Mechanism

GRADIENT = "gradient of "


class KernelMismatch(AssertionError):
    """A kernel differs from the golden function.

    `name` is the result or input at fault and `row` its first wrong row, where there is one.
    `case` is the smallest failing case, if `check_kernel` found it, and `cases_run` counts the
    drawn cases up to the first that failed.
    """

    __module__ = "kimi_ref.testing"

    def __init__(self, message: str, name: str | None = None, row: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.name, self.row = name, row
        self.case: Any = None
        self.cases_run = 0


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def to_float64(leaf: Any) -> Any:
    if isinstance(leaf, torch.dtype) and leaf.is_floating_point:
        return torch.float64
    return leaf.double() if is_float(leaf) else leaf


def _named_outputs(result: Any, mechanism: Mechanism) -> dict[str, Tensor]:
    leaves, names = [x for x in tree_leaves(result) if x is not None], mechanism.outputs
    if not all(isinstance(x, Tensor) for x in leaves):
        raise KernelMismatch(f"expected tensors, got {', '.join(type(x).__name__ for x in leaves)}")
    return {names[n] if n < len(names) else f"output {n}": x for n, x in enumerate(leaves)}


class KernelCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]  # of the positional arguments

    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.names, self.args, strict=True)) | self.kwargs

    def tensors(self) -> dict[str, Tensor]:
        return {
            name + keystr(path): leaf
            for name, value in self.arguments().items()
            for path, leaf in tree_flatten_with_path(value)[0]
            if isinstance(leaf, Tensor)
        }

    def cast(self, fn: Callable[[Any], Any]) -> "KernelCall":
        args, kwargs = tree_map(fn, (self.args, self.kwargs))
        return KernelCall(args, kwargs, self.names)

    def map(self, fn: Callable[[Tensor], Tensor]) -> "KernelCall":
        return self.cast(lambda x: fn(x) if isinstance(x, Tensor) else x)

    def run(
        self,
        fn: Callable[..., Any],
        mechanism: Mechanism,
        cotangents: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """With a cotangent for each float output, also the gradient of each float input."""
        call = self
        if cotangents:
            call = self.map(lambda x: x.detach().requires_grad_(is_float(x) and x.itemsize > 1))
        with torch.set_grad_enabled(bool(cotangents)):
            results = _named_outputs(fn(*call.args, **call.kwargs), mechanism)
            rows = mechanism.judged_rows and mechanism.judged_rows(*call.args, **call.kwargs)
            first = mechanism.outputs[0]
            if rows is not None and first in results and results[first].shape[:-1] == rows.shape:
                results[first] = results[first].masked_fill(
                    ~rows.to(results[first].device)[..., None], 0
                )
            if cotangents:
                results |= call._gradients(results, cotangents)
        return {n: x.detach().cpu() for n, x in results.items() if n not in mechanism.ignored}

    def _gradients(
        self, outputs: dict[str, Tensor], cotangents: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        inputs = {GRADIENT + name: x for name, x in self.tensors().items() if x.requires_grad}
        tracked = {name: x for name, x in outputs.items() if x.requires_grad and name in cotangents}
        if not tracked:
            return {name: torch.zeros_like(x) for name, x in inputs.items()}
        gradients = torch.autograd.grad(
            list(tracked.values()),
            list(inputs.values()),
            [cotangents[name].to(x) for name, x in tracked.items()],
            materialize_grads=True,
        )
        return dict(zip(inputs, gradients, strict=True))
