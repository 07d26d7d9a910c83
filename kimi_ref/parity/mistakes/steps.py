"""Where a backend's steps (its prefill, then each decode) fall among the tokens of a call.

A planted mistake is called step by step, through a cache. Diagnosis runs the same mistake over all
the steps in one call, and gives it their boundaries. These helpers hide the difference.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kimi_ref.parity.mistakes.catalogue import Site


def steps_within(site: Site, tokens: int) -> Sequence[slice]:
    """The backend's steps among the tokens of one call."""
    steps = getattr(site.module, "segments", site.steps)  # of serving traffic; see `following`
    return steps or [slice(0, tokens)]


def step_starts(site: Site, like: Tensor, cached: int = 0) -> Tensor:
    """[T] for each token of `like` [B, T, ...], the place at which its step starts."""
    steps = steps_within(site, like.shape[1])
    starts = [torch.full((rows.stop - rows.start,), cached + rows.start) for rows in steps]
    return torch.cat(starts).to(like.device)
