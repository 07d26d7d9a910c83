"""What a known mistake is, and the decorator that enters one in the catalogue."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import nn

from kimi_ref.config import Config
from kimi_ref.errors import InputError

Need = Literal["steps", "padding", "packing", "traffic"]
# From no eps at all to bfloat16's machine epsilon, which ports take for torch's default.
EPS_BOUNDS = (0.0, 2**-7 * 1.05)
# A factor too many or too few: a count of ranks, a routed scale, the root of a width.
GAIN_BOUNDS = (1 / 256, 256.0)


class Site(NamedTuple):
    """A place at which a mistake can be made."""

    module: Any  # of a throwaway copy, free to alter
    path: str
    config: Config


@dataclass(frozen=True)
class Constant:
    """A number that a port may get wrong. Diagnosis fits it, starting from the best of `tries`."""

    right: Callable[[Site], float | None]  # None: there should be no such number
    tries: Sequence[float]  # values seen in ports; `plant` takes the first that is wrong
    relative: bool = False  # `tries` and `bounds` are multiples of the right value
    fitted: bool = True  # false if only `tries` make sense
    counts: bool = False  # it is a number of tokens or ranks
    bounds: tuple[float, float] = field(kw_only=True)  # the least and the most that is plausible

    def plausible(self, site: Site, value: float) -> bool:
        """Whether a port could really hold this value. A fit can mimic an unrelated fault."""
        unit = (self.right(site) or 1) if self.relative else 1
        low, high = self.bounds
        return low * unit <= value <= high * unit

    def wrong_values(self, site: Site) -> list[float]:
        right = self.right(site)
        values = [x * (right or 1) for x in self.tries] if self.relative else self.tries
        return [value for value in values if value != right]


@dataclass(frozen=True, kw_only=True)
class Mistake:
    name: str
    fix: str  # one sentence; `{value}` and `{right}` stand for the constant
    kind: type | tuple[type, ...]  # of the modules that can make it
    path: str  # a regular expression found in their paths
    when: Callable[[Site], object]
    needs: Need | None  # what the inputs must have for it to show
    constant: Constant | None
    causal: bool = True  # false if a token then depends on more than the one after it
    apply: Callable[..., None]

    def sites(self, root: nn.Module, path: str, config: Config) -> list[Site]:
        found = (
            Site(module, name, config)
            for name, module in root.named_modules(prefix=path)
            if isinstance(module, self.kind) and re.search(self.path, name)
        )
        return [site for site in found if self.when(site)]

    def make(self, site: Site, value: float | None = None) -> None:
        if self.constant is None:
            self.apply(site)
        elif self.constant.counts and value is not None and not 1 <= value < math.inf:
            raise InputError(f"value: {self.name} takes a count of at least 1, got {value}")
        else:
            self.apply(site, self.constant.wrong_values(site)[0] if value is None else value)


MISTAKES: dict[str, Mistake] = {}
BACKWARD_MISTAKES: dict[str, Mistake] = {}  # these leave the forward pass exact


def mistake(
    kind: type | tuple[type, ...],
    fix: str,
    *,
    path: str = "",
    when: Callable[[Site], object] = lambda site: True,
    needs: Need | None = None,
    constant: Constant | None = None,
    causal: bool = True,
    table: dict[str, Mistake] = MISTAKES,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Enter a function that alters a site, under the function's own name with hyphens.

    Args:
        kind, path, when: where it can be made: in modules of this class, whose path matches this
            regular expression, and for which `when(site)` is true.
        fix: what the report tells the user to do.
        needs: what the inputs must have for it to show.
        constant: the number that it gets wrong. The function then takes a value after the site.
        causal: false if it lets a token see far ahead, so that it cannot be tried on a prefix.
    """

    def enter(apply: Callable[..., None]) -> Callable[..., None]:
        name = apply.__name__.replace("_", "-")
        table[name] = Mistake(
            name=name,
            fix=fix,
            kind=kind,
            path=path,
            when=when,
            needs=needs,
            constant=constant,
            causal=causal,
            apply=apply,
        )
        return apply

    return enter
