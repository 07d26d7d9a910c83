"""Spreads independent pieces of work over the ranks of `torch.distributed`."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from kimi_ref.errors import InputError, LostRankError
from kimi_ref.progress import progress

T = TypeVar("T")
R = TypeVar("R")


def map_over_ranks(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Every rank gets every result, in order. If a rank is lost, the others raise."""
    if not dist.is_initialized():
        raise InputError("distributed: call torch.distributed.init_process_group first")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # A rank that dies closes its socket at once; one that is merely slow must be waited for.
    group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    mine: list[R] | InputError
    try:
        share = items[rank::ranks]
        mine = [work(item) for item in (share if rank else progress(share, "judging"))]
    except InputError as error:  # the others must hear of it, or they would wait for ever
        mine = error
    everyone: list[Any] = [None] * ranks
    try:
        dist.all_gather_object(everyone, mine, group)
    except RuntimeError as error:
        raise LostRankError(f"a rank was lost, so there is no verdict: {error}") from error
    dist.destroy_process_group(group)
    for results in everyone:
        if isinstance(results, InputError):
            raise results
    return [everyone[n % ranks][n // ranks] for n in range(len(items))]
