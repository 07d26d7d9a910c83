"""Looks at every token once, in float32, for rows that stand out and so belong in the sample.

It passes no verdict. It sees every tap but those that need MLA's attention, and the logits.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.replay import Replay
from kimi_ref.parity.arithmetic.twins import Arithmetic
from kimi_ref.parity.judge.rounding import rounding
from kimi_ref.parity.judge.stage import row_errors
from kimi_ref.parity.run.taps import Tap
from kimi_ref.parity.sampling.streaming import Stream, Stretch

SCOUT = Arithmetic({"text": torch.float32})
STANDS_OUT = 2  # times the median row's error
NEAR_TIE = 4 * rounding(torch.bfloat16)


def _errors(block: AlignedDump, run: Replay, tap: Tap) -> Tensor:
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


def _standing_out(whole: AlignedDump, unit: int, taps: list[Tap]) -> Iterator[int]:
    errors: dict[Tap, list[Tensor]] = defaultdict(list)
    clear: list[Tensor] = []

    def visit(block: Stretch, run: Replay) -> None:
        shape = block.dump.frames["tokens"].leading
        for tap in (tap for tap in taps if tap in block.dump.graph.held_in[unit]):
            errors[tap].append(_errors(block.dump, run, tap).view(shape).amax(0))
        sites = [
            s
            for s in block.dump.graph.open_choices(range(unit, unit + 1), taps[-1])
            if s.name in run.choices
        ]
        leads = [run.choices[site.name].lead.view(shape) for site in sites]
        clear.append(torch.cat([block.columns[None] + 1.0, *leads]).amin(0) > NEAR_TIE)

    # A run that is made for a tap after attention would not compute attention.
    order, attention = whole.graph.order, f"{whole.graph.units[unit].paths[0]}.self_attn"
    until = None if order[taps[-1].name] > order.get(attention, len(order)) else taps[-1]
    Stream(whole, unit, SCOUT, stop_at=None).each_block(visit, until)
    for pieces in errors.values():
        found = torch.cat(pieces)
        # A near-tie that went the other way also stands out, and must not hide a real fault.
        for candidates in (found, found.where(torch.cat(clear), 0)):
            if candidates.max() > STANDS_OUT * found.median():
                yield int(candidates.argmax())


def scouted_columns(whole: AlignedDump) -> list[int]:
    """For each judged tap, its worst token, if that is much worse than most."""
    found = list[int]()
    for unit, held in enumerate(whole.graph.held_in):
        taps = [t for t in held if t.rows in ("ids", "tokens") and whole.graph.part.holds(t.module)]
        if taps:
            found += _standing_out(whole, unit, taps)
    return found
