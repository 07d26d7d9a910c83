"""Names that are a tap's, except for a wrapper's prefix or for what the MoE is called."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

from kimi_ref.parity.dumps.dump import Dump
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS

# Modules that only wrap the model: the releases' own, TensorRT-LLM's, DDP's and torch.compile's.
# Any other prefix may belong to another network, such as a draft model.
_WRAPPERS = re.compile(r"^((language_model|model|llm|module|_orig_mod)\.)*")
_MOE = re.compile(r"^(layers\.\d+)\.block_sparse_moe\b")


def _core(name: str) -> str:
    """What all the spellings of one tap share."""
    return _MOE.sub(r"\1.mlp", _WRAPPERS.sub("", name))


def with_inferred_names(dump: Dump, known: Collection[str]) -> Dump:
    """Rename what can only mean one of the `known` taps. `Dump.spelling` keeps the dump's names.

    A name stays as it is if it fits several taps, or if another name fits the same tap.
    """
    taps, by_core = set(known), defaultdict(list)
    for tap in taps:
        by_core[_core(tap)].append(tap)
    # In a dump of the tower alone, a bare `layers.0` is not the decoder's.
    prefix = "vision_tower." if "patch_embed" in dump else ""
    inferred = {}
    for name in dump.keys() - taps - INPUTS.keys() - ALIASES.keys():
        bare = not _WRAPPERS.match(name)[0]  # type: ignore[index]
        fits = by_core.get(_core(prefix + name if bare else name), [])
        if len(fits) == 1 and fits[0] not in dump:
            inferred[name] = fits[0]
    claims = Counter(inferred.values())
    renamed = {name: tap for name, tap in inferred.items() if claims[tap] == 1}
    entries = {renamed.get(name, name): entry for name, entry in dump.entries.items()}
    return Dump(dump.where, entries, dump.notes)
