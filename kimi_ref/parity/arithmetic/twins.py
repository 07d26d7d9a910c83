"""An arithmetic is what one run does differently from the golden model, as data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from kimi_ref.model import Kimi
from kimi_ref.parity.arithmetic.declarations import apply_declaration
from kimi_ref.parity.arithmetic.rough import RoughArithmetic
from kimi_ref.parity.arithmetic.wide_sums import widen_sums
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.taps import Unit

Alteration = Callable[[nn.Module, str], None]  # edits a copy of the module at a path


@dataclass(frozen=True)
class Arithmetic:
    dtypes: Mapping[str, torch.dtype]  # by half of the model
    declared: tuple[str, ...] = ()
    rough: int | None = None  # the seed of a rough twin
    carried: int = 0  # units since the state that it starts from was last anchored
    mistake: Alteration | None = None
    joined: bool = False  # a rough twin need not round its states between the backend's calls

    @property
    def stepwise(self) -> bool:
        """Whether it matters where the backend's calls ended."""
        return (self.rough is not None and not self.joined) or self.mistake is not None

    def copy(
        self,
        model: Kimi,
        unit: Unit,
        follow: Callable[[nn.Module], None],
        rough: RoughArithmetic | None,
    ) -> Kimi:
        """A fresh copy of a unit, edited from the inside out. `follow` is what shows a layer
        its rows, and `rough` holds a rough twin's draws, which go on from unit to unit."""
        model = copy_of(model, self.dtypes[unit.half], unit.paths)
        for path in unit.paths:
            module = model.get_submodule(path)
            if self.mistake:
                self.mistake(module, path)
            if unit.kind == "layer":
                follow(module)
            for name in self.declared:
                apply_declaration(name, module, model.dtype, rough.stretch if rough else 1.0)
            if rough:
                rough.apply(module, model.dtype)
            if model.like.is_cpu and model.dtype.itemsize == 2:
                widen_sums(module)
        return model


GOLDEN = Arithmetic({"vision": torch.float64, "text": torch.float64})
