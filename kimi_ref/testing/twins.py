"""The golden run of one call, and its twins: honest runs from which the judge learns the noise.

The plain twin is the golden function in the kernel's precision. A rough twin shows what another
order of arithmetic may cost: it runs in float64, on inputs that are each off by about one rounding.
"""

from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kimi_ref.common.precision import wide
from kimi_ref.errors import InputError
from kimi_ref.parity.judge.rounding import rounding
from kimi_ref.testing.calls import KernelCall, is_float, to_float64
from kimi_ref.testing.mechanisms.base import Mechanism, RoundOff

_SATURATING = (torch.tanh, Tensor.tanh, torch.sigmoid, Tensor.sigmoid, F.softplus, F.silu)


class _RoundedDerivatives(TorchFunctionMode):
    """A derivative such as 1 - tanh^2 errs by a rounding of 1, even where it is tiny."""

    def __init__(self, round_off: RoundOff) -> None:
        super().__init__()
        self.round_off = round_off

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if func in _SATURATING and args and (x := args[0]).requires_grad:
            return out + self.round_off(torch.ones_like(x), upcast=True) * (x - x.detach())
        return out


class Twins:
    """`call` holds the kernel's own inputs, on the CPU."""

    def __init__(self, mechanism: Mechanism, call: KernelCall, backward: bool, tf32: bool) -> None:
        self.mechanism, self.call, self.tf32 = mechanism, call, tf32
        self.generator, self.cotangents = torch.Generator().manual_seed(0), dict[str, Tensor]()
        self._rough: list[dict[str, Tensor]] = []
        self.plain = call.run(mechanism.golden, mechanism)
        if backward:
            floats = {name: x for name, x in self.plain.items() if is_float(x)}
            if not (floats and mechanism.differentiable):
                raise InputError("backward: this function has no gradient")
            for name, x in floats.items():
                self.cotangents[name] = torch.randn(x.shape, generator=self.generator).to(x.dtype)
            self.plain = call.run(mechanism.golden, mechanism, self.cotangents)
        self.golden = call.cast(to_float64).run(mechanism.golden, mechanism, self.cotangents)
        for name, x in self.golden.items():
            if is_float(x) and not x.isfinite().all():
                raise InputError(f"{name}: the golden function is not finite on these inputs")
        # The dtype that the call asks for, or else its narrowest float.
        leaves = tree_leaves((call.args, call.kwargs))
        asked = [x for x in leaves if isinstance(x, torch.dtype) and x.is_floating_point]
        held = [x.dtype for x in leaves if is_float(x) and x.dtype.itemsize > 1]
        self.precision = max(asked or held or [torch.float32], key=rounding)
        self._longest = max((n for x in leaves if is_float(x) for n in x.shape), default=1)

    def rounds_as(self, dtype: torch.dtype) -> torch.dtype:
        """TF32 has float16's ten bits."""
        return torch.float16 if self.tf32 and dtype == torch.float32 else dtype

    def runs(self, rough: int) -> list[dict[str, Tensor]]:
        """The results of that many rough twins; for none, of the plain twin."""
        golden = self.mechanism.golden
        if self.mechanism.with_round_off:
            golden = partial(self.mechanism.with_round_off, self._round_off)
        while len(self._rough) < rough:
            with _RoundedDerivatives(self._round_off) if self.cotangents else nullcontext():
                run = self.perturbed().run(golden, self.mechanism, self.cotangents)
            form = self._forms[len(self._rough) % len(self._forms)]
            floats = (name for name, x in run.items() if is_float(x))
            self._rough.append({n: run[n] + (form[n] - self.golden[n]) for n in floats})
        return self._rough[:rough] or [self.plain]

    @cached_property
    def _forms(self) -> list[dict[str, Tensor]]:
        """Each form of the golden function in the kernel's precision. The rough twins take turns
        to add their errors."""
        run = partial(self.call.run, mechanism=self.mechanism, cotangents=self.cotangents)
        return [self.plain, *map(run, self.mechanism.other_forms)]

    def perturbed(self) -> KernelCall:
        def perturb(leaf: Any) -> Any:
            if not is_float(leaf):
                return to_float64(leaf)
            eps = min(map(self._rounding, (leaf.dtype, self.precision)))
            return self._noise(x := leaf.double(), eps).nan_to_num_(0, 0, 0).add_(x)

        return self.call.cast(perturb)

    def _rounding(self, dtype: torch.dtype) -> float:
        """Of a value, or of a sum in float32 that takes the terms of the longest axis in turn."""
        summed = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
        return max(rounding(self.rounds_as(dtype)), summed * self._longest**0.5)

    def _round_off(self, x: Tensor, upcast: bool = False) -> Tensor:
        eps = torch.finfo(wide(self.precision)).eps
        return self._noise(x, eps if upcast else self._rounding(self.precision) / 2)

    def _noise(self, x: Tensor, eps: float) -> Tensor:
        return x * torch.empty_like(x).uniform_(-eps, eps, generator=self.generator)
