"""Forward passes, a prefill and then decode steps, joined into one trace."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit
from kimi_ref.parity.dumps.entry import (
    HEAD_TAP,
    Entries,
    Entry,
    SetAside,
    concatenated,
    is_media,
    join_calls,
    put,
)
from kimi_ref.parity.dumps.history import History, follow_calls, overwritten_token
from kimi_ref.parity.dumps.inputs import PACKING
from kimi_ref.parity.dumps.metadata import Notes
from kimi_ref.parity.dumps.passes import join_traffic
from kimi_ref.parity.dumps.traffic import ASK, Segment, segments_from_positions


class Steps(NamedTuple):
    batch: int
    lengths: list[int]  # the prefill's may be counted before media was inserted
    flat: bool  # an engine's [tokens], with no batch axis


def _steps(passes: list[Entries]) -> Steps | None:
    starts = [name for name in passes[0] if name.endswith(".input") and not is_media(name)]
    for name in ("input_ids", "inputs_embeds", *starts[:1]):
        if all(name in entries for entries in passes):
            shapes = [
                entries[name].shape[: None if name == "input_ids" else -1] for entries in passes
            ]
            if not all(len(shape) in (1, 2) and min(shape) for shape in shapes):
                raise InputError(f"{name}: expected [batch, tokens] or [tokens] in every pass")
            batches, lengths = zip(*((1, *shape)[-2:] for shape in shapes), strict=True)
            if len(set(batches)) > 1:
                raise InputError(f"{name}: the batch changes size between passes; {ASK}")
            check_limit(name, batches[0] * sum(lengths), "tokens")
            return Steps(batches[0], list(lengths), len(shapes[0]) == 1)
    return None


def _rows(entry: Entry) -> Tensor:
    return torch.atleast_2d(entry.read().cpu())


def _flat_segments(positions: list[Entry | None], steps: Steps) -> list[list[Segment]]:
    if not all(positions):
        raise InputError("positions: every forward pass needs them, or none")
    pairs = zip(filter(None, positions), steps.lengths, strict=True)
    return segments_from_positions([x.read().flatten()[:length].tolist() for x, length in pairs])


def _packing(positions: Entry, length: int) -> Tensor | None:
    """Engines lay requests end to end, and each one's positions start again from 0."""
    starts = (positions.read().cpu().flatten()[:length] == 0).nonzero().flatten()
    return F.pad(starts, (0, 1), value=length) if len(starts) > 1 else None


def _inferred_traffic(passes: list[Entries], found: list[list[Segment]], notes: Notes) -> Entries:
    joined = join_traffic(passes, found, notes.set_aside)
    if overwritten := overwritten_token(joined, found):
        notes.contradictions["position_ids"] = overwritten
    return joined


def _positions_of_steps(prefill: Entries, history: History) -> Tensor:
    """Only the model knows how many tokens media add, so such a prefill gets no default here."""
    first, *later = history.positions
    if "position_ids" in prefill:
        return torch.cat([_rows(prefill["position_ids"]).long().expand(len(first), -1), *later], 1)
    return torch.cat(later if "pixel_values" in prefill else history.positions, 1)


def _logit_positions(passes: list[Entries], steps: Steps, packing: Tensor | None) -> Tensor | None:
    """Counted back from the end, which media cannot move. A pass keeps its last tokens' logits."""
    pieces, later, complete = [], sum(steps.lengths), True
    for n, (entries, length) in enumerate(zip(passes, steps.lengths, strict=True)):
        later -= length
        head = next((entry for name, entry in entries.items() if HEAD_TAP.fullmatch(name)), None)
        if head is None:
            return None
        kept = torch.Size(head.shape[:-1]).numel() // steps.batch
        if "logit_positions" in entries:
            given = _rows(entries["logit_positions"]).long()
            positions = torch.where(given < 0, given - later, given - (length + later if n else 0))
        elif packing is not None and kept == len(packing) - 1:
            positions = packing[None, 1:] - 1
        else:
            positions = torch.arange(-kept, 0)[None] - later
        complete &= kept >= length and "logit_positions" not in entries
        pieces.append(positions.expand(steps.batch, -1))
    return None if complete else torch.cat(pieces, 1)


def _last_tokens(x: Tensor, count: int) -> Tensor:
    """[B, ..., T, width] -> [B, count, width]; a count of 0 keeps all."""
    return x.flatten(1, -2)[:, -count:]


def _along_tokens(name: str, pieces: list[Entry], steps: Steps) -> Entry:
    batch, lengths = steps.batch, steps.lengths
    if name.endswith("indexer.topk_idx"):  # a short prompt has fewer keys than may be kept
        width = max(piece.shape[-1] for piece in pieces)
        pieces = [p.then(lambda x: F.pad(x, (0, width - x.shape[-1]), value=-1)) for p in pieces]
    least = 2 if name in ("input_ids", "position_ids") else 3
    if all(len(p.shape) >= least and p.shape[0] in (1, batch) for p in pieces) and not (
        steps.flat and set(lengths) == {1} and least == 3
    ):
        if name.endswith(("kv_b_proj", "kv_b_proj.input")):  # it sees the cached tokens again
            fresh = zip(pieces, [0, *lengths[1:]], strict=True)
            pieces = [piece.then(partial(_last_tokens, count=count)) for piece, count in fresh]
        return concatenated([p.then(lambda x: x.expand(batch, *x.shape[1:])) for p in pieces], 1)
    if not all(piece.shape and piece.shape[0] and piece.shape[0] % batch == 0 for piece in pieces):
        raise InputError(f"{name}: its rows are not tokens")
    by_row = [piece.then(lambda x: x.unflatten(0, (batch, -1))) for piece in pieces]
    return concatenated(by_row, 1).then(lambda x: x.flatten(0, 1))


def join_steps(name: str, pieces: list[Tensor], batch: int, lengths: list[int]) -> Tensor:
    """One tap's value in each step, [batch, tokens, ...], as its value in the whole run."""
    if len(pieces) == 1:
        return pieces[0]
    entries = [Entry.of(name, piece) for piece in pieces]
    return _along_tokens(name, entries, Steps(batch, lengths, flat=False)).read()


def _join_taps(passes: list[Entries], steps: Steps | None, set_aside: SetAside) -> Entries:
    joined: Entries = {}
    for name in dict.fromkeys(name for entries in passes for name in entries):
        pieces = [entries[name] for entries in passes if name in entries]
        if is_media(name) or steps is None:
            joined |= join_calls({name: pieces}, set_aside)
        elif len(passes) == 1 or (".cache." in name and name in passes[-1]):
            joined[name] = pieces[-1]
        elif len(pieces) < len(passes):
            set_aside[pieces[0].spelling] = f"in only {len(pieces)} of {len(passes)} passes"
        else:
            try:
                joined[name] = _along_tokens(name, pieces, steps)
            except InputError:
                set_aside[pieces[0].spelling] = "its passes do not join along the tokens"
    return joined


def join_passes(
    passes: list[Entries],
    notes: Notes,
    segments: Sequence[Sequence[Segment]] | None = None,
    cached: Sequence[int | None] | None = None,
) -> Entries:
    """Join the taps, and work out the inputs that say how the backend ran.

    Args:
        segments: each pass's requests, from the engine's batch metadata.
        cached: the length of the cache that each pass was handed, where that is known.
    """
    set_aside = notes.set_aside
    if segments is not None:
        return join_traffic(passes, segments, set_aside)
    if (steps := _steps(passes)) is None:
        if len(passes) > 1 and not all(is_media(name) for entries in passes for name in entries):
            raise InputError("input_ids: every forward pass needs them, or every one inputs_embeds")
        return _join_taps(passes, None, set_aside)
    if len(passes) > 1 and (packing_names := [n for n in PACKING if any(n in x for x in passes)]):
        raise InputError(f"{packing_names[0]}: the sequences are packed in several passes; {ASK}")
    derived: dict[str, Tensor | None] = {}
    positions, packing = [entries.get("position_ids") for entries in passes], None
    history = follow_calls(passes, steps.batch, steps.lengths, cached or [None] * len(passes))
    if steps.flat and (history.rolls_back or not history.by_default) and positions[0]:
        if len(passes) > 1 or positions[0].read().flatten()[0] != 0:
            return _inferred_traffic(passes, _flat_segments(positions, steps), notes)
        if not passes[0].keys() & PACKING:
            derived["cu_seqlens"] = packing = _packing(positions[0], steps.lengths[0])
    elif history.contradiction:
        notes.contradictions["attention_mask"] = history.contradiction
    if history.rolls_back:
        masks = ({"attention_mask": Entry.of("attention_mask", x)} for x in history.masks)
        passes = [entries | mask for entries, mask in zip(passes, masks, strict=True)]
        joined = _inferred_traffic(passes, history.segments, notes)
        if not history.by_default:
            given = [
                at[mask != 0] for at, mask in zip(history.positions, history.masks, strict=True)
            ]
            joined["position_ids"] = Entry.of("position_ids", torch.cat(given))
        return joined
    if history.by_default:
        derived["position_ids"] = None  # they say nothing, and would not count inserted media
    if len(passes) > 1:
        derived["step_lengths"] = torch.tensor(steps.lengths)
        derived["attention_mask"] = None if (mask := torch.cat(history.masks, 1)).all() else mask
        if not history.by_default:
            derived["position_ids"] = _positions_of_steps(passes[0], history)
    if (kept := _logit_positions(passes, steps, packing)) is not None:
        derived["logit_positions"] = kept
    taps = [{name: e for name, e in entries.items() if name not in derived} for entries in passes]
    joined = _join_taps(taps, steps, set_aside)
    for name, value in derived.items():
        if value is not None:
            put(joined, name, Entry.of(name, value))
    return joined
