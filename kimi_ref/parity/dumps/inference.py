"""Names that are a tap's, except for a wrapper's prefix or for what the MoE is called."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import Any

from kimi_ref.config import Config
from kimi_ref.parity.dumps.dump import Dump, MalformedTensor
from kimi_ref.parity.dumps.entry import Entry
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS
from kimi_ref.parity.dumps.replies import ROUTES
from kimi_ref.weights.part import unwrapped

# Modules that only wrap the model: the releases' own, TensorRT-LLM's, DDP's, torch.compile's and
# PEFT's. Any other prefix may belong to another network, such as a draft model.
_WRAPPER = "language_model|model|llm|module|_orig_mod|base_model"
_WRAPPERS = re.compile(rf"^(({_WRAPPER})\.)*")
_MOE = re.compile(r"^(layers\.\d+)\.block_sparse_moe\b")


def core_name(name: str) -> str:
    """What all the spellings of one tap share."""
    return _MOE.sub(r"\1.mlp", _WRAPPERS.sub("", unwrapped(name)))


def _fits(shape: tuple[int, ...], tap: Any) -> bool:
    """Whether a tensor's rows can be a tap's. Padding may widen the logits or a choice of keys."""
    width = math.prod(tap.shape)
    if len(shape) < 2:
        return math.prod(shape) % width == 0 or tap.kind == "choice"
    padded = tap.kind == "choice" or (
        tap.name.endswith(("logits", "lm_head")) and shape[-1] > width
    )
    return padded or width in accumulate(reversed(shape), mul)


def with_inferred_names(dump: Dump, taps: Mapping[str, Any]) -> Dump:
    """Rename what can only mean one of the `taps`. `Dump.spelling` keeps the dump's names.

    A guess must fit the tap's width. Of several names for one tap, the first is taken.
    """
    by_core, entries, aside = defaultdict(list), dict(dump.entries), dict(dump.set_aside)
    for tap in taps:
        by_core[core_name(tap)].append(tap)
    # Ports wrap their models in other ways, so even the exact name of a wrapper is a guess.
    for name in [n for n in entries if n in taps and re.fullmatch(_WRAPPER, core_name(n))]:
        if not _fits(dump.shape(name), taps[name]):
            aside[entries.pop(name).spelling] = "a wrapper's output, of another width than ours"
    # In a dump of the tower alone, a bare `layers.0` is not the decoder's.
    prefix = "vision_tower." if "patch_embed" in dump else ""
    for name in sorted(dump.keys() - taps.keys() - INPUTS.keys() - ALIASES.keys()):
        bare = not _WRAPPERS.match(name)[0]  # type: ignore[index]
        fits = by_core.get(core_name(prefix + name if bare else name), [])
        if len(fits) == 1 and fits[0] not in entries and _fits(dump.shape(name), taps[fits[0]]):
            entries[fits[0]] = entries.pop(name)
    return Dump(dump.where, entries, replace(dump.notes, set_aside=aside))


def with_routes(dump: Dump, config: Config, taps: Mapping[str, Any]) -> Dump:
    """Split a server's `routed_experts` among the routers. It may have rows for dense layers."""
    if ROUTES not in dump or not (moe := config.text.moe):
        return dump
    names = [name for name in taps if name.endswith("gate.topk_idx")]
    routes, entries = dump[ROUTES], {n: x for n, x in dump.entries.items() if n != ROUTES}
    layers = {config.text.layers: config.text.moe_layers, len(names): range(len(names))}
    width = routes.shape[1:].numel()
    if routes.ndim < 2 or width % moe.top_k or width // moe.top_k not in layers:
        raise MalformedTensor(
            ROUTES, f"expected [tokens, {len(names)}, {moe.top_k}] for this model"
        )
    each = routes.reshape(len(routes), -1, moe.top_k)[:, list(layers[width // moe.top_k])]
    entries |= {name: Entry.of(name, x) for name, x in zip(names, each.unbind(1), strict=True)}
    return Dump(dump.where, entries, dump.notes)
