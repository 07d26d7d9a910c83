"""How far a fault moves each row of its stage, and that row's own round-off, without the judge.

An honest port runs once, and its standard taps before the stage are kept. The float64 model is fed
those, with the fault and without. So the three values of the stage come from the same inputs.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

import kimi_ref
from benchmarks.detection.engines import AUTOCAST, use_arithmetic
from benchmarks.detection.faults import plant
from benchmarks.detection.recipes import Recipe
from kimi_ref.model import Kimi
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.taps import hook, tap_table

LARGE, ABOVE_ROUND_OFF = 0.04, 5


@dataclass(frozen=True)
class Effect:
    """For each row that is not padding, as L2 distances over the right row's norm."""

    moved: Tensor
    round_off: Tensor

    @property
    def must_show(self) -> bool:
        return bool(((self.moved > LARGE) & (self.moved > ABOVE_ROUND_OFF * self.round_off)).any())


@contextmanager
def running(recipe: Recipe, golden: Kimi) -> Iterator[Kimi]:
    """The recipe's port, which is good for one trace within this context."""
    dtype, autocast = getattr(torch, recipe.precision), AUTOCAST in recipe.arithmetic
    port = copy_of(golden, torch.float32 if autocast else dtype)
    if recipe.fault:
        plant(port, recipe.fault, recipe.gain, recipe.seed)
    with torch.autocast(golden.device.type, dtype) if autocast else nullcontext():
        yield port if autocast else use_arithmetic(port, recipe.arithmetic, recipe.seed)


def _keep(calls: list[Tensor], value: Tensor) -> Tensor:
    calls.append(value)
    return value


def _feed(calls: deque[Tensor], value: Tensor) -> Tensor:
    return calls.popleft().to(value.dtype)


def effect_of(recipe: Recipe, golden: Kimi, inputs: dict[str, Tensor], stage: str) -> Effect:
    assert recipe.fault
    table = tap_table(golden.config)
    earlier = takewhile(lambda tap: tap.name != stage, table.values())
    calls = {tap: [] for tap in earlier if tap.standard and tap.kind != "weights"}

    def rows(model: Kimi) -> Tensor:
        value = kimi_ref.trace(model, stage, **inputs)[stage].double().cpu()
        if table[stage].rows in ("tokens", "logits") and "attention_mask" in inputs:
            return value[inputs["attention_mask"].bool()]
        return value.flatten(0, -2)

    def fed() -> Kimi:
        model = copy_of(golden)
        for tap, values in calls.items():
            hook(model, tap, partial(_feed, deque(values)))
        return model

    with running(replace(recipe, fault=None), golden) as port:
        for tap, values in calls.items():
            hook(port, tap, partial(_keep, values))
        honest = rows(port)
    right, wrong = rows(fed()), rows(plant(fed(), recipe.fault, recipe.gain, recipe.seed))
    size = right.norm(dim=-1).clamp(min=torch.finfo(right.dtype).tiny)
    return Effect((wrong - right).norm(dim=-1) / size, (honest - right).norm(dim=-1) / size)
