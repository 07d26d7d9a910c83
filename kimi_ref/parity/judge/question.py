"""Whether a dump's inputs describe a run that a user could have asked for.

A port that decodes works out positions and masks for itself. If those were taken as the question,
the golden model would make the same mistake, and agree.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kimi_ref.parity.dumps import Dump
from kimi_ref.parity.dumps.traffic import NO_ROW
from kimi_ref.parity.taps.inputs import Case


def _previous_rows(case: Case) -> Tensor:
    """[B * T] the token before each in its sequence."""
    assert case.layout
    if case.forest:
        return torch.tensor(case.forest.previous)
    sequences, tokens = case.layout.sequences.cpu().flatten(), case.layout.real.shape[1]
    rows, previous = (sequences >= 0).nonzero()[:, 0], torch.full_like(sequences, NO_ROW)
    follows = (sequences[rows].diff() == 0) & ((rows // tokens).diff() == 0)
    previous[rows[1:][follows]] = rows[:-1][follows]
    return previous


def _positions(case: Case) -> Iterator[str]:
    """They rise along a sequence. Later calls may skip some only if the first did."""
    assert case.layout
    positions, previous = case.layout.positions.cpu().flatten(), _previous_rows(case)
    tokens = case.layout.real.shape[1]
    rises = (positions - positions[previous]).where(previous != NO_ROW, 1)
    later = torch.arange(len(positions)) % tokens >= case.steps[0].stop
    spread = (rises[~later] > 1).any()
    for row in ((rises < 1) | (later & (rises > 1) & ~spread)).nonzero()[:1, 0].tolist():
        call = sum(step.stop <= row % tokens for step in case.steps)
        token = f"token {row % tokens}" + f" of row {row // tokens}" * (len(positions) > tokens)
        yield (
            f"call {call} puts {token} at position {int(positions[row])}, but the token before it "
            f"in its sequence is at {int(positions[previous[row]])}"
        )


def _masked_steps(case: Case) -> Iterator[str]:
    assert case.layout
    real = case.layout.real.any(0).tolist()
    for call, step in enumerate(case.steps):
        if step.stop - step.start == 1 and not real[step.start] and real.index(True) < step.start:
            yield f"call {call} decodes a token, but its mask takes that for padding in every row"


def contradictions(dump: Dump, case: Case, as_given: bool) -> dict[str, str]:
    """Each input that contradicts the others -> how. `as_given` says that its values are meant."""
    found = {} if as_given else dict(dump.notes.contradictions)
    if case.layout and not as_given:
        for name, check in (("position_ids", _positions), ("attention_mask", _masked_steps)):
            if name in case.inputs and (sentence := next(check(case), None)):
                found[name] = sentence
    for request, item, other in case.mistaken_media[:1]:
        found["pixel_values"] = (
            f"request {request} takes a cached prefix that was computed for picture {other}, but "
            f"its own is picture {item}, which differs. The cache's key must cover the pictures"
        )
    return found
