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


def _mask(passes: list[Entries], steps: Steps) -> Tensor:
    """Each pass's mask may cover the cached tokens again."""
    pieces = []
    for entries, length in zip(passes, steps.lengths, strict=True):
        piece = torch.ones(steps.batch, length, dtype=torch.long)
        if "attention_mask" in entries:
            if (given := _rows(entries["attention_mask"])[:, -length:]).shape != piece.shape:
                raise InputError(f"attention_mask: expected shape {list(piece.shape)} in its pass")
            piece = given.long()
        pieces.append(piece)
    return torch.cat(pieces, 1)


def _are_default(positions: list[Entry | None], mask: Tensor, steps: Steps) -> bool:
    for entry, real, count in zip(
        positions, mask.split(steps.lengths, 1), mask.cumsum(1).split(steps.lengths, 1), strict=True
    ):
        if entry and (given := _rows(entry)).shape not in (real.shape, real[:1].shape):
            return False
        if entry and ((given != count - 1) & (real != 0)).any():
            return False
    return True


def _flat_segments(positions: list[Entry | None], steps: Steps) -> list[list[Segment]]:
    if not all(positions):
        raise InputError("positions: every forward pass needs them, or none")
    pairs = zip(filter(None, positions), steps.lengths, strict=True)
    return segments_from_positions([x.read().flatten()[:length].tolist() for x, length in pairs])


def _packing(positions: Entry, length: int) -> Tensor | None:
    """Engines lay requests end to end, and each one's positions start again from 0."""
    starts = (positions.read().cpu().flatten()[:length] == 0).nonzero().flatten()
    return F.pad(starts, (0, 1), value=length) if len(starts) > 1 else None


def _rolled_back(
    passes: list[Entries], steps: Steps, cached: Sequence[int | None]
) -> list[list[Segment]] | None:
    """A batch's requests, if some pass drops tokens from the cache, as after rejected drafts.

    The length of a pass's cache says so. Where that is unknown, its positions do.
    """
    masks = _mask(passes, steps).split(steps.lengths, 1)
    held, found, dropped = masks[0][:, :0], [], False  # the mask of what is in the cache
    for number, (entries, mask, count) in enumerate(zip(passes, masks, cached, strict=True)):
        starts = held[:, :count].sum(1)
        if count is None and number and (given := entries.get("position_ids")):
            positions = _rows(given)[:, -mask.shape[1] :].expand_as(mask)
            starts = starts.minimum(positions.gather(1, mask.argmax(1, keepdim=True))[:, 0])
            starts = starts.where(mask.any(1), held.sum(1))
        dropped |= bool((starts < held.sum(1)).any())
        held = held[:, :count] * (held[:, :count].cumsum(1) <= starts[:, None])
        held = torch.cat([held, mask], dim=1)
        rows = enumerate(zip(starts.tolist(), mask.sum(1).tolist(), strict=True))
        found.append([Segment(row, start, length) for row, (start, length) in rows if length])
    return found if dropped else None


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
    derived: dict[str, Tensor | None] = {}
    positions = [entries.get("position_ids") for entries in passes]
    mask, packing = _mask(passes, steps), None
    if not steps.flat and (found := _rolled_back(passes, steps, cached or [None] * len(passes))):
        return join_traffic(passes, found, set_aside)
    if _are_default(positions, mask, steps):
        derived["position_ids"] = None  # they say nothing, and would not count inserted media
    elif steps.flat and positions[0] and not any("cu_seqlens" in entries for entries in passes):
        if len(passes) > 1 or positions[0].read().flatten()[0] != 0:
            return join_traffic(passes, _flat_segments(positions, steps), set_aside)
        derived["cu_seqlens"] = packing = _packing(positions[0], steps.lengths[0])
    if len(passes) > 1:
        if any("cu_seqlens" in entries for entries in passes):
            raise InputError(f"cu_seqlens: the sequences are packed in several passes; {ASK}")
        derived["step_lengths"] = torch.tensor(steps.lengths)
        derived["attention_mask"] = None if mask.all() else mask
    if (kept := _logit_positions(passes, steps, packing)) is not None:
        derived["logit_positions"] = kept
    taps = [{name: e for name, e in entries.items() if name not in derived} for entries in passes]
    joined = _join_taps(taps, steps, set_aside)
    for name, value in derived.items():
        if value is not None:
            put(joined, name, Entry.of(name, value))
    return joined
