"""Whether a dump's inputs describe a run that a user could have asked for.

A port that decodes works out positions and masks for itself. If those were taken as the question,
the golden model would make the same mistake, and agree.
"""

from collections.abc import Iterator

import torch

from kimi_ref.parity.dumps import Dump
from kimi_ref.parity.dumps.traffic import NO_ROW
from kimi_ref.parity.run.case import Case
from kimi_ref.parity.run.rows import Rows


def _positions(rows: Rows) -> Iterator[str]:
    """They rise along a sequence. Later calls may skip some only if the first did."""
    positions, real, before = rows.positions, rows.real, rows.before
    earlier = positions.gather(1, before.clamp(min=0))
    rises = (positions - earlier).where(real & (before != NO_ROW), 1)
    later = torch.arange(real.shape[1], device=real.device) >= rows.passes[0].stop
    spread = (rises[:, ~later] > 1).any()
    for lane, at in ((rises < 1) | (later & (rises > 1) & ~spread)).nonzero()[:1].tolist():
        token = f"token {at}" + f" of row {lane}" * (len(real) > 1)
        yield (
            f"call {rows.pass_of[at]} puts {token} at position {int(positions[lane, at])}, but the "
            f"token before it in its sequence is at {int(earlier[lane, at])}"
        )


def _masked_steps(rows: Rows) -> Iterator[str]:
    real = rows.real.any(0).tolist()
    for call, step in enumerate(rows.passes):
        if step.stop - step.start == 1 and not real[step.start] and real.index(True) < step.start:
            yield f"call {call} decodes a token, but its mask takes that for padding in every row"


def contradictions(dump: Dump, case: Case, as_given: bool) -> dict[str, str]:
    """Each input that contradicts the others -> how. `as_given` says that its values are meant."""
    found = {} if as_given else dict(dump.notes.contradictions)
    if case.rows and not as_given:
        for name, check in (("position_ids", _positions), ("attention_mask", _masked_steps)):
            if name in case.inputs and (sentence := next(check(case.rows), None)):
                found[name] = sentence
    for request, item, other in case.media_doubts.mistaken[:1]:
        found["pixel_values"] = (
            f"request {request} takes a cached prefix that was computed for picture {other}, but "
            f"its own is picture {item}, which differs. The cache's key must cover the pictures"
        )
    return found
