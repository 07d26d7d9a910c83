"""Running a recurrence over sequences: the state that it starts from, and packed batches.

A packed batch is one row that holds several sequences end to end. `cu_seqlens` lists where each
starts, then the row's length: [0, 3, 5] is a sequence of 3 tokens and one of 2.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.config import InputError


def initial_state(k: Tensor, v: Tensor, state: Tensor | None) -> Tensor:
    """`state` [B, H, K, V], or else zeros that fit k and v, in at least float32."""
    if state is None:
        batch, _, heads, key_width = k.shape
        state = v.new_zeros(batch, heads, key_width, v.shape[-1])
    return state.to(wide(v.dtype))


def sequence_slices(cu_seqlens: Tensor, batch: int, length: int) -> list[slice]:
    """The tokens of each packed sequence."""
    edges = cu_seqlens.flatten().tolist()
    rising = len(edges) > 1 and edges == sorted(edges) and not cu_seqlens.is_floating_point()
    if batch != 1 or not rising or (edges[0], edges[-1]) != (0, length):
        raise InputError(
            f"cu_seqlens: must be integers that rise from 0 to the {length} tokens of a batch "
            f"of 1, but is {edges} for a batch of {batch}"
        )
    return [slice(start, end) for start, end in pairwise(edges)]


def each_sequence(
    fn: Callable[..., tuple[Tensor, Tensor]],
    inputs: tuple[Tensor, ...],
    state: Tensor | None,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor]:
    """Run `fn(*inputs, state)` on each packed sequence, with that sequence's own state."""
    sequences = sequence_slices(cu_seqlens, *inputs[0].shape[:2])
    if state is not None and len(state) != len(sequences):
        raise InputError(
            f"state: {len(sequences)} packed sequences need one each, got {len(state)}"
        )
    results = [
        fn(*(x[:, rows] for x in inputs), None if state is None else state[n : n + 1])
        for n, rows in enumerate(sequences)
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, dim=1), torch.cat(states)
