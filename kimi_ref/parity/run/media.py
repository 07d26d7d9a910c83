"""Which of the pictures' features each placeholder of serving traffic stands for."""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.parity.dumps import MalformedTensor
from kimi_ref.parity.run.rows import Rows
from kimi_ref.text.prompt import Prompt

Place = tuple[int, int]  # a request, and a position in it
Places = dict[Place, int]  # for each media token in order, its place -> the row that computed it


class MediaDoubts(NamedTuple):
    # A request, its own picture, and the different one in the prefix that it took.
    mistaken: tuple[tuple[int, int, int], ...] = ()
    # A second reading of whose each picture is, where traffic does not say and there is one.
    by_arrival: tuple[int, ...] = ()


def _place(rows: Rows, row: int) -> Place:
    return rows.requests[row], rows.depths[row]


def _places(is_media: list[bool], rows: Rows, features: int) -> Places:
    """The media go to the requests in ascending order. Those in a prefix that a request takes from
    another are given once, or again for each such request."""
    places = {_place(rows, row): row for row, media in enumerate(is_media) if media}
    own = len(places)
    for segment in rows.segments if own < features else ():
        prefix = rows.path_to(segment.start)[:-1] if rows.takes_a_prefix(segment.start) else []
        for row in (row for row in prefix if is_media[row]):
            places.setdefault((rows.requests[segment.start], rows.depths[row]), row)
    if len(places) != features:
        cause = f"has {own} media placeholders; traffic needs one per media token"
        raise MalformedTensor("input_ids", f"{cause}, which is {features}")
    return dict(sorted(places.items()))


def _handed_out(places: Places, owners: list[int], counts: list[int]) -> Places:
    """The same places, in the order of items that belong to these requests."""
    waiting = {request: iter(list(own)) for request, own in groupby(places, itemgetter(0))}
    order = [
        place
        for request, count in zip(owners, counts, strict=False)
        for place in islice(waiting.get(request, ()), count)
    ]
    if len(owners) != len(counts) or len(order) != len(places):
        cause = f"expected for each of {len(counts)} items a request with placeholders for it"
        raise MalformedTensor("media_requests", cause)
    return {place: places[place] for place in order}


def _by_arrival(places: Places, counts: list[int]) -> tuple[int, ...]:
    """Each item's request, if an engine encodes it when its first placeholder is scheduled."""
    owners: list[int] = []
    left = Counter[int]()  # tokens of each request's latest item that are still to come
    for request, _ in sorted(places, key=places.__getitem__):
        if not left[request]:
            if len(owners) == len(counts):
                return ()
            left[request] = counts[len(owners)]
            owners.append(request)
        left[request] -= 1
    return () if left.total() or owners == sorted(owners) else tuple(owners)


def _mistaken(
    places: Places, rows: Rows, pixels: Tensor, grids: list[list[int]], counts: list[int]
) -> tuple[tuple[int, int, int], ...]:
    numbers = (n for n, count in enumerate(counts) for _ in range(count))
    items = dict(zip(places, numbers, strict=True))
    pictures = pixels.split([t * h * w for t, h, w in grids])
    pairs = {(at[0], items[at], items[_place(rows, row)]) for at, row in places.items()}
    return tuple(
        (request, own, other)
        for request, own, other in sorted(pairs)
        if own != other and (grids[own] != grids[other] or not pictures[own].equal(pictures[other]))
    )


def traffic_prompt(
    config: Config,
    inputs: Mapping[str, Tensor],
    rows: Rows,
    grids: list[list[int]],
    counts: list[int],
) -> tuple[Prompt, MediaDoubts]:
    """A row that is computed again takes the same media token."""
    tokens, arrival = inputs["input_ids"][0].tolist(), tuple[int, ...]()
    is_media = [token == config.media_token_id for token in tokens]
    places = _places(is_media, rows, sum(counts))
    if "media_requests" in inputs:
        places = _handed_out(places, inputs["media_requests"].tolist(), counts)
    else:
        arrival = _by_arrival(places, counts)
    feature_of = {place: len(tokens) + n for n, place in enumerate(places)}
    source = list(range(len(tokens)))
    for row, token in enumerate(tokens):
        if is_media[row]:
            source[row] = feature_of[_place(rows, row)]
        elif config.zero_pad_embeddings and token == config.pad_token_id:
            source[row] = len(tokens) + len(places)
    pixels = inputs.get("pixel_values")
    mistaken = () if pixels is None else _mistaken(places, rows, pixels, grids, counts)
    prompt = Prompt(torch.tensor([source]).to(rows.sequences), rows.real, rows.real.cumsum(1))
    return prompt, MediaDoubts(mistaken, arrival)
