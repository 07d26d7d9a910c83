"""Torch in place of those of vLLM's C++ and CUDA ops that the Kimi models call.

Each is written from the op's contract. None may call the golden model, which would then be judged
against itself.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

OPS: dict[str, Callable[..., None]] = {}  # by their names under `torch.ops`


def _op(namespace: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return lambda op: OPS.setdefault(f"{namespace}.{op.__name__}", op)


@_op("_C")
def silu_and_mul(out: Tensor, both: Tensor) -> None:
    gate, up = both.tensor_split(2, -1)
    torch.mul(F.silu(gate), up, out=out)


@_op("_C")
def situ_and_mul(out: Tensor, both: Tensor, gate_cap: float, up_cap: float) -> None:
    def capped(x: Tensor, cap: float) -> Tensor:
        return torch.tanh(x / cap) * cap if cap > 0 else x

    gate, up = both.float().tensor_split(2, -1)
    out[:] = capped(gate, gate_cap) * torch.sigmoid(gate) * capped(up, up_cap)


@_op("_moe_C")
def moe_sum(by_choice: Tensor, out: Tensor, ids: Any = None, expert_map: Any = None) -> None:
    _unsupported(expert_parallelism=expert_map is not None)
    out[:] = by_choice.sum(1, dtype=torch.float32)


@_op("_moe_C")
def moe_align_block_size(
    choices: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, used: Tensor, *_: Any
) -> None:
    """Sort the choices by expert, and pad each expert's to whole blocks with an index past them."""
    chosen, order = choices.flatten().long().sort(stable=True)
    counts = chosen.bincount(minlength=experts)
    blocks = (counts + block - 1) // block
    padding = blocks * block - counts
    rows[:], owners[:], used[:] = len(order), -1, blocks.sum() * block
    rows[torch.arange(len(order)) + (padding.cumsum(0) - padding)[chosen]] = order.to(rows.dtype)
    owners[: int(blocks.sum())] = torch.repeat_interleave(blocks)


def _unsupported(**asked: bool) -> None:
    if features := [name for name, wanted in asked.items() if wanted]:
        raise NotImplementedError(f"without a GPU there is no stand-in for {features[0]}")


def _store(cache: Tensor, slots: Tensor, latent: Tensor, rope: Tensor) -> None:
    """cache: [pages, page size, latent + rope]. A negative slot marks padding."""
    (real,) = torch.where(slots >= 0)
    page, offset = slots[real] // cache.shape[1], slots[real] % cache.shape[1]
    cache[page, offset] = torch.hstack([latent[real], rope[real].flatten(1)])


@_op("_C_cache_ops")
def concat_and_cache_mla(
    latent: Tensor, rope: Tensor, cache: Tensor, slots: Tensor, dtype: str, *_: Any
) -> None:
    _unsupported(quantised_caches=cache.dtype != latent.dtype)
    _store(cache, slots, latent, rope)


@_op("_C_cache_ops")
def gather_and_maybe_dequant_cache(
    cache: Tensor,
    out: Tensor,
    pages: Tensor,
    cu_seqlens: Tensor,
    sequence_of: Tensor,
    tokens: int,
    dtype: str,
    scale: Tensor,
    starts: Tensor | None,
) -> None:
    _unsupported(quantised_caches=cache.dtype != out.dtype)
    sequence, size = sequence_of[:tokens].long(), cache.shape[1]
    position = torch.arange(tokens) - cu_seqlens[sequence]
    position += 0 if starts is None else starts[sequence]
    out[:tokens] = cache[pages[sequence, position // size].long(), position % size]


@_op("_C")
def fused_kimi_k3_mla_kv_concat(nope: Tensor, rope: Tensor, out: Tensor) -> None:
    """One rope part for each token, or for each head."""
    width = nope.shape[-1]
    out[..., :width], out[..., width:] = nope, rope.reshape(len(rope), -1, rope.shape[-1])


@_op("_C")
def fused_kimi_k3_mla_key_concat_kv_cache_insert(
    q: Tensor,
    nope: Tensor,
    rope: Tensor,
    latent: Tensor,
    keys: Tensor,
    cache: Tensor,
    slots: Tensor,
    page_size: int,
    positions: Tensor | None,
    angles: Tensor | None,
) -> None:
    _unsupported(fused_rotation=positions is not None)
    fused_kimi_k3_mla_kv_concat(nope, rope, keys)
    _store(cache, slots, latent, rope)


@_op("_C")
def fused_kimi_k3_mla_decode_q_concat_kv_cache_insert(
    q_latent: Tensor,
    q_rope: Tensor,
    latent: Tensor,
    rope: Tensor,
    queries: Tensor,
    cache: Tensor,
    slots: Tensor,
    page_size: int,
    positions: Tensor | None,
    angles: Tensor | None,
) -> None:
    _unsupported(fused_rotation=positions is not None)
    fused_kimi_k3_mla_kv_concat(q_latent, q_rope, queries)
    _store(cache, slots, latent, rope)
