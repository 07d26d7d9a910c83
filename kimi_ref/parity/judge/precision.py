"""The precision that a backend ran in: declared, or read off its taps."""

from collections.abc import Mapping

import torch

from kimi_ref.errors import InputError
from kimi_ref.parity.dtypes import NARROWEST_FIRST, narrowest, parse_dtype
from kimi_ref.parity.judge.evidence import Evidence
from kimi_ref.parity.taps.table import Tap

Precision = str | torch.dtype | Mapping[str, str | torch.dtype] | None
HALVES = ("vision", "text")


def _is_computed(tap: Tap) -> bool:
    """Embeddings are copies of bfloat16 weights in any precision, and inputs may be anything."""
    return tap.rows != "ids" and tap.kind == "output"


def _held_in(evidence: Evidence, tap: Tap) -> torch.dtype | None:
    return narrowest(evidence.value(tap)[evidence.frame(tap).held])


def _last_computed_input(evidence: Evidence) -> torch.dtype | None:
    """For dumps from pre-hooks. Where judging starts from a tap, the user may have made that up,
    in a narrower type than the backend's."""
    first = next(unit.paths[0] for unit in evidence.units if unit.kind == "layer")
    embeddings = (first, f"{first}.input_layernorm")
    taps = [t for t in evidence.taps.values() if t.kind == "input" and t.module not in embeddings]
    dtype = _held_in(evidence, taps[-1]) if taps else None
    starts_from_a_tap = evidence.incomplete or not evidence.part.whole
    return None if dtype and dtype.itemsize == 2 and starts_from_a_tap else dtype


def backend_precision(evidence: Evidence, declared: Precision) -> dict[str, torch.dtype] | None:
    """The precision of each half of the model. Engines upcast some taps, so the narrowest wins.

    None if the dump holds only what is alike in every precision, such as a router's taps.
    """
    if not isinstance(declared, Mapping):
        declared = {} if declared is None else dict.fromkeys(HALVES, declared)
    if unknown := declared.keys() - set(HALVES):
        raise InputError(f"precision: {min(unknown)!r} is neither 'vision' nor 'text'")
    found: dict[str, list[torch.dtype]] = {half: [] for half in HALVES}
    upcast: list[torch.dtype] = []  # from taps that 16-bit engines often compute in float32
    for tap in evidence.taps.values():
        half = evidence.units[tap.unit].half
        if half in declared or torch.bfloat16 in found[half]:
            continue
        if tap.kind == "cache":
            if not found[half] and (dtype := _held_in(evidence, tap)):
                upcast.append(dtype)
        elif (_is_computed(tap) or tap.kind == "weights") and (dtype := _held_in(evidence, tap)):
            often_upcast = tap.rows == "logits" or tap.kind == "weights"
            (upcast if often_upcast and dtype.itemsize > 2 else found[half]).append(dtype)
    given = {half: parse_dtype(dtype) for half, dtype in declared.items()}
    anywhere = [*found["vision"], *found["text"], *upcast, *given.values()]
    if not given and not any(map(_is_computed, evidence.taps.values())):
        if dtype := _last_computed_input(evidence):
            anywhere.append(dtype)
        elif set(anywhere) <= {torch.float32}:
            return None
    return {
        half: given.get(half)
        or min(found[half] or anywhere, key=NARROWEST_FIRST.index, default=torch.float32)
        for half in HALVES
    }
