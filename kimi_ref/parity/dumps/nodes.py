"""The recordings of a prefill node and of a decode node, as one trace of traffic."""

from collections.abc import Sequence
from itertools import groupby

import torch

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import HEAD_TAP, Entries, Entry, SetAside, is_media, join_calls
from kimi_ref.parity.dumps.traffic import RECEIVED, UNRECORDED_PREFIX, rows_that_spell

# For each row whose cache came from another node, the ids that it stands for, and then -1.
RECEIVED_IDS = "received_ids"
_COUNTED = ("input_ids", "previous_rows", "request_ids", "step_lengths")
_OPTIONAL = ("logit_positions", "media_requests")


def _numbers(entries: Entries, name: str) -> list[int]:
    return entries[name].read().flatten().long().tolist() if name in entries else []


def _link(previous: list[int], ids: list[int], received: list[int]) -> None:
    prefixes = [list(run) for is_id, run in groupby(received, lambda x: x >= 0) if is_id]
    if len(prefixes) != previous.count(RECEIVED):
        raise InputError(
            f"{RECEIVED_IDS}: must hold one prefix for each row that follows {RECEIVED}"
        )
    for tokens in prefixes:
        row = previous.index(RECEIVED)
        if not (found := rows_that_spell(previous[:row], ids, tokens)):
            raise InputError(f"traffic: at position {len(tokens)}, {UNRECORDED_PREFIX}")
        previous[row] = max(found)


def join_nodes(nodes: Sequence[Entries], set_aside: SetAside) -> Entries:
    """A later node's requests are numbered after an earlier one's, whose prefixes they take."""
    inputs: dict[str, list[int]] = {name: [] for name in (*_COUNTED, *_OPTIONAL)}
    for node in nodes:
        if absent := [name for name in _COUNTED if name not in node]:
            raise InputError(f"{absent[0]}: each node's recording needs it; record with `traffic`")
        rows, requests = len(inputs["input_ids"]), max(inputs["request_ids"], default=-1) + 1
        shifts = dict.fromkeys(("previous_rows", "logit_positions"), rows)
        shifts |= dict.fromkeys(("request_ids", "media_requests"), requests)
        for name, values in inputs.items():
            values += [x + shifts.get(name, 0) * (x >= 0) for x in _numbers(node, name)]
        _link(inputs["previous_rows"], inputs["input_ids"], _numbers(node, RECEIVED_IDS))
    joined = {name: Entry.of(name, torch.tensor(x)) for name, x in inputs.items() if x}
    for name in {n: None for node in nodes for n in node if n not in (*inputs, RECEIVED_IDS)}:
        pieces = [node[name] for node in nodes if name in node]
        if len(pieces) == len(nodes) or is_media(name) or HEAD_TAP.fullmatch(name):
            joined |= join_calls({name: pieces}, set_aside)
        else:
            set_aside[pieces[0].spelling] = "recorded on only some of the nodes"
    return joined
