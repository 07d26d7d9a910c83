"""One of SGLang's forward batches: whose rows it holds, and what is to be sampled from it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kimi_ref.backends.serving.workload import Job
from kimi_ref.parity.dumps.traffic import Segment


def _paths(children: list[int], siblings: list[int], path: list[int]) -> Iterator[list[int]]:
    """From the root to each node of a tree of drafts. -1 ends a chain of links."""
    yield path
    node = children[path[-1]]
    while node != -1:
        yield from _paths(children, siblings, [*path, node])
        node = siblings[node]


def batch_segments(batch: Any, jobs: Sequence[Job], slot_table: Tensor) -> list[Segment]:
    """Each request continues its own job, whatever prefix the engine found for it in the cache."""
    drafts = batch.spec_info if batch.forward_mode.is_target_verify() else None
    if drafts:
        counts = [drafts.draft_token_num] * len(batch.rids)
    elif batch.forward_mode.is_decode():
        counts = [1] * len(batch.rids)
    else:
        counts = batch.extend_seq_lens.tolist()
    segments, first = [], 0
    for n, count in enumerate(counts):
        request, rows = int(batch.rids[n]), slice(first, first := first + count)
        start = int(batch.seq_lens[n]) - (0 if drafts else count)  # drafts are not yet counted
        tokens, fed = jobs[request].ids[:start], batch.input_ids[rows].tolist()
        slots = slot_table[batch.req_pool_indices[n], : start + count].tolist()
        if not drafts:
            segments.append(Segment(request, start, count, tokens + fed, slots))
            continue
        links = drafts.retrieve_next_token[n].tolist(), drafts.retrieve_next_sibling[n].tolist()
        for path in sorted(_paths(*links, [0]), key=lambda path: path[-1]):
            own = tokens + [fed[node] for node in path]
            held = slots[:start] + [slots[start + node] for node in path]
            segments.append(Segment(request, len(own) - 1, 1, own, held))
    return segments


def dictate(logits: Tensor, segments: Sequence[Segment], jobs: Sequence[Job]) -> None:
    """Overwrite the logits, one row for each segment, so that each job's answer is sampled."""
    chosen = [jobs[s.request].token_after(s.start + s.length - 1) for s in segments]  # type: ignore[call-overload]
    logits.zero_()
    logits[torch.arange(len(chosen)), chosen] = 100.0
