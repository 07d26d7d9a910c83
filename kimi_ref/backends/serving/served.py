"""Holding a trace of traffic against the workload that was asked for."""

from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from kimi_ref.backends.serving.workload import Workload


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
