"""Faults that the catalogue does not list, each of which changes one gradient inside one branch."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kimi_ref.model import Kimi
from kimi_ref.parity.run.edits import change_arguments, change_input, change_output
from kimi_ref.text.kda import KDA
from kimi_ref.text.mla import MLA
from kimi_ref.text.mlp import GatedMLP
from kimi_ref.text.moe import MoE
from kimi_ref.vision.encoder import Block
from kimi_ref.vision.projector import Projector

Change = Callable[[Tensor, float], Tensor]  # a gradient and a gain -> the faulty gradient


def whole(g: Tensor, gain: float) -> Tensor:
    return g * gain


def some(axis: int, part: slice) -> Change:
    def change(g: Tensor, gain: float) -> Tensor:
        (g := g.clone()).movedim(axis, 0)[part] *= gain
        return g

    return change


def rolled(axis: int) -> Change:
    return lambda g, _: g.roll(1, axis)


def swapped_halves(g: Tensor, _: float) -> Tensor:
    return g.roll(g.shape[-1] // 2, -1)


def clipped(g: Tensor, gain: float) -> Tensor:
    limit = float(g.abs().max()) * (1 - 0.9 * abs(gain - 1))
    return g.clamp(-limit, limit)


def in_four_bits(g: Tensor, _: float) -> Tensor:
    step = g.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 7
    return (g / step).round() * step


class Fault(NamedTuple):
    kind: type  # of the branch
    where: str  # a parameter; or a module, then ":" and "in", "out" or one of its arguments
    change: Change


ONE, LAST, LATER = slice(1, 2), slice(-1, None), slice(64, None)
BACKWARD_FAULTS = {
    "mla-dq": Fault(MLA, "core:q", whole),
    "mla-one-heads-dk": Fault(MLA, "core:k", some(2, ONE)),
    "mla-one-heads-dv": Fault(MLA, "core:v", some(2, ONE)),
    "mla-first-tokens-dv": Fault(MLA, "core:v", some(1, slice(1))),
    "mla-last-tile-dq": Fault(MLA, "core:q", some(1, LATER)),
    "mla-dk-one-token-late": Fault(MLA, "core:k", rolled(1)),
    "mla-dq-heads-rotated": Fault(MLA, "core:q", rolled(2)),
    "mla-latent": Fault(MLA, "kv_a_layernorm:in", whole),
    "mla-o-proj-columns": Fault(MLA, "o_proj.weight", some(1, slice(8))),
    "mla-kv-b-one-row": Fault(MLA, "kv_b_proj.weight", some(0, ONE)),
    "mla-input-of-kv": Fault(MLA, "kv_a_proj_with_mqa:in", whole),
    "kda-dbeta": Fault(KDA, "core:beta", whole),
    "kda-ddecay": Fault(KDA, "core:log_decay", whole),
    "kda-one-heads-dk": Fault(KDA, "core:k", some(2, ONE)),
    "kda-second-chunks-dv": Fault(KDA, "core:v", some(1, LATER)),
    "kda-ddecay-one-token-late": Fault(KDA, "core:log_decay", rolled(1)),
    "kda-a-log": Fault(KDA, "A_log", whole),
    "kda-dt-bias": Fault(KDA, "dt_bias", whole),
    "kda-conv-one-tap": Fault(KDA, "k_conv1d.weight", some(2, LAST)),
    "kda-conv-input": Fault(KDA, "v_conv1d:in", some(1, slice(3))),
    "kda-output-gate": Fault(KDA, "o_norm:gate", whole),
    "moe-one-experts-down": Fault(MoE, "experts.down_proj", some(0, ONE)),
    "moe-experts-rotated": Fault(MoE, "experts.up_proj", rolled(0)),
    "moe-routing-weights": Fault(MoE, "experts:weights", whole),
    "moe-router-input": Fault(MoE, "gate.score:in", whole),
    "moe-router-one-row": Fault(MoE, "gate.weight", some(0, ONE)),
    "moe-shared-input": Fault(MoE, "shared_experts:in", whole),
    "moe-gate-activation": Fault(MoE, "experts.activation:gate", whole),
    "moe-last-tokens-dispatch": Fault(MoE, "experts:in", some(0, slice(-4, -1))),
    "mlp-clipped": Fault(GatedMLP, "down_proj:in", clipped),
    "mlp-four-bits": Fault(GatedMLP, "up_proj:out", in_four_bits),
    "mlp-one-requests-weight": Fault(GatedMLP, "gate_proj:out", some(0, LAST)),
    "tower-dk": Fault(Block, "core:k", whole),
    "tower-dq-halves-swapped": Fault(Block, "core:q", swapped_halves),
    "projector-input": Fault(Projector, ":in", whole),
}


def branches(model: Kimi, name: str) -> list[str]:
    fault = BACKWARD_FAULTS[name]

    def fits(path: str, module: nn.Module) -> bool:
        inner = fault.where.partition(":")[0].partition(".")[0]
        present = not inner or getattr(module, inner, None) is not None
        return isinstance(module, fault.kind) and present and "shared" not in path

    return [path for path, module in model.named_modules() if fits(path, module)]


def _hooked(change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if x.requires_grad:
        (x := x.view_as(x)).register_hook(change)
    return x


def plant_backward(model: Kimi, name: str, gain: float, seed: int) -> str:
    """Edit the model, and return the branch. A parameter's fault is left to `with_fault`."""
    fault, path = BACKWARD_FAULTS[name], random.Random(seed).choice(branches(model, name))
    inner, _, what = fault.where.partition(":")
    if what:
        module = model.get_submodule(f"{path}.{inner}".removesuffix("."))
        edit = partial(_hooked, lambda g: fault.change(g, gain))
        simple = {"in": change_input, "out": change_output}.get(what)
        simple(module, edit) if simple else change_arguments(module, **{what: edit})
    return path


def with_fault(step: dict[str, Tensor], name: str, gain: float, path: str) -> dict[str, Tensor]:
    fault = BACKWARD_FAULTS[name]
    key = f"{path}.{fault.where}.grad"
    with torch.no_grad():
        return step | ({key: fault.change(step[key], gain)} if key in step else {})
