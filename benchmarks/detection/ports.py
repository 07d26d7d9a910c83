"""Honest ports: the golden equations with their arithmetic done in other orders, as engines do."""

import random
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.detection.engines import wrap
from benchmarks.workloads import fused_mla, fused_vision
from kimi_ref.common.norm import RMSNorm
from kimi_ref.model import Kimi
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.edits import find, replace_forward
from kimi_ref.parity.run.taps import tap_table
from kimi_ref.text.kda import KDA, chunked_kda, recurrent_kda
from kimi_ref.text.mla import MLA
from kimi_ref.text.moe import Experts
from kimi_ref.vision.encoder import Block


def fuse_attention(model: Kimi, draw: random.Random) -> None:
    for mla in find(model, MLA):
        mla.core.fn = fused_mla
    for block in find(model, Block):
        block.core.fn = fused_vision


def rechunk(model: Kimi, draw: random.Random) -> None:
    size = draw.choice([1, 8, 16, 64, 128])
    for kda in find(model, KDA):
        kda.core.fn = recurrent_kda if size == 1 else partial(chunked_kda, chunk_size=size)


def absorb(model: Kimi, draw: random.Random) -> None:
    for mla in find(model, MLA):
        mla.config = replace(mla.config, absorbed=True)


def split_sums(model: Kimi, draw: random.Random) -> None:
    """Tensor parallelism: each rank rounds its share of a product, and the shares are added."""
    ranks = draw.choice([2, 4, 8])

    def linear(module: nn.Linear, x: Tensor) -> Tensor:
        pairs = zip(x.chunk(ranks, -1), module.weight.chunk(ranks, -1), strict=True)
        first, *others = (F.linear(*pair) for pair in pairs)
        out = sum(others, first)
        return out if module.bias is None else out + module.bias

    for name, module in model.named_modules():
        if name.endswith(("o_proj", ".down_proj", ".wo", "fc1")) and isinstance(module, nn.Linear):
            replace_forward(module, partial(linear, module))


def sum_experts_narrowly(model: Kimi, draw: random.Random) -> None:
    def dispatch(right, x: Tensor, chosen: Tensor, weights: Tensor, *rest) -> Tensor:
        slots = zip(chosen.split(1, dim=1), weights.to(x.dtype).split(1, dim=1), strict=True)
        first, *others = (right(x, *slot, *rest) for slot in slots)
        return sum(others, first)

    for experts in find(model, Experts):
        wrap(experts.dispatch, dispatch)


def fuse_norms(model: Kimi, draw: random.Random) -> None:
    for norm in find(model, RMSNorm):
        fused = partial(torch.rms_norm, normalized_shape=norm.weight.shape, eps=norm.eps)
        replace_forward(norm, partial(fused, weight=norm.weight))


ORDERS = (fuse_attention, rechunk, absorb, split_sums, sum_experts_narrowly, fuse_norms)


def every_tap(model: Kimi) -> list[str]:
    """A port may be absorbed, and then it never calls kv_b_proj."""
    taps = (tap.name for tap in tap_table(model.config).values() if tap.kind != "scores")
    return [name for name in taps if "kv_b_proj" not in name and name != "inputs_embeds"]


def honest_port(model: Kimi, seed: int | str) -> Kimi:
    """A copy that does at least one thing in another order."""
    port, draw = copy_of(model), random.Random(seed)
    for order in draw.sample(ORDERS, draw.randint(1, len(ORDERS))):
        order(port, draw)
    return port
