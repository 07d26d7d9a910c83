"""The requests of each pass, from the batch metadata that SGLang's dumper saves.

It saves the tokens that ran, but neither a request's whole prompt nor its cache slots. So a prefix
from the cache is known only if the earlier requests leave no choice.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.traffic import Segment


class Batch(NamedTuple):
    rids: list[str]  # each request's name
    seq_lens: list[int]  # its length after this pass
    positions: list[int]  # of each row
    input_ids: list[int]


def _split(batch: Batch, number: int) -> Iterator[tuple[str, int, list[int]]]:
    """Each request, with the position of its first row and its rows' ids."""
    if len(batch.rids) != len(batch.seq_lens) or len(batch.positions) != len(batch.input_ids):
        raise InputError(f"rids, seq_lens, positions: their lengths disagree in pass {number}")
    row = 0
    for name, end in zip(batch.rids, batch.seq_lens, strict=True):
        start = batch.positions[row] if row < len(batch.positions) else -1
        own = batch.positions[row : row + max(0, end - start)]
        if not 0 <= start < end or own != list(range(start, start + len(own))) or own[-1] + 1 < end:
            raise InputError(
                f"positions: in pass {number}, those of request {name!r} do not count up to its "
                f"length of {end}. That is how speculation looks, and the dumper does not save the "
                "tree of drafts; turn it off, or use `kimi-ref check`"
            )
        yield name, start, batch.input_ids[row : (row := row + len(own))]


def _cached_prefix(name: str, start: int, own: list[int], earlier: list[list[int]]) -> list[int]:
    found = {tuple(ids[:start]) for ids in earlier if len(ids) >= start and ids[: len(own)] == own}
    if len(found) != 1:
        why = (
            f"{len(found)} different earlier prompts are long enough, and the dumper does not say "
            "which it shares. Add --disable-radix-cache, or start all requests with one prefix"
            if found
            else "no request in the dump computed them. Dump from the server's first request on"
        )
        raise InputError(f"request {name!r} takes {start} tokens from the prefix cache: {why}")
    return list(found.pop())


def batch_segments(batches: Sequence[Batch]) -> list[list[Segment]]:
    """Requests are numbered as they appear, since a client may use a name again."""
    tokens: list[list[int]] = []  # of each request so far
    numbers: dict[str, int] = {}
    passes = []
    for number, batch in enumerate(batches):
        segments = []
        for name, start, ids in _split(batch, number):
            if name not in numbers or len(tokens[numbers[name]]) > start:
                numbers[name] = len(tokens)
                tokens.append([])
            own, is_cached = tokens[numbers[name]], len(tokens[numbers[name]]) < start
            if is_cached:
                own[:] = _cached_prefix(name, start, own, tokens)
            own += ids
            spelt = own.copy() if is_cached else None
            segments.append(Segment(numbers[name], start, len(ids), spelt))
        passes.append(segments)
    return passes
