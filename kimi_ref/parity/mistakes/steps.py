"""Where a backend's steps fall among the tokens of one call of MLA.

A planted model is called step by step, through its cache. The judge gives a layer all its `Rows`
at once. A mistake reads either from here, and so is written once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.parity.run.rows import Rows
from kimi_ref.text.layout import Layout


class StepMap(NamedTuple):
    """Each is [S], for all the keys. The queries are the last of those."""

    start: Tensor  # the first token that its request has in its pass
    passes: Tensor  # its pass
    depth: Tensor  # how many tokens its request has before it, padding included


def steps_of(layout: Layout | Rows) -> StepMap:
    tensor = layout.sequences.new_tensor
    if isinstance(layout, Rows):
        starts = [rows.start for rows in layout.segments for _ in range(rows.start, rows.stop)]
        return StepMap(tensor(starts), tensor(layout.pass_of), tensor(layout.depths))
    keys = torch.arange(layout.sequences.shape[1], device=layout.sequences.device)
    cached = len(keys) - layout.positions.shape[1]
    return StepMap((keys >= cached) * cached, (keys >= cached).long(), keys)
