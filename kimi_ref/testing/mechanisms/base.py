"""What a checkable mechanism is, and the seeded values from which its inputs are made."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter
from random import Random
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.errors import InputError
from kimi_ref.parity.judge.choices import Choice
from kimi_ref.presets import RELEASES

Kinds = Sequence[Mapping[str, Sequence[Any]]]  # of case: the values that some choices take in each

# Choices are listed simplest first, which is the way a failure shrinks. Repeats add weight.
FLAG = (False, True)
COUNTS = (1, 2, 3)
WIDTHS = (2, 3, 4, 5, 8, 12, 16, 24, 33, 64, 128)
AMPLITUDES = (1.0, 1.0, 1e-3, 4.0)
_CHUNK_EDGES = [edge + step for edge in (16, 32, 64, 128) for step in (-1, 0, 1)]
TOKENS = tuple(sorted([*range(1, 131), *[1] * 50, *[2, 3, 4] * 12, *_CHUNK_EDGES * 10]))
FEW_TOKENS = (1, 1, 2, 3, 7, 16, 17, 33, 65)
# A large case draws from such values in place of the usual ones, and is kept small on other axes.
LONG = {"tokens": (257, 300, 513), "batch": (1, 2), "heads": (1,)}
SHORT = {"tokens": (2, 3, 5), "batch": (1, 2), "items": (1, 2), "frames": (1, 2)}  # at real sizes
GRIDS = {
    "items": COUNTS,
    "frames": (1, 1, 2, 3, 4),
    "rows": (2, 4, 6, 10),
    "columns": (2, 4, 6, 14),
    "amplitude": AMPLITUDES,
}


def released(*sizes_of: Callable[[Any], Mapping[str, Any]], part: str = "text") -> Kinds:
    """A kind of case for each different set of sizes that some release has.

    Each function takes a `part` of a release's config, such as "text.kda", and gives the sizes of
    a few axes. Other axes stay small, so that the case is quick.
    """
    configs = filter(None, (attrgetter(part)(release.config) for release in RELEASES.values()))
    found = (sizes(config) for config in configs for sizes in sizes_of)
    distinct = dict.fromkeys(tuple(x.items()) for x in found if None not in x.values())
    return [{name: (size,) for name, size in sizes} for sizes in distinct]


TOWER_HEADS = released(
    lambda c: {"heads": c.heads, "head_dim": c.attention_width // c.heads}, part="vision"
)


class Draw(SimpleNamespace):
    """One case's choices, as attributes, and random values that follow from them."""

    def __init__(self, dtype: torch.dtype, choices: Mapping[str, Any]) -> None:
        super().__init__(**choices)
        self.dtype, self.wide = dtype, wide(dtype)
        self.random = Random(self.data)
        self.generator = torch.Generator().manual_seed(self.data)

    def require_multiple(self, step: int, *names: str) -> None:
        for name in names:
            if (size := getattr(self, name)) % step:
                raise InputError(f"{name}: must be a multiple of {step}, got {size}")

    def normal(self, *shape: int, times: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64, device="cpu")
        return (values * times).to(dtype or self.dtype)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        """In float64."""
        values = torch.empty(shape, dtype=torch.float64, device="cpu")
        return values.uniform_(low, high, generator=self.generator)

    def integers(self, *shape: int, low: int = 0, high: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device="cpu")

    def matrix(self, *shape: int, gain: float = 1.0) -> Tensor:
        return self.normal(*shape, times=gain * shape[-1] ** -0.5)

    def norm_weight(self, width: int) -> Tensor:
        return self.uniform(width, low=0.5, high=1.5).to(self.dtype)

    def grids(self) -> tuple[Tensor, int]:
        """grid_thws and the patch count. The first item has the chosen sizes; none is larger."""
        self.require_multiple(2, "rows", "columns")
        pick = self.random.randint
        grids = [[self.frames, self.rows, self.columns]] + [
            [pick(1, self.frames), 2 * pick(1, self.rows // 2), 2 * pick(1, self.columns // 2)]
            for _ in range(self.items - 1)
        ]
        return torch.tensor(grids), sum(t * h * w for t, h, w in grids)

    def sequences(self) -> tuple[Tensor, Tensor | None]:
        """real [B, T] and cu_seqlens for `batch` sequences, the longest of `tokens` tokens."""
        lengths = [self.tokens]
        lengths += [
            self.random.choice([1, self.random.randint(1, self.tokens)])
            for _ in range(self.batch - 1)
        ]
        self.random.shuffle(lengths)
        if not self.packed:
            lengths = [self.tokens] * self.batch
        elif self.empty and self.batch > 1:  # before the last, so that it could shift another
            lengths.remove(min(lengths))
            lengths.insert(self.random.randrange(self.batch - 1), 0)
        rows = [torch.ones(length, dtype=torch.bool) for length in lengths]
        for row in filter(len, rows) if self.padded else ():
            pad = self.random.randint(min(1, len(row) - 1), len(row) - 1)
            row[self.random.choice([slice(len(row) - pad, None), slice(pad)])] = False
        if self.packed:
            return torch.cat(rows)[None], torch.tensor([0, *accumulate(lengths)])
        return torch.stack(rows), None


class RoundOff(Protocol):
    def __call__(self, x: Tensor, upcast: bool = False) -> Tensor:
        """A random error of one rounding of `x`; with `upcast`, in at least float32."""


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """A golden function, and how to make its arguments. Its other functions take them too."""

    golden: Callable[..., Any]
    outputs: tuple[str, ...] = ("out",)
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    large: Kinds = (LONG,)
    real: Kinds = ()  # from `released`
    build: Callable[[Draw], tuple[Any, ...]] = lambda draw: ()
    aliases: tuple[Callable[..., Any], ...] = ()  # other functions that a user may name it by
    other_forms: tuple[Callable[..., Any], ...] = ()  # their round-off is allowed too
    # `golden` plus the round-off of values that honest kernels form and it does not, such as
    # running sums of log-decays. It takes a `RoundOff` before the other arguments.
    with_round_off: Callable[..., Any] | None = None
    judged_rows: Callable[..., Tensor | None] | None = None  # a mask of the first output's rows
    each_element: bool = False  # judge each element alone, not each row along the last axis
    differentiable: bool = True
    logarithms: tuple[str, ...] = ()  # results whose error is absolute
    # Where `chosen` is a result, these take one before the other arguments. They give the scores
    # behind it, and the results that follow from it.
    choice: Callable[..., Choice] | None = None
    given_choice: Callable[..., Any] | None = None
    ignored: frozenset[str] = frozenset()  # results that the user's kernel does not give
