"""The mechanisms that a kernel can be checked against, by name."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from kimi_ref.errors import InputError
from kimi_ref.testing.mechanisms import attention, formats, kda, moe, steps, vision
from kimi_ref.testing.mechanisms.base import Mechanism

MECHANISMS = {
    name: mechanism
    for family in (kda, attention, steps, moe, vision, formats)
    for name, mechanism in family.MECHANISMS.items()
}
MECHANISM_NAMES = tuple(MECHANISMS)


def get_mechanism(name: str) -> Mechanism:
    if name not in MECHANISMS:
        raise InputError(f"{name}: no such mechanism; there are {', '.join(MECHANISMS)}")
    return MECHANISMS[name]


def as_mechanism(golden: str | Callable[..., Any], ignore: str | Iterable[str]) -> Mechanism:
    """A mechanism by its name or by one of its functions, or any other pure function as one."""
    ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)
    if isinstance(golden, str):
        return replace(get_mechanism(golden), ignored=ignored)
    if isinstance(golden, nn.Module) or not callable(golden):
        raise InputError(
            "golden: expected a mechanism's name or a function that takes its weights as "
            f"arguments, to be run in two precisions; got {type(golden).__name__}"
        )
    known = (m for m in MECHANISMS.values() if golden in (m.golden, *m.aliases))
    return replace(next(known, Mechanism(golden=golden)), ignored=ignored)


def golden(mechanism: str) -> Callable[..., Any]:
    """The function that a kernel must equal. A kernel takes the same positional arguments."""
    return get_mechanism(mechanism).golden
