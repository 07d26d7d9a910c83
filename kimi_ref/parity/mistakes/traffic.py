"""Mistakes of serving: a cache that continues from the wrong row.

Each gives a seam a `rewire`, which turns the traffic's forest into the one that the seam follows.
"""

from collections.abc import Callable, Iterable

from torch import nn

from kimi_ref.parity.dumps.traffic import NO_ROW
from kimi_ref.parity.mistakes.catalogue import Site, mistake
from kimi_ref.parity.taps.following import recurrent_seams
from kimi_ref.parity.taps.forest import Forest
from kimi_ref.text.kda import KDA
from kimi_ref.text.mla import MLA

Wrong = Callable[[Forest, slice], int]
"""The row from which a segment really continues."""


def rewire(seams: Iterable[nn.Module], wrong: Wrong) -> None:
    def rewired(forest: Forest) -> Forest:
        return forest.rewired(lambda rows: wrong(forest, rows))

    for seam in seams:
        vars(seam)["rewire"] = rewired


def _convolutions(site: Site) -> list[nn.Module]:
    return [seam for seam in recurrent_seams(site.module) if seam is not site.module.core]


def _keeps_drafts(forest: Forest, rows: slice) -> int:
    first = rows.start
    return forest.resumed[first] if forest.rolls_back(first) else forest.previous[first]


def _loses_prefix(forest: Forest, rows: slice) -> int:
    return NO_ROW if forest.takes_a_prefix(rows.start) else forest.previous[rows.start]


def _runs_past_prefix(forest: Forest, rows: slice) -> int:
    """On to the end of the segment in which the prefix ends."""
    before = forest.previous[rows.start]
    if not forest.takes_a_prefix(rows.start):
        return before
    return next(other.stop - 1 for other in forest.segments if other.stop > before)


@mistake(KDA, "Roll the convolution's history back to the last accepted draft.", needs="traffic")
def conv_history_keeps_rejected_drafts(site: Site) -> None:
    rewire(_convolutions(site), _keeps_drafts)


@mistake(KDA, "Roll KDA's state back to the last accepted draft.", needs="traffic")
def kda_state_keeps_rejected_drafts(site: Site) -> None:
    rewire([site.module.core], _keeps_drafts)


@mistake((KDA, MLA), "Roll this layer's cache back to the last accepted draft.", needs="traffic")
def cache_keeps_rejected_drafts(site: Site) -> None:
    rewire(recurrent_seams(site.module) or [site.module.core], _keeps_drafts)


@mistake(KDA, "Restore KDA's state with a cached prefix; it starts from zero.", needs="traffic")
def kda_state_lost_with_prefix(site: Site) -> None:
    rewire([site.module.core], _loses_prefix)


@mistake((KDA, MLA), "Restore this layer's cache with a cached prefix.", needs="traffic")
def cache_lost_with_prefix(site: Site) -> None:
    rewire(recurrent_seams(site.module) or [site.module.core], _loses_prefix)


@mistake(
    KDA,
    "Save KDA's state and history where a cached prefix ends, not where that prefill ended.",
    needs="traffic",
)
def kda_state_saved_past_prefix(site: Site) -> None:
    rewire(recurrent_seams(site.module), _runs_past_prefix)
