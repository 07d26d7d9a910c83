"""Holding a trace of traffic against the workload that was asked for."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from kimi_ref.backends.serving.workload import Image, Workload
from kimi_ref.parity.dumps.entry import is_media


def in_request_order(workload: Workload, trace: dict[str, Tensor]) -> dict[str, Tensor]:
    """The trace with its images in the requests' order, which is how the judge hands them out.

    An engine encodes an image when its placeholders are scheduled, so a later request's may come
    first. Raises if the tower was given other images than the requests hold.
    """
    if not (images := [image for job in workload.jobs for image in job.images]):
        return trace
    if "pixel_values" not in trace:
        raise RuntimeError("the tower never ran")
    grids = trace["grid_thws"]
    patches = grids.prod(1).tolist()
    pixels = trace["pixel_values"].split(patches)

    def holds(item: int, image: Image) -> bool:
        same_grid = tuple(grids[item, -2:].tolist()) == image.grid[1:]
        return same_grid and torch.equal(pixels[item], image.pixel_values.to(pixels[item].dtype))

    matches = torch.tensor([[holds(n, image) for image in images] for n in range(len(grids))])
    if not (matches.any(0).all() and matches.any(1).all()):
        raise RuntimeError("the tower was given other images than the requests hold")
    order = matches.int().argmax(0).tolist()
    tokens = [images[n].length for n in matches.int().argmax(1).tolist()]

    def reordered(value: Tensor) -> Tensor:
        for sizes in (patches, tokens, [1] * len(grids)):
            if len(value) == sum(sizes):
                return torch.cat([value.split(sizes)[item] for item in order])
        return value

    kept = ((name, value) for name, value in trace.items() if name != "media_requests")
    return {name: reordered(value) if is_media(name) else value for name, value in kept}


def tally(workload: Workload, trace: Mapping[str, Tensor]) -> Counter[str]:
    """What the traffic reached. Raises if a request's tokens are not a path of the trace.

    The judge follows the trace's own ids, so it would pass an engine that ran other tokens.
    """
    ids = trace["input_ids"].flatten().tolist()
    rows = range(-1, len(ids) - 1)
    previous = trace["previous_rows"].flatten().tolist() if "previous_rows" in trace else rows
    paths: dict[tuple[int, int], int] = {}  # (a path, the next id) -> the longer path
    path_of = {-1: -1}
    for row, (before, token) in enumerate(zip(previous, ids, strict=True)):
        path_of[row] = paths.setdefault((path_of[before], token), len(paths))
    asked, wanted = set(), 0
    for n, job in enumerate(workload.jobs):
        path = -1
        for position, token in enumerate(job.ids[:-1]):
            if (path, token) not in paths:
                raise RuntimeError(f"request {n} never ran token {token} at position {position}")
            asked.add(path := paths[path, token])
            wanted += 1
    kept = sum(path_of[row] in asked for row in range(len(ids)))
    return Counter(
        {
            "requests served": len(workload.jobs),
            "passes": trace["step_lengths"].numel() if "step_lengths" in trace else 1,
            "tokens taken from the prefix cache": max(0, wanted - kept),
            "draft tokens rejected": len(ids) - kept,
        }
    )
