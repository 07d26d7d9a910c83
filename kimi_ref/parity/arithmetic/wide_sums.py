"""16-bit matrix products at float32's speed. Most CPUs have no 16-bit BLAS, and take 5x longer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kimi_ref.parity.run.edits import Call, intercept
from kimi_ref.text.mla import MLA
from kimi_ref.text.moe import Experts
from kimi_ref.vision.encoder import Block
from kimi_ref.weights.formats import decode_plain
from kimi_ref.weights.loading.on_demand import StoredMatrix

_PRODUCTS = (F.linear, Tensor.matmul, Tensor.__matmul__)
FEW_ROWS = 4  # up to here, widening a matrix costs more than it saves


class _WideSums(TorchFunctionMode):
    """The same arithmetic as torch's own: exact products, summed in float32, rounded once."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or kwargs or args[0].itemsize != 2:
            return func(*args, **kwargs or {})
        if args[0].shape[:-1].numel() <= FEW_ROWS:
            return func(*args)
        if isinstance(args[1], StoredMatrix):
            with self:  # each of its blocks comes back here
                return args[1].linear(args[0], *args[2:])
        wide = (x if x is None else decode_plain(x, torch.float32) for x in args)
        return func(*wide).to(args[0].dtype)


def _widely(call: Call) -> Tensor:
    with _WideSums():
        return call()


def widen_sums(root: nn.Module) -> None:
    """Edit a copy of a module that will run on a CPU."""
    for module in root.modules():
        if isinstance(module, MLA | Block):
            intercept(module.core, _widely, innermost=True)
        elif isinstance(module, Experts):
            intercept(module.linear, _widely, innermost=True)
        elif isinstance(module, nn.Linear):
            intercept(module, _widely, innermost=True)
