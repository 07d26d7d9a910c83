"""Forward passes of serving traffic, laid end to end as one row of tokens."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from operator import mul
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
)
from kimi_ref.parity.dumps.nodes import RECEIVED_IDS
from kimi_ref.parity.dumps.traffic import (
    RECEIVED,
    Segment,
    check_segments,
    link_rows,
    number_requests,
)

_DESCRIBED = ("input_ids", "attention_mask", "position_ids", "cu_seqlens", "logit_positions")


class _Pass(NamedTuple):
    entries: Entries
    segments: Sequence[Segment]
    shape: tuple[int, int]  # batch and tokens, padding included
    kept: Tensor  # which of those rows the segments have

    def rows_of(self, entry: Entry) -> Entry:
        """A tap as [the segments' rows, width]."""
        edges, (batch, tokens) = {1, *accumulate(entry.shape, mul)}, self.shape
        if len(entry.shape) > 2 and entry.shape[0] == batch and entry.spelling.endswith(_RESEEN):
            entry, edges = entry.then(lambda x: x.flatten(1, -2)[:, -tokens:]), {batch * tokens}
        if batch * tokens in edges:
            return entry.then(lambda x: x.reshape(batch * tokens, -1)[self.kept.to(x.device)])
        if len(self.kept) in edges:
            return entry.then(lambda x: x.reshape(len(self.kept), -1))
        raise InputError(f"{entry.spelling}: its rows are not tokens")

    def logit_rows(self, head: Entry) -> tuple[Tensor, Tensor]:
        """Which of the head's rows are not padding, and for each, its place among `kept`."""
        (batch, tokens), count = self.shape, math.prod(head.shape[:-1])
        grid = torch.arange(batch * tokens).view(batch, tokens)
        if "logit_positions" in self.entries:
            given = torch.atleast_2d(self.entries["logit_positions"].read().cpu().long())
            if given.numel() and not -tokens <= given.min() <= given.max() < tokens:
                raise InputError(f"logit_positions: out of range for a pass of {tokens} tokens")
            rows = grid.gather(1, given.expand(batch, -1) % tokens).flatten()
        elif all(s.logits is not None for s in self.segments):
            own = zip(
                self.kept.split([s.length for s in self.segments]), self.segments, strict=True
            )
            rows = torch.cat([kept[len(kept) - (s.logits or 0) :] for kept, s in own])
        elif count == len(self.segments) and batch == 1:
            rows = self.kept[torch.tensor([s.length for s in self.segments]).cumsum(0) - 1]
        elif count == len(self.kept):
            rows = self.kept
        elif count == batch * tokens or (count % batch == 0 and len(self.segments) == batch):
            rows = grid[:, tokens - count // batch :].flatten()
        else:
            rows = grid.flatten()[:0]
        if len(rows) != count:
            raise InputError(
                f"logit_positions: must say which {count} of a pass's {len(self.kept)} rows have "
                "logits"
            )
        real = torch.isin(rows, self.kept)
        return real.nonzero().flatten(), torch.searchsorted(self.kept, rows[real])


_RESEEN = ("kv_b_proj", "kv_b_proj.input")  # they see the cached tokens again


def _described(entries: Entries, segments: Sequence[Segment], number: int) -> _Pass:
    check_segments(segments, number)
    count = sum(segment.length for segment in segments)
    shapes = [entries[n].shape for n in ("input_ids", "position_ids") if n in entries]
    shapes[1:1] = [entries["inputs_embeds"].shape[:-1]] if "inputs_embeds" in entries else []
    batch, tokens = (1, 1, *(shapes[0] if shapes else (count,)))[-2:]
    real = torch.ones(batch, tokens, dtype=torch.bool)
    if "attention_mask" in entries:
        real &= torch.atleast_2d(entries["attention_mask"].read().cpu())[:, -tokens:].bool()
    if count > real.sum():
        raise InputError(
            f"traffic: pass {number} is said to have {count} rows, but it ran {int(real.sum())}"
        )
    return _Pass(entries, segments, (batch, tokens), real.flatten().nonzero().flatten()[:count])


def _ids(passes: Sequence[_Pass]) -> Tensor | None:
    """What each request asked for, if that is known. Else what the model was handed."""
    pieces = []
    for one in passes:
        if all(segment.tokens is not None for segment in one.segments):
            own = [s.tokens[s.start : s.start + s.length] for s in one.segments]  # type: ignore[index]
            pieces += [torch.as_tensor(tokens).cpu() for tokens in own]
        elif "input_ids" in one.entries:
            pieces.append(one.rows_of(one.entries["input_ids"]).read().cpu().flatten())
        else:
            return None
    return torch.cat([piece.long() for piece in pieces])


def _tap(name: str, passes: Sequence[_Pass]) -> Entry:
    pieces = [one.rows_of(one.entries[name]) for one in passes]
    if name.endswith("indexer.topk_idx"):  # a short prompt has fewer keys than may be kept
        width = max(piece.shape[-1] for piece in pieces)
        pieces = [p.then(lambda x: F.pad(x, (0, width - x.shape[-1]), value=-1)) for p in pieces]
    return concatenated(pieces, 0)


def _head_rows(rows: Tensor, x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])[rows.to(x.device)]


def _head(passes: Sequence[_Pass], set_aside: SetAside) -> Entries:
    """A pass that only fills the cache has no logits."""
    pieces: dict[str, list[Entry]] = {}
    places, first = [], 0
    for one in passes:
        heads = {name: entry for name, entry in one.entries.items() if HEAD_TAP.fullmatch(name)}
        if heads:
            rows, place = one.logit_rows(next(iter(heads.values())))
            places.append(first + place)
            for name, entry in heads.items():
                pieces.setdefault(name, []).append(entry.then(partial(_head_rows, rows)))
        first += len(one.kept)
    for name in [name for name, found in pieces.items() if len(found) < len(places)]:
        set_aside[pieces.pop(name)[0].spelling] = "missing from some passes that have logits"
    if not pieces or not len(kept := torch.cat(places)):
        return {}
    return {"logit_positions": Entry.of("logit_positions", kept), **join_calls(pieces, set_aside)}


def join_traffic(
    entries: Sequence[Entries], segments: Sequence[Sequence[Segment]], set_aside: SetAside
) -> Entries:
    """One trace of all the passes. The requests say each row's position, whatever was fed in."""
    if len(segments) != len(entries) or not all(segments):
        raise InputError(
            f"traffic: expected at least one request for each of {len(entries)} passes"
        )
    lengths = [sum(segment.length for segment in found) for found in segments]
    check_limit("traffic", sum(lengths), "tokens")
    passes = [_described(*pair, n) for n, pair in enumerate(zip(entries, segments, strict=True))]
    ids = _ids(passes)
    requests, flat = number_requests(segments), [s for found in segments for s in found]
    firsts = list(accumulate((s.length for s in flat), initial=0))
    owners, row = list[int](), iter(firsts)
    for found in segments:
        own = [(s.media, requests[next(row)]) for s in found]
        placed = [(n, who) for x, who in own for n in ([0] * x if isinstance(x, int) else x)]
        owners += [who for _, who in sorted(placed, key=lambda pair: pair[0])]
    previous = link_rows(segments, None if ids is None else ids.tolist())
    received = (s for s, n in zip(flat, firsts, strict=False) if previous[n] == RECEIVED)
    sent = [s.tokens[: s.start] for s in received if s.tokens is not None]
    inputs = {
        "input_ids": ids,
        "previous_rows": torch.tensor(previous),
        "request_ids": torch.tensor(requests),
        "media_requests": torch.tensor(owners) if owners else None,
        "step_lengths": torch.tensor(lengths),
        RECEIVED_IDS: torch.tensor([x for tokens in sent for x in (*tokens, -1)]) if sent else None,
    }
    joined = {name: Entry.of(name, x) for name, x in inputs.items() if x is not None}
    for name in dict.fromkeys(name for found in entries for name in found):
        pieces = [found[name] for found in entries if name in found]
        if name in _DESCRIBED or HEAD_TAP.fullmatch(name):
            continue
        if is_media(name):
            joined |= join_calls({name: pieces}, set_aside)
        elif len(pieces) < len(passes):
            set_aside[pieces[0].spelling] = f"in only {len(pieces)} of {len(passes)} passes"
        elif name.endswith((".cache.state", "_history")):
            set_aside[pieces[0].spelling] = "a state of one pass, in traffic of several requests"
        else:
            try:
                joined[name] = _tap(name, passes)
            except InputError:
                set_aside[pieces[0].spelling] = "its passes do not join along the tokens"
    return joined | _head(passes, set_aside)
