"""A chunked KDA kernel that clamps the summed decay, as SGLang's fused prefill does.

Within a block of 16 tokens, let G_i be the log2-decay summed from the first token to token i.
Such a kernel splits the decay from key j to query i, 2^(G_i - G_j), into 2^G_i times 2^-G_j, and
caps the second factor so that it fits float32. Past the cap the two no longer cancel. SGLang also
floors the first factor, but only in the first block of each chunk of 64.
"""

import math

import torch
from torch import Tensor

from kimi_ref.parity.mistakes.catalogue import Constant, Site, mistake
from kimi_ref.parity.mistakes.kda_calls import Result, Tokens, chunks_of, first_state, replace_core
from kimi_ref.text.kda import KDA

BLOCK, CHUNK = 16, 64
CAP = 126.0  # the exponent of the least normal float32


def _block(tokens: Tokens, state: Tensor, cap: float, floor: float) -> Result:
    """The chunked delta rule on one block. `cap` and `floor` are natural logarithms."""
    q, k, v, log_decay, beta = (x.double().transpose(1, 2) for x in tokens)  # [B, H, T, ...]
    summed, beta = log_decay.cumsum(2), beta[..., None]
    relative = summed - summed[:, :, :1]
    to_query, from_key = relative.clamp(min=floor).exp(), (-relative).clamp(max=cap).exp()
    qk, kk = ((x * to_query) @ (k * from_key).mT for x in (q, k))
    # From here on the kernel is right.
    errors = beta * (v - (k * summed.exp()) @ state)
    writes = torch.linalg.solve_triangular(beta * kk, errors, upper=False, unitriangular=True)
    out = ((q * summed.exp()) @ state + qk.tril() @ writes) * q.shape[-1] ** -0.5
    total = summed[:, :, -1:]
    return out.transpose(1, 2), total.exp().mT * state + (k * (total - summed).exp()).mT @ writes


def clamped_kda(tokens: Tokens, state: Tensor | None, cap_bits: float) -> Result:
    states, cap = first_state(tokens, state).clone(), cap_bits * math.log(2)
    out = torch.zeros_like(tokens.v)
    for row, beta in enumerate(tokens.beta):
        # Engines drop padding, whose beta is zero here, so their blocks count only real tokens.
        real = beta.any(-1).nonzero().flatten()
        if not len(real):
            continue
        sequence = Tokens._make(x[row, real][None] for x in tokens)
        carried, outputs = states[row, None].double(), []
        for n, block in enumerate(chunks_of(sequence, BLOCK)):
            floor = -cap if n * BLOCK % CHUNK == 0 else -math.inf
            output, carried = _block(block, carried, cap, floor)
            outputs.append(output)
        out[row, real], states[row] = torch.cat(outputs, dim=1)[0].to(out.dtype), carried[0]
    return out, states


def _can_reach_the_cap(site: Site) -> bool:
    bound = site.module.config.gate_lower_bound
    return bound is None or -bound * (BLOCK - 1) > CAP * math.log(2)


@mistake(
    KDA,
    "Subtract the summed log-decays before exponentiating: the backend clamps them at 2^{value} "
    "within 16 tokens, as SGLang's prefill does with fuse_diagonal.",
    when=_can_reach_the_cap,
    constant=Constant(lambda site: None, (CAP,), fitted=False, bounds=(8, 150)),
)
def kda_summed_decay_clamped(site: Site, value: float) -> None:
    replace_core(site, lambda _, tokens, state: clamped_kda(tokens, state, value))
