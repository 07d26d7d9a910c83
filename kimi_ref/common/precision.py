"""Where 16-bit runs work in float32. Float64 is never narrowed."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


def wide(dtype: torch.dtype) -> torch.dtype:
    """float32 for a 16-bit dtype; any wider one as it is."""
    return torch.promote_types(dtype, torch.float32)


def upcast(x: Tensor) -> Tensor:
    """x in at least float32."""
    return x.to(wide(x.dtype))


class KeepsFloat32(nn.Module):
    """A module whose parameters named in `float32` survive a cast to 16 bits unrounded."""

    float32: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = [self._parameters.get(name) for name in self.float32]

        def cast(tensor: Tensor) -> Tensor:
            out = fn(tensor)
            if out.dtype.itemsize < 4 and any(tensor is parameter for parameter in kept):
                return tensor.to(out.device, torch.float32)
            return out

        return super()._apply(cast, recurse)
