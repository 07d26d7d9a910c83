"""Forward passes, a prefill and then decode steps, joined into one trace."""

import re
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit
from kimi_ref.parity.dumps.entry import (
    Entries,
    Entry,
    SetAside,
    concatenated,
    is_media,
    put,
)

ONE_REQUEST = "a trace in steps holds one request, from its first token"
HEAD_TAP = re.compile(r"logits|language_model|(language_model\.)?lm_head(\.input)?")


class Steps(NamedTuple):
    batch: int
    lengths: list[int]  # the prefill's may be counted before media was inserted
    flat: bool  # an engine's [tokens], with no batch axis


def join_calls(calls: Mapping[str, list[Entry]], set_aside: SetAside) -> Entries:
    """One pass's entries. A module that ran once for each item gives its rows in order."""
    entries: Entries = {}
    for name, pieces in calls.items():
        try:
            entries[name] = concatenated(pieces, 0)
        except InputError:
            set_aside[pieces[0].spelling] = f"its {len(pieces)} calls in one pass do not join"
    return entries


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
                raise InputError(f"{name}: the batch changes size between passes; {ONE_REQUEST}")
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


def _packing(positions: list[Entry | None], steps: Steps) -> Tensor | None:
    """Engines lay requests end to end, and each one's positions start again from 0."""
    if not steps.flat or not positions[0]:
        return None
    first = positions[0].read().cpu().flatten()[: steps.lengths[0]]
    if len(positions) > 1 or first[:1].tolist() != [0]:
        raise InputError(
            f"positions: do not count up from 0, but {ONE_REQUEST}. Turn off prefix caching and "
            "warm-up, and send one prompt, or several with one new token each"
        )
    starts = (first == 0).nonzero().flatten()
    return F.pad(starts, (0, 1), value=len(first)) if len(starts) > 1 else None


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


def join_passes(passes: list[Entries], set_aside: SetAside) -> Entries:
    """Join the taps, and work out the inputs that say how the backend ran."""
    if (steps := _steps(passes)) is None:
        if len(passes) > 1 and not all(is_media(name) for entries in passes for name in entries):
            raise InputError("input_ids: every forward pass needs them, or every one inputs_embeds")
        return _join_taps(passes, None, set_aside)
    derived: dict[str, Tensor | None] = {}
    positions = [entries.get("position_ids") for entries in passes]
    mask, packing = _mask(passes, steps), None
    if _are_default(positions, mask, steps):
        derived["position_ids"] = None  # they say nothing, and would not count inserted media
    elif not any("cu_seqlens" in entries for entries in passes):
        derived["cu_seqlens"] = packing = _packing(positions, steps)
    if len(passes) > 1:
        if any("cu_seqlens" in entries for entries in passes):
            raise InputError(f"cu_seqlens: the sequences are packed, but {ONE_REQUEST}")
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
