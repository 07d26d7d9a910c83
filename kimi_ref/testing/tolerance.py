"""How far honest round-off can move each row of a function's results: that row's budget.

Two kinds of run show it. The golden function in the kernel's precision shows what its own
arithmetic costs. The golden function in float64, on inputs that are each perturbed by about one
rounding, shows what another order of arithmetic may cost. A row in which large terms cancel is
sensitive to that, and so gets a larger budget than the others.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kimi_ref.common.precision import wide
from kimi_ref.errors import InputError
from kimi_ref.parity.rounding import MULTIPLE, rounding
from kimi_ref.testing.calls import GRADIENT, Call, is_float, to_float64
from kimi_ref.testing.mechanisms.base import Mechanism, RoundOff

PERTURBED_RUNS = 32  # the most that are tried before a row is declared wrong
# An error that is this many times its budget, after this many runs, no further run will explain.
HOPELESS = 8
TF32_EPS = 2.0**-10
_SATURATING = (torch.tanh, Tensor.tanh, torch.sigmoid, Tensor.sigmoid, F.softplus, F.silu)


def _underflow(dtype: torch.dtype) -> float:
    """Hardware may flush subnormals to zero. Those of float16 are kept, but are coarse."""
    return torch.finfo(dtype).tiny / (64 if dtype == torch.float16 else 1)


class _RoundedDerivatives(TorchFunctionMode):
    """Adds the round-off of a derivative such as 1 - tanh^2.

    It is computed as a difference from 1, so it errs by a rounding of 1 even where it is tiny.
    """

    def __init__(self, round_off: RoundOff) -> None:
        super().__init__()
        self.round_off = round_off

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if func in _SATURATING and args and (x := args[0]).requires_grad:
            return out + self.round_off(torch.ones_like(x), upcast=True) * (x - x.detach())
        return out


@dataclass
class Tolerance:
    """The expected results of one call, and their budgets.

    `call` holds the kernel's own inputs, on the CPU.
    """

    mechanism: Mechanism
    call: Call
    backward: bool = False
    tf32: bool = False

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.in_precision = self.call.run(self.mechanism.golden, self.mechanism)
        self.cotangents = None
        if self.backward:
            self.cotangents = {
                name: torch.randn(x.shape, generator=self.generator, device="cpu").to(x.dtype)
                for name, x in self.in_precision.items()
                if is_float(x)
            }
            if not (self.cotangents and self.mechanism.differentiable):
                raise InputError("backward: this function has no gradient")
            self.in_precision = self.call.run(
                self.mechanism.golden, self.mechanism, self.cotangents
            )
        self.expected = self.call.run_in_float64(
            self.mechanism.golden, self.mechanism, self.cotangents
        )
        for name, x in self.expected.items():
            if is_float(x) and not x.isfinite().all():
                raise InputError(f"{name}: the golden function is not finite on these inputs")

    @cached_property
    def precision(self) -> torch.dtype:
        """The dtype that the call asks for, or else its narrowest float."""
        leaves = tree_leaves((self.call.args, self.call.kwargs))
        asked = [x for x in leaves if isinstance(x, torch.dtype) and x.is_floating_point]
        held = [x.dtype for x in leaves if is_float(x) and x.dtype.itemsize > 1]
        return max(asked or held or [torch.float32], key=rounding)

    def rows(self, x: Tensor) -> Tensor:
        return x[..., None] if self.mechanism.each_element or not x.ndim else x

    def distance(self, name: str, x: Tensor) -> Tensor:
        """Each row's L2 error. Infinite where `x` is not finite."""
        error = self.rows(x.double() - self.expected[name]).norm(dim=-1)
        return error.nan_to_num(torch.inf, torch.inf)

    def budgets(self, results: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Each row's allowed L2 error, after one honest run, then after two, and so on.

        A budget never shrinks, so the caller can stop at the first that the kernel fits. Of the
        kernel's `results`, only the dtypes are read.
        """
        norms = {n: self.rows(x).norm(dim=-1) for n, x in self.expected.items() if is_float(x)}
        norms = {name: norm for name, norm in norms.items() if norm.numel()}
        floors = {name: self._floor(name, norms) for name in norms}
        for name in norms.keys() & results.keys():
            # What the golden function leaves in float32, a kernel may round to its own precision.
            if self.in_precision[name].dtype != results[name].dtype == self.precision:
                floors[name] += torch.finfo(self.precision).eps / 2 * norms[name]
        worst = {name: torch.zeros_like(norm) for name, norm in norms.items()}
        for run, pooled in self._honest_runs():
            for name, norm in norms.items():
                error = self.distance(name, run[name]).nan_to_num(posinf=0)
                if pooled:  # a row that is small through cancellation must not inflate the rest
                    share = (error / norm.clamp(min=norm.mean())).nan_to_num(0, 0).max()
                    error = error.maximum(share * norm)
                worst[name] = worst[name].maximum(error)
            yield {name: MULTIPLE * worst[name] + floors[name] for name in norms}

    def _rounding(self, dtype: torch.dtype) -> float:
        return TF32_EPS if self.tf32 and dtype == torch.float32 else rounding(dtype)

    def _floor(self, name: str, norms: dict[str, Tensor]) -> Tensor:
        dtype, size = self.in_precision[name].dtype, norms[name]
        root_width = self.rows(self.expected[name]).shape[-1] ** 0.5
        if name.startswith(GRADIENT):
            # Where a gradient cancels to zero, kernels leave round-off of the others' size.
            largest = max(float(x.max()) for n, x in norms.items() if n.startswith(GRADIENT))
            dtype, size = self.precision, torch.full_like(size, largest)
        if self.mechanism.logarithmic:
            size = size + root_width
        underflow = max(_underflow(dtype), _underflow(self.precision))
        return self._rounding(dtype) * size + underflow * root_width

    def _honest_runs(self) -> Iterator[tuple[dict[str, Tensor], bool]]:
        """Each run's results, and whether to allow every row the error of its worst one."""
        yield self.in_precision, True
        golden = self.mechanism.golden
        if self.mechanism.with_round_off:
            golden = partial(self.mechanism.with_round_off, self._round_off)
        for number in range(PERTURBED_RUNS):
            with _RoundedDerivatives(self._round_off) if self.backward else nullcontext():
                run = self.call.run_in_float64(
                    golden, self.mechanism, self.cotangents, self._perturb
                )
            yield run, False
            for form in () if number else self.mechanism.other_forms:
                yield self.call.run(form, self.mechanism, self.cotangents), True

    def _round_off(self, x: Tensor, upcast: bool = False) -> Tensor:
        eps = torch.finfo(wide(self.precision)).eps
        return self._noise(x, eps if upcast else self._rounding(self.precision) / 2)

    def _noise(self, x: Tensor, eps: float) -> Tensor:
        return x * torch.empty_like(x).uniform_(-eps, eps, generator=self.generator)

    def _perturb(self, leaf: Any) -> Any:
        if not is_float(leaf):
            return to_float64(leaf)
        eps = min(self._rounding(leaf.dtype), self._rounding(self.precision))
        x = leaf.double()
        return x + self._noise(x, eps).nan_to_num(0, 0, 0)
