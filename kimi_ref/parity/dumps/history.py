"""What the cache held at each call of a run, by the calls' own lengths, masks and positions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import HEAD_TAP, Entries
from kimi_ref.parity.dumps.traffic import NO_ROW, Segment


class History(NamedTuple):
    """Each list has an entry for each call."""

    masks: list[Tensor]  # [B, t] of the call's own tokens
    positions: list[Tensor]  # [B, t] as given, or else by default
    segments: list[list[Segment]]
    by_default: bool  # no call gave a position other than the count of earlier tokens
    rolls_back: bool  # some call drops tokens from the cache, as after rejected drafts
    contradiction: str | None  # of a mask with the calls before it


def _given(entries: Entries, name: str) -> Tensor | None:
    return torch.atleast_2d(entries[name].read().cpu()).long() if name in entries else None


def _split_mask(mask: Tensor, cached: int, new: int) -> tuple[Tensor, Tensor]:
    """Its columns for the cached tokens and for the new. A static cache's has spare ones."""
    if mask.shape[1] > cached + new and cached and not mask[:, cached + new :].any():
        mask = mask[:, : cached + new]
    return mask[:, :-new], mask[:, -new:]


def follow_calls(
    passes: Sequence[Entries], batch: int, lengths: Sequence[int], cached: Sequence[int | None]
) -> History:
    """`cached` is the length of the cache that each call was handed, where that is known."""
    held = torch.zeros(batch, 0, dtype=torch.bool)  # which of the cache's slots hold tokens
    held_at = held.long()  # and at which positions
    # Inserted media make the cache longer than the ids, by a number that only the model knows.
    has_media = any("pixel_values" in entries for entries in passes)
    masks, positions, segments = [], [], []
    by_default, rolls_back, contradiction = True, False, None
    for number, (entries, new, count) in enumerate(zip(passes, lengths, cached, strict=True)):
        before, given = held.sum(1), _given(entries, "position_ids")
        given = given[:, -new:] if given is not None and number else given
        if given is not None and given.shape not in ((batch, new), (1, new)):
            given, by_default = None, False
        held, held_at = held[:, :count], held_at[:, :count]
        whole = _given(entries, "attention_mask")
        whole = torch.ones(batch, new).long() if whole is None else whole
        old, mask = _split_mask(whole, held.shape[1], new)
        if mask.shape != (batch, new):
            raise InputError(f"attention_mask: expected shape {[batch, new]} in its pass")
        real, old = mask != 0, old != 0
        if given is not None:
            first = given.expand_as(real).gather(1, real.long().argmax(1, keepdim=True))
            kept = held & ((held_at < first) | ~real.any(1, keepdim=True))
            # Positions that step back drop tokens, if the cache is hidden or the mask agrees.
            held = kept if count is None or torch.equal(old, kept) else held
        if count is None and (held.sum(1) < before).any() and old.shape != held.shape:
            slots = int((held * torch.arange(1, held.shape[1] + 1)).max())
            held, held_at = held[:, :slots], held_at[:, :slots]
        if old.numel() and not contradiction:
            contradiction = _mask_against_cache(old, held, number, has_media)
        starts = held.sum(1)
        default = starts[:, None] + real.cumsum(1) - 1
        at = default.clamp(min=0) if given is None else given.expand_as(real)
        by_default &= torch.equal(at[real], default[real])
        rolls_back |= bool((starts < before).any())
        rows = enumerate(zip(starts.tolist(), real.sum(1).tolist(), strict=True))
        segments.append([Segment(row, start, length) for row, (start, length) in rows if length])
        masks.append(mask)
        positions.append(at)
        held, held_at = torch.cat([held, real], 1), torch.cat([held_at, at], 1)
    return History(masks, positions, segments, by_default, rolls_back, contradiction)


def _mask_against_cache(old: Tensor, held: Tensor, call: int, has_media: bool) -> str | None:
    if old.shape != held.shape:
        said = f"call {call} has a mask for {old.shape[1]} cached tokens"
        return None if has_media else f"{said}, but the cache holds {held.shape[1]}"
    for row, slot in (old != held).nonzero()[:1].tolist():
        now, then = ("padding", "a token") if held[row, slot] else ("a token", "padding")
        return f"call {call} takes slot {slot} of row {row} for {now}, which was cached as {then}"
    return None


def _greedy_token(traffic: Entries, row: int) -> int | None:
    heads = (name for name in traffic if HEAD_TAP.fullmatch(name) and not name.endswith(".input"))
    if (head := next(heads, None)) is None:
        return None
    places = (traffic["logit_positions"].read() == row).nonzero()
    return int(traffic[head].read()[int(places[0])].float().argmax()) if len(places) else None


def overwritten_token(traffic: Entries, passes: Sequence[Sequence[Segment]]) -> str | None:
    """A decode step that is stuck or one short reads as a rejected draft, where there was none.

    So a lone token may replace one that was decoded alone, or was in the prompt, only if it is
    the same token, or the one that the model chose for that place.
    """
    ids = traffic["input_ids"].read().tolist() if "input_ids" in traffic else None
    previous, row = traffic["previous_rows"].read().tolist(), 0
    paths: dict[object, list[int]] = {}
    had_drafts: dict[object, bool] = {}
    for call, segments in enumerate(passes):
        for request, start, length, *_ in segments:
            path = paths.setdefault(request, [])
            if start < len(path) and length == 1 and not had_drafts[request]:
                chosen = None if previous[row] == NO_ROW else _greedy_token(traffic, previous[row])
                if ids is None or ids[row] not in (ids[path[start]], chosen):
                    return (
                        f"call {call} puts a new token at position {start} of {len(path)}, over "
                        "one that was no draft"
                    )
            had_drafts[request] = bool(path) and length > 1
            path[start:] = range(row, row := row + length)
    return None
