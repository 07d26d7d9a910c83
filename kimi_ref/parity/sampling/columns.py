"""Which tokens to judge: those at which bugs live, and an even spread."""

import torch
from torch import Tensor

from kimi_ref.parity.run.case import Case

GOLDEN_RATIO = (5**0.5 - 1) / 2


def _spread(columns: Tensor, count: int) -> Tensor:
    """One from each of so many equal stretches, at offsets that fall in with no page size."""
    if len(columns) <= count:
        return columns
    n = torch.arange(count, dtype=torch.float64, device=columns.device)
    return columns[((n + n * GOLDEN_RATIO % 1) * len(columns) / max(count, 1)).long()]


def _with_neighbours(columns: Tensor) -> Tensor:
    """Both sides of a boundary that lies before each column."""
    return torch.cat([columns - 1, columns])


def planned_columns(case: Case, count: int) -> Tensor:
    """About `count` columns of the batch, in order."""
    assert case.rows
    forest, positions, real = case.rows, case.rows.positions, case.rows.real
    columns = real.any(0).nonzero().flatten()
    first, last = real.long().argmax(1), real.shape[1] - 1 - real.flip(1).long().argmax(1)
    ends = torch.cat(
        [
            first,
            last,
            columns[:2],
            columns[-2:],
            columns.new_tensor(forest.last_columns).clamp(min=0),
        ]
    )
    ends = torch.cat([columns[[0, -1]], _spread(ends.unique(), count // 8)])

    def powers_of_two(x: Tensor) -> Tensor:
        return (real & (x > 1) & (x & (x - 1) == 0)).any(0).nonzero().flatten()

    # Indices wrap and kernels change at a count of tokens, which need not be the position.
    powers = torch.cat([powers_of_two(positions), powers_of_two(forest.counts)]).unique()
    # Where a long step starts or ends matters more than one decode step among many.
    long = [rows for rows in forest.segments if rows.stop - rows.start > 1]
    edges = columns.new_tensor([edge for rows in long for edge in (rows.start, rows.stop)]).unique()
    chosen = [
        ends,
        _with_neighbours(powers[-max(1, count // 6) :]),
        _with_neighbours(_spread(edges, max(1, count // 8))),
    ]
    if case.logit_positions is not None:
        chosen.append(_spread(case.logit_positions.unique(), max(1, count // 8)))
    special = torch.cat(chosen).unique()
    special = special[torch.isin(special, columns)]
    return torch.cat([special, _spread(columns, max(count - len(special), count // 4))]).unique()
