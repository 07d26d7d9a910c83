"""Mistakes of a MoE that is split over ranks: each normalises its share before the all-reduce."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from kimi_ref.parity.mistakes.catalogue import Constant, Site, mistake
from kimi_ref.parity.run.edits import Call, intercept
from kimi_ref.text.moe import MoE

RANKS = Constant(lambda site: None, (2, 4, 8, 16), fitted=False, counts=True, bounds=(2, 512))
FIX = (
    "All-reduce the routed experts' sum first, then normalise it: each of the backend's {value} "
    "%s-parallel ranks normalises its own share."
)


def _has_latent_norm(site: Site) -> bool:
    return not isinstance(site.module.routed_expert_norm, nn.Identity)


def _normalise_each(site: Site, shares_of: Callable[[Call], Tensor]) -> None:
    """`shares_of(a call of the experts)` is each rank's part of their sum: [ranks, N, D]."""
    shares: list[Tensor] = []

    def dispatch(call: Call) -> Tensor:
        shares[:] = split = shares_of(call)
        return split.sum(0)

    intercept(site.module.experts.dispatch, dispatch)
    intercept(site.module.routed_expert_norm, lambda call: call(x=torch.stack(shares)).sum(0))


@mistake(MoE, FIX % "tensor", when=_has_latent_norm, constant=RANKS)
def moe_latent_norm_per_tensor_rank(site: Site, value: float) -> None:
    """Every rank holds a run of each expert's inner channels."""

    def of_rank(call: Call, rank: int, gate: Tensor, up: Tensor) -> Tensor:
        width = gate.shape[-1]
        owner = torch.arange(width, device=gate.device) * int(value) // width
        return call.activation(gate, up) * (owner == rank)

    def shares_of(call: Call) -> Tensor:
        return torch.stack([call(activation=partial(of_rank, call, n)) for n in range(int(value))])

    _normalise_each(site, shares_of)


@mistake(MoE, FIX % "expert", when=_has_latent_norm, constant=RANKS)
def moe_latent_norm_per_expert_rank(site: Site, value: float) -> None:
    """Every rank holds a run of whole experts."""
    assert site.config.text.moe
    experts = site.config.text.moe.experts

    def shares_of(call: Call) -> Tensor:
        (tokens, top_k), chosen = call.chosen.shape, call.chosen.reshape(-1, 1)
        x = call.x.repeat_interleave(top_k, 0)  # a row for each token and chosen expert
        terms = call(x=x, chosen=chosen, weights=call.weights.reshape(-1, 1))
        owner = chosen[:, 0] * int(value) // experts
        token = torch.arange(tokens, device=x.device).repeat_interleave(top_k)
        shares = terms.new_zeros(int(value), tokens, terms.shape[-1])
        return shares.index_put((owner, token), terms, accumulate=True)

    _normalise_each(site, shares_of)
