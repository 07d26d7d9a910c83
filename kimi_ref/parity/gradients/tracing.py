"""`trace(gradients=True)`: one training step of the golden model, by plain autograd."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.dumps.entry import Entry
from kimi_ref.parity.dumps.training import GRAD, LABELS, LOSS, NO_GRAD
from kimi_ref.parity.gradients.loss import objective_of
from kimi_ref.parity.run.case import plan_case
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.taps import hook, tap_table
from kimi_ref.parity.run.tracing import stream_trace
from kimi_ref.weights.loading.loader import origin_of
from kimi_ref.weights.loading.on_demand import OnDemand

_CALLED_WITH = (
    *("input_ids", "inputs_embeds", "pixel_values", "grid_thws"),
    *("attention_mask", "position_ids", "cu_seqlens"),
)


def _keep(kept: dict[str, Tensor], name: str, value: Tensor) -> Tensor:
    if value.requires_grad:
        value.retain_grad()
    return kept.setdefault(name, value)


def trace_step(model: Kimi, taps: str | Iterable[str], **inputs: Any) -> dict[str, Tensor]:
    """Every weight is held in memory, and so is its gradient."""
    labels = open_dump({name: inputs.pop(name, None) for name in LABELS})
    for name in inputs.keys() & {"step_lengths", "previous_rows", "logit_positions"}:
        raise InputError(f"{name}: a training step is one call, with all of its logits")
    if (origin := origin_of(model)) and not origin.part.whole:
        raise InputError("gradients: come from the loss, so they need the whole model")
    found, table = dict(stream_trace(model, taps, **inputs)), tap_table(model.config)
    given = {name: found[name] for name in _CALLED_WITH if name in found}
    case = plan_case(model, given)
    if not labels:
        if (ids := given.get("input_ids")) is None:
            raise InputError("labels: missing, and there are no input_ids to take their place")
        unscored = given.get("attention_mask", torch.ones_like(ids)) == 0
        unscored |= ids == (model.config.media_token_id if case.prompt else -1)
        labels = open_dump({"labels": ids.masked_fill(unscored, -100)})
    stated = labels.entries | {LOSS: Entry.of(LOSS, torch.zeros(()))}
    if not (objective := objective_of(case, stated, model.config.text.vocab_size, {})):
        raise InputError("gradients: need tokens to take a loss on")

    model, kept = copy_of(model), dict[str, Tensor]()
    for module in model.modules():
        for leaf in list(module.stored) if isinstance(module, OnDemand) else ():
            module.hold(leaf)  # type: ignore[operator]
    for tap in (table[name] for name in found.keys() & table.keys()):
        if tap.kind != "scores" and tap.name not in given:
            hook(model, tap, partial(_keep, kept, tap.name))
    with torch.enable_grad():
        loss = objective.of_logits(model.requires_grad_()(**given)[0])
        loss.backward()
    for name in (name for name in kept if kept[name].numel() == found[name].numel()):
        found[name] = kept[name].detach().reshape(found[name].shape).clone()  # this very run's
    found |= {**labels, LOSS: loss.detach()}
    outputs = (name for name in found if name in kept and table[name].kind in ("output", "weights"))
    values = [*((name, kept[name]) for name in outputs), *model.named_parameters()]
    for name, value in reversed(values):
        shape = found[name].shape if name in kept else value.shape
        if value.requires_grad and value.grad is not None:
            found[name + GRAD] = value.grad.reshape(shape).clone()
        else:
            found[name + NO_GRAD] = torch.tensor(shape)
    return found
