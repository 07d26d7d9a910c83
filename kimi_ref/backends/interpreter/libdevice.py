"""CUDA's maths library, whose functions return None in Triton's interpreter."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import cuda, libdevice

from kimi_ref.backends.interpreter.arithmetic import elementwise, fused_multiply_add

SAME_IN_NUMPY = (
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 floor "
    "fmod hypot isinf isnan log log10 log1p log2 pow rint signbit sin sinh sqrt tan tanh trunc"
)
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in SAME_IN_NUMPY.split()},
    # The approximate forms are computed exactly.
    **{f"fast_{name}f": getattr(np, name) for name in ("cos", "exp", "log", "log2", "pow", "sin")},
    "fast_tanhf": np.tanh,
    "fast_dividef": np.divide,
    "div_rn": np.divide,
    "erf": lambda x: torch.tensor(x).erf().numpy(),
    "finitef": np.isfinite,
    "fma": fused_multiply_add,
    "nearbyint": np.rint,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x, dtype=np.float64)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def install(semantic: Any) -> None:
    def wrap(name: str) -> Callable[..., tl.tensor]:
        def function(*args: Any, **_: Any) -> tl.tensor:
            if name not in FUNCTIONS:
                raise NotImplementedError(f"libdevice.{name} cannot be interpreted")
            operands = semantic.broadcast_tensors(*map(semantic.to_tensor, args))
            result = elementwise(FUNCTIONS[name], *(x.handle for x in operands))
            return tl.tensor(result, operands[0].type.with_element_ty(result.dtype))

        return function

    for module in (libdevice, cuda.libdevice):
        for name in {*FUNCTIONS, *vars(libdevice)}:
            if not name.startswith("_"):
                setattr(module, name, wrap(name))
    # Launches run one after another, so none has to wait for the last.
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda **_: None
