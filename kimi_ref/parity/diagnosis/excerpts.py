"""A few tokens of a dump, as a dump of their own on which decoder layers can be replayed."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.parity.judge.aligning import AlignedDump
from kimi_ref.parity.taps.forest import Forest
from kimi_ref.parity.taps.inputs import Case
from kimi_ref.parity.taps.table import Tap
from kimi_ref.parity.taps.units import State, UnitRunner
from kimi_ref.text.layout import Layout, unpadded_layout


class FewTokens(AlignedDump):
    """`tokens` [b, t] are places among the B * T of `parent`, and `case` lays them out."""

    def __init__(self, parent: AlignedDump, tokens: Tensor, case: Case) -> None:
        vars(self).update(vars(parent))
        self.parent, self.tokens, self.case = parent, tokens, case
        self.runner, self._frames = UnitRunner(case), {}
        self.held_in = {
            unit: [tap for tap in taps if tap.rows == "tokens"]
            for unit, taps in parent.held_in.items()
        }

    def value(self, tap: Tap) -> Tensor:
        return self.parent.value(tap)[self.tokens.flatten()]

    def cut(self, state: State) -> State:
        assert state.x is not None
        x, *blocks = (x.flatten(0, 1)[self.tokens] for x in (state.x, *state.blocks))
        return State(x, tuple(blocks))


def lone_tokens(dump: AlignedDump, tokens: Tensor) -> FewTokens:
    """Any tokens [t], for a stage in which no attention mixes them."""
    layout, steps = unpadded_layout(tokens[None]), [slice(0, len(tokens))]
    case = replace(dump.case, layout=layout, steps=steps, forest=None)
    return FewTokens(dump, tokens[None], case)


def first_tokens(dump: AlignedDump, count: int) -> FewTokens:
    """The first `count` tokens of each row of the batch."""
    case, forest = dump.case, dump.case.forest
    assert case.layout
    positions, sequences, bounds = case.layout
    if forest:  # a row may follow any other of its pass
        count = forest.passes[forest.pass_of[count - 1]].stop
    steps = [slice(step.start, min(step.stop, count)) for step in case.steps if step.start < count]
    if bounds is not None:
        bounds = F.pad(bounds[bounds < count], (0, 1), value=count)
    if forest:
        previous, requests = (
            positions.new_tensor(x[:count]) for x in (forest.previous, forest.requests)
        )
        forest = Forest(previous, steps, requests)
    layout = Layout(positions[:, :count], sequences[:, :count], bounds)
    tokens = torch.arange(positions.numel(), device=positions.device).view_as(positions)
    case = replace(case, layout=layout, steps=steps, forest=forest)
    return FewTokens(dump, tokens[:, :count], case)
