"""Serving traffic: from each pass's requests to the row that comes before each row.

The rows then form a forest. A cached prefix is a shared path, and a rejected draft is a leaf.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from kimi_ref.errors import InputError

NO_ROW = -1
RECEIVED = -2  # in place of a row that another node computed, and sent the cache of
UNRECORDED_PREFIX = (
    "a request continues from a cache, but no recorded rows lead there. Record from an empty "
    "cache; or, if a prefill node sent it, give that node's recording and then this one"
)
ASK = "give record the engine's batch metadata, as `traffic`"


class Segment(NamedTuple):
    """The consecutive rows that one request has in one forward pass.

    `tokens` are the request's ids from its first to the segment's last. They are needed where it
    takes a prefix from another request, and where the model is handed embeddings alone. `slots`
    are the cache slots of the same positions. They only tell apart equal prefixes.
    """

    request: Hashable
    start: int  # how many of the request's tokens come before the first row
    length: int
    tokens: Sequence[int] | None = None
    slots: Sequence[int] | None = None
    logits: int | None = None  # how many of its last rows get logits, if the head runs apart
    # How many of its pictures or clips went through the tower for this pass; or, if the tower took
    # them in another order than the segments', their places among those of the pass.
    media: int | Sequence[int] = 0


class _Rows:
    """The rows so far, each with the row before it."""

    def __init__(self, ids: Sequence[int] | None, count: int) -> None:
        self.ids, self.previous = ids, [NO_ROW] * count
        self.paths: dict[Hashable, list[int]] = {}  # each request's rows, less rejected drafts
        self.children: dict[int, list[int]] = defaultdict(list)
        self.slots: dict[int, int] = {}

    def spelling(self, tokens: Sequence[int]) -> list[int]:
        """The rows whose paths hold exactly these tokens."""
        assert self.ids is not None
        rows = [NO_ROW]
        for token in tokens:
            rows = [row for at in rows for row in self.children[at] if self.ids[row] == token]
        return rows

    def _path_to(self, row: int) -> list[int]:
        path = []
        while row != NO_ROW:
            path.append(row)
            row = self.previous[row]
        return path[::-1]

    def _before(self, segment: Segment) -> list[int] | None:
        """The rows that a segment continues, if they are among those so far."""
        own, start = self.paths.get(segment.request, []), segment.start
        tokens = None if self.ids is None or segment.tokens is None else segment.tokens[:start]
        slot = segment.slots[start - 1] if start and segment.slots is not None else None
        if len(own) >= start and (
            not start or slot in (None, self.slots.get(own[start - 1], slot))
        ):
            spelt = self.ids is not None and tokens is not None
            pairs = zip(own, tokens or (), strict=False)
            if not spelt or all(row == RECEIVED or self.ids[row] == x for row, x in pairs):  # type: ignore[index]
                return own if len(own) == start else own[:start]
        if tokens is None or not (rows := self.spelling(tokens)):
            if tokens is not None:
                return [RECEIVED] * start
            return own[:start] if len(own) >= start else None
        # A prefix that was computed twice differs by round-off. The slot says which was read.
        read = [row for row in rows if slot is not None and self.slots.get(row) == slot]
        mine = [row for row in rows if row in own[start - 1 : start]]
        return self._path_to(max(read or mine or rows))

    def add(self, segment: Segment, first: int) -> bool:
        if (path := self._before(segment)) is None:
            return False
        for n, row in enumerate(range(first, first + segment.length)):
            self.previous[row] = path[-1] if path else NO_ROW
            self.children[self.previous[row]].append(row)
            path.append(row)
            if segment.slots is not None:
                self.slots[row] = segment.slots[segment.start + n]
        self.paths[segment.request] = path
        return True


def check_segments(segments: Sequence[Segment], number: int) -> None:
    for s in segments:
        short = [x for x in (s.tokens, s.slots) if x is not None and len(x) < s.start + s.length]
        if s.start < 0 or s.length < 1 or short:
            raise InputError(
                f"traffic: in pass {number}, request {s.request!r} has {s.length} rows from "
                f"position {s.start}" + (f", but {len(short[0])} tokens or slots" if short else "")
            )


def link_rows(passes: Sequence[Sequence[Segment]], ids: Sequence[int] | None) -> list[int]:
    """For each row of all the passes, the row before it in its sequence. `ids` are the rows'."""
    rows, first = _Rows(ids, sum(s.length for segments in passes for s in segments)), 0
    for number, segments in enumerate(passes):
        placed = []
        for segment in segments:
            placed.append((segment, first))
            first += segment.length
        # A request may take a prefix that another computes in the same pass, in later rows.
        for segment, row in sorted(placed, key=lambda pair: pair[0].start):
            if not rows.add(segment, row):
                raise InputError(
                    f"traffic: in pass {number}, request {segment.request!r} continues from "
                    f"position {segment.start}, but no recorded rows lead there. Record from an "
                    "empty cache, and give the `tokens` of a request that takes another's prefix"
                )
    return rows.previous


def rows_that_spell(previous: list[int], ids: list[int], tokens: Sequence[int]) -> list[int]:
    rows = _Rows(ids, 0)
    for row, before in enumerate(previous):
        rows.children[before].append(row)
    return rows.spelling(tokens)


def number_requests(passes: Sequence[Sequence[Segment]]) -> list[int]:
    """Each row's request, counted in the order of first appearance unless all are numbers."""
    segments = [segment for segments in passes for segment in segments]
    names = dict.fromkeys(segment.request for segment in segments)
    numbered = all(isinstance(name, int) and 0 <= name < 2**63 for name in names)
    numbers = {name: name if numbered else n for n, name in enumerate(names)}
    return [numbers[s.request] for s in segments for _ in range(s.length)]  # type: ignore[misc]


def segments_from_positions(passes: Sequence[Sequence[int]]) -> list[list[Segment]]:
    """The requests of flat passes, where the positions alone leave only one reading."""
    lengths: list[int] = []  # of each request so far
    last_pass: list[int] = []
    found: list[list[Segment]] = []
    for number, positions in enumerate(passes):
        before, segments = lengths.copy(), list[Segment]()
        for position in positions:
            taken = {segment.request for segment in segments}
            ends = [n for n, size in enumerate(before) if size == position and n not in taken]
            follows = bool(segments) and segments[-1].start + segments[-1].length == position
            if follows and not ends:
                segments[-1] = segments[-1]._replace(length=segments[-1].length + 1)
            elif position == 0:
                segments.append(Segment(len(lengths), 0, 1))
                lengths.append(0)
                last_pass.append(number)
            elif len(ends) == 1 and not follows:
                segments.append(Segment(ends[0], position, 1))
            elif len(before) == 1 and not ends and 0 not in taken and 0 < position < before[0]:
                segments.append(Segment(0, position, 1))  # the only request drops its last tokens
            else:
                raise _unclear(number, position, several=bool(ends) or max([0, *before]) > position)
        for request, start, length, *_ in segments:
            assert isinstance(request, int)
            # A prompt that resumes after a pause may as well be a new one on a cached prefix.
            paused = start and length > 1 and last_pass[request] < number - 1
            if paused and sum(size >= start for size in before) > 1:
                raise _unclear(number, start, several=True)
            lengths[request], last_pass[request] = start + length, number
        found.append(segments)
    if len(passes) > 1 and not any(last_pass[n] for n in range(len(found[0]))):
        raise InputError(
            "positions: do not count up from 0 across the passes: nothing continues the first, "
            f"which may be a warm-up. Leave it out, or {ASK}"
        )
    return found


def _unclear(number: int, position: int, several: bool) -> InputError:
    if several:
        return InputError(
            f"positions: do not count up from 0 in one request, and position {position} of pass "
            f"{number} could continue several; {ASK}"
        )
    return InputError(
        f"positions: do not count up from 0: no recorded row leads to position {position} of pass "
        f"{number}. Record from an empty cache, and leave out warm-up passes"
    )
