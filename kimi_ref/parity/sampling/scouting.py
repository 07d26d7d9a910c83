"""Looks at every token once, in float32, for rows that stand out and so belong in the sample.

It passes no verdict. It sees every tap but those that need MLA's attention, and the logits.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from kimi_ref.parity.judge.dataflow import open_choices
from kimi_ref.parity.judge.replay import Arithmetic, Replay, row_errors
from kimi_ref.parity.rounding import rounding
from kimi_ref.parity.sampling.streaming import AllTokens, Block, Stream
from kimi_ref.parity.taps.table import Tap

SCOUT = Arithmetic({"text": torch.float32})
STANDS_OUT = 2  # times the median row's error
NEAR_TIE = 4 * rounding(torch.bfloat16)


def _errors(block: Block, run: Replay, tap: Tap) -> Tensor:
    """[B * t]: infinite where the dump is not finite, and zero where our value is unknown."""
    theirs = block.value(tap)
    if choice := run.choices.get(tap.name):
        errors = choice.shortfall().nan_to_num(0, torch.inf)
    elif (ours := run.values.get(tap.name)) is not None:
        theirs = theirs.sort().values if block.is_unordered(tap) else theirs
        errors = row_errors(theirs.to(ours), ours).where(ours.sum(-1).isfinite(), 0)
    else:
        errors = torch.zeros(len(theirs), device=theirs.device)
    finite = theirs.sum(-1, dtype=torch.float32).isfinite()
    return errors.float().where(finite, torch.inf).where(block.frame(tap).held, 0)


def _standing_out(tokens: AllTokens, unit: int, taps: list[Tap]) -> Iterator[int]:
    errors: dict[Tap, list[Tensor]] = defaultdict(list)
    clear: list[Tensor] = []

    def visit(block: Block, run: Replay) -> None:
        shape = block.frame_of("tokens").leading
        for tap in (tap for tap in taps if tap in block.held_in[unit]):
            errors[tap].append(_errors(block, run, tap).view(shape).amax(0))
        sites = [
            s for s in open_choices(block, range(unit, unit + 1), taps[-1]) if s.name in run.choices
        ]
        leads = [run.choices[site.name].lead.view(shape) for site in sites]
        clear.append(torch.cat([block.columns[None] + 1.0, *leads]).amin(0) > NEAR_TIE)

    # A run that is made for a tap after attention would not compute attention.
    order, attention = tokens.whole.order, f"{tokens.whole.units[unit].paths[0]}.self_attn"
    until = None if order[taps[-1].name] > order.get(attention, len(order)) else taps[-1]
    Stream(tokens, unit, SCOUT, stop_at=None).each_block(visit, until)
    for pieces in errors.values():
        found = torch.cat(pieces)
        # A near-tie that went the other way also stands out, and must not hide a real fault.
        for candidates in (found, found.where(torch.cat(clear), 0)):
            if candidates.max() > STANDS_OUT * found.median():
                yield int(candidates.argmax())


def scouted_columns(tokens: AllTokens) -> list[int]:
    """For each judged tap, its worst token, if that is much worse than most."""
    whole, found = tokens.whole, list[int]()
    for unit, held in whole.held_in.items():
        taps = [t for t in held if t.rows in ("ids", "tokens") and whole.part.holds(t.module)]
        if taps:
            found += _standing_out(tokens, unit, taps)
    return found
