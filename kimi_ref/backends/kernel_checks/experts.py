"""What surrounds the grouped matrix product, which is the Triton kernel of both engines' MoE."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_ROWS = 16


def _sorted_by_expert(chosen: Tensor) -> dict[str, Tensor]:
    """The (token, expert) pairs in blocks of one expert each. The engines do this in CUDA."""
    pairs, experts = [], []
    for expert in chosen.unique().tolist():
        own = (chosen.flatten() == expert).nonzero()[:, 0]
        pairs.append(F.pad(own, (0, -len(own) % BLOCK_ROWS), value=chosen.numel()))
        experts += [expert] * (len(pairs[-1]) // BLOCK_ROWS)
    return {
        "sorted_token_ids": torch.cat(pairs).int(),
        "expert_ids": chosen.new_tensor(experts).int(),
        "num_tokens_post_padded": chosen.new_tensor([len(experts) * BLOCK_ROWS]).int(),
    }


def _silu_and_multiply(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def routed_experts(
    invoke: Callable[..., None],
    activate: Callable[[Tensor], Tensor] = _silu_and_multiply,
    add_up: Callable[[Tensor], Tensor] = lambda x: x.sum(1),
) -> Callable[..., Tensor]:
    """The `experts` mechanism with SiLU. `invoke(chosen, **arguments)` launches the product."""

    def kernel(
        x: Tensor, chosen: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor, _: Any
    ) -> Tensor:
        import triton.language as tl

        blocks = {"BLOCK_SIZE_M": BLOCK_ROWS, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32}
        formats = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16")
        shared = {
            **_sorted_by_expert(chosen),
            **dict.fromkeys([*formats, "per_channel_quant"], False),
            "A_scale": None,
            "B_scale": None,
            "topk_weights": weights.clone(memory_format=torch.contiguous_format),
            "config": blocks | {"GROUP_SIZE_M": 2},
            "compute_type": getattr(tl, str(x.dtype).removeprefix("torch.")),
        }

        def product(rows: Tensor, matrices: Tensor, last: bool) -> Tensor:
            out = x.new_full((*chosen.shape, matrices.shape[1]), torch.nan)
            operands = {"A": rows.contiguous(), "B": matrices.contiguous(), "C": out}
            top_k = 1 if last else chosen.shape[1]
            invoke(chosen, **operands, mul_routed_weight=last, top_k=top_k, **shared)
            return out

        hidden = activate(product(x, torch.cat([gate, up], 1), last=False).flatten(0, 1))
        return add_up(product(hidden, down, last=True))

    return kernel
