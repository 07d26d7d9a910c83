"""Hypothesis strategies for each mechanism's inputs.

Only sizes, switches and one seed are drawn. The tensors follow from those, so a failure shrinks
in few steps and can be replayed from one line.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kimi_ref.errors import InputError
from kimi_ref.testing.mechanisms import get_mechanism
from kimi_ref.testing.mechanisms.base import SHORT, Draw
from kimi_ref.weights.loading.loader import DTYPES

Values = Mapping[str, Sequence[Any]]
LARGE_EVERY = 20  # one case in this many is large
LAYOUTS = ("contiguous", "sliced", "transposed")
_SHARED: dict[str, Sequence[Any]] = {"layout": ("contiguous", *LAYOUTS), "data": range(2**16)}


@dataclass(frozen=True)
class KernelCase:
    mechanism: str
    dtype: torch.dtype
    device: str | torch.device
    choices: Mapping[str, Any]

    @property
    def args(self) -> tuple[Any, ...]:
        """The kernel's arguments, made anew on every use."""
        with torch.device("cpu"):
            args = get_mechanism(self.mechanism).build(Draw(self.dtype, self.choices))
        layout = self.choices["layout"]
        return tree_map_only(Tensor, lambda x: _lay_out(x.to(self.device), layout), args)

    def __str__(self) -> str:
        settings = {"dtype": self.dtype, "device": str(self.device), **self.choices}
        return ", ".join([repr(self.mechanism), *(f"{k}={v!r}" for k, v in settings.items())])


def _lay_out(x: Tensor, layout: str) -> Tensor:
    if layout == "contiguous" or x.ndim < 2:
        return x.clone(memory_format=torch.contiguous_format)
    if layout == "transposed":
        return x.mT.contiguous().mT
    # As split from a fused projection. A read past the end of a row meets NaN, or all ones.
    buffer = x.new_empty(*x.shape[:-1], 2 * x.shape[-1] + 8)
    buffer.view(torch.uint8).fill_(1 if x.dtype == torch.bool else 255)
    return buffer[..., : x.shape[-1]].copy_(x)


def choices(mechanism: str) -> dict[str, list[Any]]:
    """What is drawn for a mechanism, with the values that each takes unless it is pinned."""
    usual = {**get_mechanism(mechanism).choices, "layout": LAYOUTS}
    kinds = [usual, *large_values(mechanism, usual, {}), *real_values(mechanism, usual, {})]
    return {name: list(dict.fromkeys(x for kind in kinds for x in kind[name])) for name in usual}


def large_values(mechanism: str, drawn: Values, pinned: Container[str]) -> list[Values]:
    """What each kind of large case draws from. There is none of a kind whose length is pinned
    to something else."""
    kinds: list[Values] = []
    for large in get_mechanism(mechanism).large:
        allowed = {
            name: [x for x in values if name not in pinned or x in drawn[name]]
            for name, values in large.items()
            if name in drawn
        }
        if allowed.get("tokens") and allowed.get("cached") != []:
            kinds.append({name: allowed.get(name) or drawn[name] for name in drawn})
    return kinds


def real_values(mechanism: str, drawn: Values, pinned: Container[str]) -> list[Values]:
    """What each case at a release's sizes draws from. An axis that is pinned stays so."""
    kinds: list[Values] = []
    for sizes in get_mechanism(mechanism).real:
        allowed = {
            name: [x for x in values if name not in pinned or x in drawn[name]]
            for name, values in {**SHORT, **sizes}.items()
            if name in drawn
        }
        kind = {name: allowed.get(name) or drawn[name] for name in drawn}
        if any(allowed.get(name) for name in sizes) and kind not in kinds:
            kinds.append(kind)
    return kinds


def _pinned(name: str, pin: Any, usual: Sequence[Any]) -> Sequence[Any]:
    values = pin if isinstance(pin, list | range) else [pin]
    if not values:
        raise InputError(f"{name}: no values to draw from")
    first = usual[0]
    for value in values:
        if isinstance(first, str | bool):
            valid, expected = value in usual, " or ".join(map(repr, dict.fromkeys(usual)))
        elif isinstance(first, int):
            least = min(first, 1)
            valid, expected = type(value) is int and value >= least, f"an integer from {least} up"
        else:
            kinds = tuple if isinstance(first, tuple) else int | float
            valid, expected = value in usual or isinstance(value, kinds), f"the like of {usual[-1]}"
        if not valid:
            raise InputError(f"{name}: expected {expected}, or a list of such; got {value!r}")
    return values


def values_to_draw(
    mechanism: str, dtype: torch.dtype, device: str | torch.device, pins: Mapping[str, Any]
) -> dict[str, Sequence[Any]]:
    """The values to draw each choice from, simplest first."""
    usual = {**get_mechanism(mechanism).choices, **_SHARED}
    if dtype not in DTYPES:
        raise InputError(f"dtype: expected one of {', '.join(map(str, DTYPES))}, got {dtype!r}")
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device: {device!r} cannot be used: {error}") from error
    if unknown := sorted(pins.keys() - usual.keys()):
        raise InputError(f"{unknown[0]}: not drawn for {mechanism}; there are {', '.join(usual)}")
    return usual | {name: _pinned(name, pin, usual[name]) for name, pin in pins.items()}


def cases(
    mechanism: str,
    *,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    **pins: Any,
) -> st.SearchStrategy[KernelCase]:
    """Inputs of a mechanism. Each of its `choices` can be pinned to a value, or restricted to a
    list or a range."""
    drawn = values_to_draw(mechanism, dtype, device, pins)
    large = large_values(mechanism, drawn, pins) + real_values(mechanism, drawn, pins)
    kinds = st.sampled_from([drawn] * ((LARGE_EVERY - 1) * len(large) or 1) + large)
    values = kinds.flatmap(lambda kind: st.tuples(*map(st.sampled_from, kind.values())))
    return values.map(partial(zip, drawn)).map(
        lambda pairs: KernelCase(mechanism, dtype, device, dict(pairs))
    )
