"""The micro-batches of one training step, on one rank or on several, as one packed row."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import Entries, Entry, concatenated, is_media
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS, PACKING
from kimi_ref.parity.dumps.packing import packed
from kimi_ref.parity.dumps.training import (
    AGAIN,
    GRAD,
    LABELS,
    LOSS,
    MICRO_BATCHES,
    NO_GRAD,
    split_suffix,
)

_LAYOUT = ("input_ids", "attention_mask", "position_ids", *PACKING)


def _layout(entries: Entries) -> dict[str, Tensor]:
    """One micro-batch's tokens in a row, each with the number of its sequence."""
    if "input_ids" not in entries or entries.keys() & {"logit_positions", "step_lengths"}:
        raise InputError("several micro-batches: each needs its input_ids and all of its logits")
    given = {ALIASES.get(n, n): entries[n].read().long() for n in _LAYOUT if n in entries}
    given = {name: torch.atleast_2d(x) if INPUTS[name] > 1 else x for name, x in given.items()}
    ids = (given := packed(given, "input_ids", by_positions=True))["input_ids"]
    mask = given.get("attention_mask", torch.ones_like(ids))
    bounds = given.get("cu_seqlens", torch.arange(len(ids) + 1) * ids.shape[1])
    numbers = torch.bucketize(torch.arange(ids.numel()), bounds, right=True)
    found = {"input_ids": ids, "attention_mask": mask, "sequence_ids": numbers}
    if "position_ids" in given:
        found["position_ids"] = given["position_ids"].expand(len(ids), -1)
    found[MICRO_BATCHES] = torch.tensor([ids.numel()])
    if MICRO_BATCHES in entries:
        found[MICRO_BATCHES] = entries[MICRO_BATCHES].read()
    return {name: x.flatten() for name, x in found.items()}


def _as_rows(name: str, entry: Entry) -> Entry:
    if name in (*LABELS, LOSS, LOSS + GRAD):
        return entry.then(lambda x: x.reshape(-1))
    has_lanes = len(entry.shape) > 2 and not is_media(name) and not name.endswith("_history")
    return entry.then(lambda x: x.flatten(0, 1)) if has_lanes and ".state" not in name else entry


def _piece(entries: Entries, name: str) -> Entry | None:
    """What stands in for a gradient or a second value that only other micro-batches have."""
    base, suffix = split_suffix(name)
    if name in entries or base not in entries:
        return entries.get(name)
    if suffix == GRAD and base + NO_GRAD in entries:
        return entries[base].then(torch.zeros_like)
    return entries[base] if suffix == AGAIN else None


def join_micro_batches(batches: Sequence[Entries]) -> Entries:
    if len(batches) == 1:
        return batches[0]
    layouts, joined = [_layout(entries) for entries in batches], {}
    for n in range(1, len(layouts)):
        layouts[n]["sequence_ids"] += layouts[n - 1]["sequence_ids"].max()
    for name in (name for name in layouts[0] if all(name in x for x in layouts)):
        row = torch.cat([layout[name] for layout in layouts])
        joined[name] = Entry.of(name, row if name == MICRO_BATCHES else row[None])
    for name in {name: None for entries in batches for name in entries}:
        pieces = list(filter(None, (_piece(entries, name) for entries in batches)))
        if name in (*_LAYOUT, MICRO_BATCHES) or (len(pieces) < len(batches) and not is_media(name)):
            continue
        rows = [_as_rows(name, piece) for piece in pieces]
        first = pieces[0] if name.endswith(NO_GRAD) else concatenated(rows, 0)
        joined[name] = first._replace(spelling=name) if split_suffix(name)[1] else first
    return joined


def are_data_parallel(ranks: Sequence[Entries]) -> bool:
    """Whether they hold a backward pass, each on tokens of its own."""
    if not all("input_ids" in x and any(name.endswith(GRAD) for name in x) for x in ranks):
        return False
    first, *others = (entries["input_ids"].read() for entries in ranks)
    return not all(map(first.equal, others))


def _odd_one_out(pieces: Sequence[Entry]) -> Tensor:
    first = pieces[0].read()
    return next((x for piece in pieces[1:] if not (x := piece.read()).equal(first)), first)


def join_data_parallel(ranks: Sequence[Entries], summed: bool) -> Entries:
    """Each rank holds the parameters' reduced gradients, which are the ranks' mean unless `summed`.
    So its own loss and its taps' gradients count for that share."""
    share, parameters, batches = 1.0 if summed else 1 / len(ranks), dict[str, Entry](), []
    for entries in ranks:
        own = {n: x for n, x in entries.items() if split_suffix(n)[0] in entries}
        scaled = {
            n: x.then(lambda g: g.double() * share) for n, x in own.items() if n.endswith(GRAD)
        }
        batches.append(own | scaled)
        parameters = {n: x for n, x in entries.items() if n not in own} | parameters
    for name in [name for name in parameters if name.endswith(GRAD)]:
        pieces = [entries[name] for entries in ranks if name in entries]
        again = partial(_odd_one_out, pieces)
        parameters[name + AGAIN] = pieces[0]._replace(read=again, mapped=False)
    return join_micro_batches(batches) | parameters
