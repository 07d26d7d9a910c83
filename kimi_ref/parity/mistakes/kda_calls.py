"""KDA's delta rule as its mistakes see it: tokens and a state in, outputs and a state out."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.common.precision import upcast
from kimi_ref.parity.mistakes.catalogue import Site
from kimi_ref.parity.run.edits import Call, intercept
from kimi_ref.text.layout import sequence_slices


class Tokens(NamedTuple):
    """The arguments that have a row for each token, all [B, T, H, ...]."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor

    @classmethod
    def of(cls, call: Call) -> "Tokens":
        return cls(**{name: getattr(call, name) for name in cls._fields})

    @property
    def length(self) -> int:
        return self.q.shape[1]

    def at(self, rows: slice) -> "Tokens":
        return Tokens._make(x[:, rows] for x in self)


Result = tuple[Tensor, Tensor]  # the outputs [B, T, H, V] and the last state [B, H, K, V]
Rule = Callable[[Tokens, Tensor | None], Result]


def first_state(tokens: Tokens, state: Tensor | None) -> Tensor:
    batch, _, heads, width = tokens.k.shape
    zeros = upcast(tokens.v.new_zeros(batch, heads, width, tokens.v.shape[-1]))
    return zeros if state is None else state


def right_rule(call: Call) -> Rule:
    """What the intercepted seam computes, for tokens that are not packed."""
    return lambda tokens, state: call(**tokens._asdict(), state=state, cu_seqlens=None)


def chunks_of(tokens: Tokens, size: int) -> list[Tokens]:
    return [tokens.at(slice(n, n + size)) for n in range(0, max(1, tokens.length), size)]


def replace_core(site: Site, wrong: Callable[[Rule, Tokens, Tensor | None], Result]) -> None:
    """Have `wrong(right rule, tokens, state)` run each call, or each of its packed sequences."""

    def core(call: Call) -> Result:
        tokens = Tokens.of(call)

        def rule(piece: Tokens, state: Tensor | None) -> Result:
            return wrong(right_rule(call), piece, state)

        if call.cu_seqlens is None:
            return rule(tokens, call.state)
        results = [
            rule(tokens.at(rows), None if call.state is None else call.state[n : n + 1])
            for n, rows in enumerate(sequence_slices(call.cu_seqlens, 1, tokens.length))
        ]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, dim=1), torch.cat(states)

    intercept(site.module.core, core)
