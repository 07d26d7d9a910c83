"""A second device that computes on the CPU, and refuses to mix its tensors with the CPU's.

It keeps CUDA's rules: the CPU may give scalars and indices, and anything may be copied across.
"""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import kimi_ref
from kimi_ref.parity.mistakes import plant

_setup_privateuseone_for_python_backend("elsewhere")
DEVICE, aten = torch.device("elsewhere", 0), torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Away(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        away = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        away.held = held
        return away

    def tolist(self):
        return self.held.tolist()

    def __repr__(self):
        return f"Away({self.held})"

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    indexes = func.overloadpacket in _INDEXING
    operands = (args[0], *args[2:]) if indexes else (args, kwargs)
    tensors = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor)]
    is_away = any(isinstance(x, Away) for x in tree_leaves((args, kwargs)))
    is_mixed = is_away and any(x.ndim and not isinstance(x, Away) for x in tensors)
    if is_mixed and func.overloadpacket is not aten.copy_:
        raise RuntimeError(f"{func}: expected all tensors to be on the same device")
    if (target := kwargs.get("device")) is not None:
        is_away = target.type == DEVICE.type
        kwargs = kwargs | {"device": torch.device("cpu")} if is_away else kwargs
    held, options = tree_map_only(Away, lambda x: x.held, (args, kwargs))
    out = func(*held, **options)
    if func._schema.is_mutable:
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, Away, out) if is_away else out


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Literals(torch.overrides.TorchFunctionMode):
    """These copy Python's numbers to a device without passing the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(
                args[0].device
            )
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(
            args[0], Away
        ):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(
                torch.tensor(x, dtype=None if x else torch.long) if isinstance(x, list) else x
                for x in index
            )
            value = (
                x
                if isinstance(x, torch.Tensor)
                else torch.tensor(x, dtype=args[0].dtype).to(DEVICE)
                for x in args[2:]
            )
            return func(args[0], index, *value)
        return func(*args, **kwargs)


@contextmanager
def second_device():
    """A tensor that wraps another cannot be used in inference mode."""
    with _Factories(), _Literals(), mock.patch("torch.inference_mode", lambda *_: nullcontext()):
        yield DEVICE


def main():
    """The device is registered for good, so this runs in a process of its own."""
    preset, mistake = "kimi-k3.1-tiny", "mla-scale-without-rope-dims"
    port = kimi_ref.load(preset, torch.bfloat16)
    inputs = kimi_ref.probing_inputs(port.config)
    whole = {name: x for name, x in inputs.items() if name != "step_lengths"}
    ids = torch.randint(3, 250, (4, 64), generator=torch.Generator().manual_seed(0))
    dumps = [
        (kimi_ref.trace(port, **inputs), []),
        (kimi_ref.trace(plant(port, mistake), **inputs), [mistake]),
        (kimi_ref.trace(port, ["top_ids", "top_logprobs"], input_ids=ids), []),
        (
            kimi_ref.trace(plant(port, "router-detached"), gradients=True, **whole),
            ["router-detached"],
        ),
    ]
    expected = kimi_ref.load(preset)(**whole).logits
    with second_device() as device:
        model = kimi_ref.load(preset, device=device)
        logits = model(**whole).logits
        assert logits.device == device
        assert (logits.cpu() - expected).abs().max() < 1e-9
        for dump, diagnosis in dumps:
            report = kimi_ref.diff(model, dump)
            assert (report.verdict == "fail", report.diagnosis[:1]) == (bool(diagnosis), diagnosis)
        with pytest.raises(RuntimeError, match="same device"):
            logits + torch.ones(logits.shape[-1])


if __name__ == "__main__":
    main()
