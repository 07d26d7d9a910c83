"""A backend that takes any step of several tokens for a new prompt, and drops its caches."""

from typing import Any

import torch
import torch.nn.functional as F

from kimi_ref.parity.dumps.traffic import NO_ROW
from kimi_ref.parity.mistakes.catalogue import Site, mistake
from kimi_ref.parity.mistakes.kda_calls import alter_history, replace_core
from kimi_ref.parity.mistakes.steps import steps_within
from kimi_ref.parity.mistakes.traffic import rewire
from kimi_ref.parity.surgery.edits import Call, find, intercept
from kimi_ref.parity.taps.forest import Forest
from kimi_ref.text.kda import KDA, ShortConv
from kimi_ref.text.mla import MLA


def _restart_kda(site: Site) -> None:
    replace_core(
        site, lambda rule, tokens, state: rule(tokens, None if tokens.length > 1 else state)
    )
    for conv in find(site.module, ShortConv):
        alter_history(site, conv, lambda history, tokens: history * (tokens == 1))


def _restart_mla(site: Site) -> None:
    def forward(call: Call) -> Any:
        tokens, cache, sequences = call.x.shape[1], call.cache, call.layout.sequences
        if cache is not None:  # a dropped key stays in the cache, as a latent of zeros
            cache = cache._replace(latent=cache.latent * (tokens == 1))
            dropped = F.pad(~cache.latent.any(-1), (0, tokens))
            sequences = sequences.masked_fill(dropped, -1)
        # Where one call stands for several steps, each long one opens new sequences.
        opens = torch.zeros_like(sequences)
        for rows in steps_within(site, tokens)[1:]:
            opens[:, rows.start - tokens] = rows.stop - rows.start > 1
        renumbered = sequences + opens.cumsum(1) * (sequences.max() + 1)
        layout = call.layout._replace(sequences=renumbered.where(sequences >= 0, -1))
        return call(layout=layout, cache=cache)

    intercept(site.module, forward)


def _after_restart(forest: Forest, rows: slice) -> int:
    return NO_ROW if rows.stop - rows.start > 1 else forest.previous[rows.start]


@mistake(
    (KDA, MLA),
    "Keep the cache when a step has several tokens: the backend takes that for a new prompt.",
    needs="steps",
)
def multi_token_step_drops_cache(site: Site) -> None:
    (_restart_kda if isinstance(site.module, KDA) else _restart_mla)(site)
    rewire([site.module.core], _after_restart)
