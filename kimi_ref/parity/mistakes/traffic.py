"""Mistakes of serving: a cache that continues from the wrong token."""

from dataclasses import replace
from typing import Any, get_args

import torch.nn.functional as F

from kimi_ref.parity.dumps.traffic import NO_ROW
from kimi_ref.parity.mistakes.catalogue import Site, mistake
from kimi_ref.parity.run.edits import Call, change_arguments, intercept
from kimi_ref.parity.run.rows import Mixer, Rewiring, Rows
from kimi_ref.text.cache import KDACache
from kimi_ref.text.kda import KDA
from kimi_ref.text.mla import MLA


def _rewire(site: Site, wrong: Rewiring, *mixers: Mixer) -> None:
    """Have some of a module's mixers, or by default all, follow other rows."""
    misled = dict.fromkeys(mixers or get_args(Mixer), wrong)
    change_arguments(
        site.module,
        layout=lambda x: replace(x, misled={**x.misled, **misled}) if isinstance(x, Rows) else x,
    )


def _keeps_drafts(forest: Rows, rows: slice) -> int:
    first = rows.start
    return forest.resumed[first] if forest.rolls_back(first) else forest.previous[first]


def _loses_prefix(forest: Rows, rows: slice) -> int:
    return NO_ROW if forest.takes_a_prefix(rows.start) else forest.previous[rows.start]


def _runs_past_prefix(forest: Rows, rows: slice) -> int:
    """On to the end of the segment in which the prefix ends."""
    before = forest.previous[rows.start]
    if not forest.takes_a_prefix(rows.start):
        return before
    return next(other.stop - 1 for other in forest.segments if other.stop > before)


def _after_restart(forest: Rows, rows: slice) -> int:
    return NO_ROW if rows.stop - rows.start > 1 else forest.previous[rows.start]


def _without_cache(call: Call) -> Any:
    """For a call that is handed the cache itself."""
    tokens, cache = call.x.shape[1], call.cache
    if cache is None or isinstance(cache, KDACache):
        packed = 1 if call.layout.cu_seqlens is None else len(call.layout.cu_seqlens) - 1
        return call(cache=None) if tokens > packed else call()
    # A dropped key stays in the cache, as a latent of zeros.
    cache = cache._replace(latent=cache.latent * (tokens == 1))
    sequences = call.layout.sequences.masked_fill(F.pad(~cache.latent.any(-1), (0, tokens)), -1)
    return call(layout=call.layout._replace(sequences=sequences), cache=cache)


@mistake(
    (KDA, MLA),
    "Keep the cache when a step has several tokens: the backend takes that for a new prompt.",
    needs="steps",
)
def multi_token_step_drops_cache(site: Site) -> None:
    _rewire(site, _after_restart)
    intercept(site.module, _without_cache)


@mistake(KDA, "Roll the convolution's history back to the last accepted draft.", needs="traffic")
def conv_history_keeps_rejected_drafts(site: Site) -> None:
    _rewire(site, _keeps_drafts, "convolution")


@mistake(KDA, "Roll KDA's state back to the last accepted draft.", needs="traffic")
def kda_state_keeps_rejected_drafts(site: Site) -> None:
    _rewire(site, _keeps_drafts, "state")


@mistake((KDA, MLA), "Roll this layer's cache back to the last accepted draft.", needs="traffic")
def cache_keeps_rejected_drafts(site: Site) -> None:
    _rewire(site, _keeps_drafts)


@mistake(KDA, "Restore KDA's state with a cached prefix; it starts from zero.", needs="traffic")
def kda_state_lost_with_prefix(site: Site) -> None:
    _rewire(site, _loses_prefix, "state")


@mistake((KDA, MLA), "Restore this layer's cache with a cached prefix.", needs="traffic")
def cache_lost_with_prefix(site: Site) -> None:
    _rewire(site, _loses_prefix)


@mistake(
    KDA,
    "Save KDA's state and history where a cached prefix ends, not where that prefill ended.",
    needs="traffic",
)
def kda_state_saved_past_prefix(site: Site) -> None:
    _rewire(site, _runs_past_prefix)
