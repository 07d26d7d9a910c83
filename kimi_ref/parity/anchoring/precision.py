"""The precision that a backend ran in: declared, or what most of its computed taps show."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from kimi_ref.errors import InputError
from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.arithmetic.declarations import DECLARATIONS
from kimi_ref.parity.arithmetic.twins import Arithmetic
from kimi_ref.parity.dtypes import NARROWEST_FIRST, narrowest, parse_dtype
from kimi_ref.parity.run.taps import Tap

Precision = str | torch.dtype | Mapping[str, str | torch.dtype] | None
HALVES = ("vision", "text")
VOTERS = 48  # taps that are read in each half; the rest of a large dump would say the same

Votes = Mapping[Tap, torch.dtype]


def held_in(dump: AlignedDump, tap: Tap) -> torch.dtype | None:
    """Dumps are often upcast, so this goes by the values, not by the type that stores them."""
    return narrowest(dump.value(tap)[dump.frame(tap).held])


def _votes(dump: AlignedDump, taps: Sequence[Tap]) -> Votes:
    return {tap: dtype for tap in taps[:VOTERS] if (dtype := held_in(dump, tap))}


def _votes_of(dump: AlignedDump, half: str) -> Votes:
    # Embeddings are copies of bfloat16 weights in any precision, and inputs may be anything.
    taps = [t for t in dump.graph.taps.values() if dump.graph.units[t.unit].half == half]
    outputs = [tap for tap in taps if tap.kind == "output" and tap.rows != "ids"]
    return _votes(dump, outputs + [tap for tap in taps if tap.kind == "weights" and outputs])


def _middle(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """The narrowest type that holds at least half of them."""
    return sorted(dtypes, key=NARROWEST_FIRST.index)[(len(dtypes) - 1) // 2]


def _elected(dump: AlignedDump, votes: Votes) -> torch.dtype | None:
    """None if the taps disagree in a way that either precision would explain."""
    # A 16-bit engine may keep its stream, its logits and its routing weights in float32, so it
    # says little that those are wide.
    ends = {unit.output for unit in dump.graph.units if unit.kind in ("block", "layer")}
    stream = [dtype for tap, dtype in votes.items() if tap.name in ends]
    others = {
        tap: dtype
        for tap, dtype in votes.items()
        if tap.name not in ends
        and (dtype.itemsize == 2 or (tap.rows != "logits" and tap.kind != "weights"))
    }
    wide_stream = len(stream) > 1 and all(dtype.itemsize > 2 for dtype in stream)
    counted = [*others.values(), *([] if wide_stream and others else stream)]
    elected = _middle(counted or list(votes.values()))
    if branches := [dtype for tap, dtype in others.items() if tap.is_branch]:
        elected = min(elected, _middle(branches), key=NARROWEST_FIRST.index)
    alone = elected.itemsize == 2 and sum(dtype.itemsize == 2 for dtype in votes.values()) == 1
    return None if alone and len(votes) > 2 else elected


def _last_computed_input(dump: AlignedDump) -> torch.dtype | None:
    """For dumps from pre-hooks. Where judging starts from a tap, the user may have made that up,
    in a narrower type than the backend's."""
    first = next(unit.paths[0] for unit in dump.graph.units if unit.kind == "layer")
    embeddings = (first, f"{first}.input_layernorm")
    taps = [t for t in dump.graph.taps.values() if t.kind == "input" and t.module not in embeddings]
    dtype = held_in(dump, taps[-1]) if taps else None
    starts_from_a_tap = dump.incomplete or not dump.graph.part.whole
    return None if dtype and dtype.itemsize == 2 and starts_from_a_tap else dtype


def _without_outputs(dump: AlignedDump) -> torch.dtype | None:
    """Routing weights and KDA's state are float32 in every precision, and so show nothing."""
    others = [tap for tap in dump.graph.taps.values() if tap.kind in ("cache", "weights")]
    shown = [dtype for dtype in _votes(dump, others).values() if dtype != torch.float32]
    shown += filter(None, [_last_computed_input(dump)])
    return min(shown, key=NARROWEST_FIRST.index, default=None)


def backend_precision(dump: AlignedDump, declared: Precision) -> dict[str, torch.dtype | None]:
    """The precision of each half of the model; None where the dump does not show it."""
    if not isinstance(declared, Mapping):
        declared = {} if declared is None else dict.fromkeys(HALVES, declared)
    if unknown := declared.keys() - set(HALVES):
        raise InputError(f"precision: {min(unknown)!r} is neither 'vision' nor 'text'")
    found: dict[str, torch.dtype | None] = {half: parse_dtype(x) for half, x in declared.items()}
    only_upcast = set()
    for half in (half for half in HALVES if half not in found):
        if votes := _votes_of(dump, half):
            found[half] = _elected(dump, votes)
            if all(tap.rows == "logits" or tap.kind == "weights" for tap in votes):
                only_upcast.add(half)
    if not found:
        return dict.fromkeys(HALVES, _without_outputs(dump))
    # A half that shows nothing, or only logits that may have been upcast, follows the other.
    if "text" in only_upcast and (vision := found.get("vision")) and (text := found["text"]):
        found["text"] = text if text.itemsize == 2 else min(text, vision, key=NARROWEST_FIRST.index)
    return {half: found.get(half, next(iter(found.values()))) for half in HALVES}


def declaring(dump: AlignedDump, arithmetic: Arithmetic, names: Iterable[str]) -> Arithmetic:
    """With more declarations. One that implies 16 bits gets float16 if a tap shows that."""
    declared, dtypes = tuple(dict.fromkeys([*arithmetic.declared, *names])), dict(arithmetic.dtypes)
    if any(DECLARATIONS[name].in_16_bits for name in declared):
        for half in (half for half in HALVES if dtypes[half].itemsize > 2):
            shown = torch.float16 in _votes_of(dump, half).values()
            dtypes[half] = torch.float16 if shown else torch.bfloat16
    return Arithmetic(dtypes, declared)


def recorded_declarations(dump: AlignedDump) -> tuple[str, ...]:
    """Autocast, if the recorder saw it on. A port may still have switched it off further in, and
    then attention, which ends in a matrix product, gives float32."""
    ends = [tap for tap in dump.graph.taps.values() if tap.name.endswith((".self_attn", ".wo"))]
    votes = _votes(dump, ends).values() if dump.source.declared else ()
    return () if votes and all(dtype.itemsize > 2 for dtype in votes) else dump.source.declared
