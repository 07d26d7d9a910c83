"""Runs one unit, through the model's own forward pass.

The units before it are replaced by the state that they would have left, and the pass is ended where
the unit ends. So whatever a user has hooked, on any module, has the effect that it has in a call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.run.case import Case
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.following import follow_rows
from kimi_ref.parity.run.taps import Unit
from kimi_ref.text.cache import Cache

_PLANNED = ("grid_thws", "attention_mask", "position_ids", "cu_seqlens")  # in `plan`'s order


class State(NamedTuple):
    """What a unit hands on: patches, media features, the residual stream, and at last logits."""

    x: Tensor | None = None
    blocks: tuple[Tensor, ...] = ()
    cache: Any = None  # of a layer, for its own next step

    def map(self, change: Callable[[Tensor], Tensor]) -> "State":
        x = None if self.x is None else change(self.x)
        return State(x, tuple(map(change, self.blocks)), self.cache)


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Engines often leave TF32 switched on for the whole process."""
    if device.type != "cuda":
        yield
        return
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class _Ended(Exception):
    """Carries a unit's result out of the forward pass."""


class _StandIn(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _giving(result: Any) -> Callable[..., Any]:
    return lambda *_, **__: result


def _end_after(module: Callable[..., Any], *args: Any, **kwargs: Any) -> NoReturn:
    result = module(*args, **kwargs)
    raise _Ended(*[result] if isinstance(result, Tensor) else result)


def _isolate(slots: list[tuple[Any, str]], number: int, before: Any) -> None:
    """In a chain of modules, have those before one give `before`, and end the pass after it."""
    earlier = _StandIn(_giving(before))
    for owner, name in slots[:number]:
        owner._modules[name] = earlier
    for owner, name in slots[number : number + 1]:
        owner._modules[name] = _StandIn(partial(_end_after, owner._modules[name]))


def _cut_tower(model: Kimi, unit: Unit, x: Tensor | None) -> Kimi:
    assert model.config.vision
    tower, blocks = model.vision_tower, model.vision_tower.encoder.blocks
    projector = (model, model.config.vision.projector_name)
    chain = [(tower, "patch_embed"), *((blocks, name) for name in blocks._modules), projector]
    if unit.kind == "embedding":
        _isolate([(model, "vision_tower"), projector], 2, x)
    else:
        _isolate(
            chain, {"patch_embed": 0, "block": unit.number + 1}.get(unit.kind, -1) % len(chain), x
        )
    return model


def _cut_decoder(model: Kimi, unit: Unit, state: State) -> None:
    layers: Any = model.decoder.layers
    chain, (x, blocks, _) = [(layers, name) for name in layers._modules], state
    if unit.kind == "embedding":
        layers._modules["0"] = _StandIn(lambda x, *_: _end_after(_giving(x)))
        return
    vars(model).update(encode_media=_giving(None), embed=_giving(x))
    first = layers[0]  # hooks before it have acted on x already
    layers._modules["0"] = _StandIn(lambda _, *rest: first(x, *rest))
    _isolate(chain, unit.number if unit.kind == "layer" else len(chain), (x, blocks, None))


def _planned(given: dict[str, Tensor], plan: Any, *arguments: Any) -> Any:
    """In place of `Kimi.plan`. The rows are the question, so no hook may change them."""
    for name, value in zip(_PLANNED, arguments[2:], strict=False):
        own = given.get(name)
        if value is not own and (own is None or value is None or not own.equal(value)):
            raise InputError(f"{name}: a hook on the model changes it; give it as an input instead")
    return plan


def run_unit(
    model: Kimi,
    case: Case,
    unit: Unit,
    state: State,
    layout: Any = None,
    logit_positions: Tensor | None = None,
) -> State:
    """`layout` is that of one step, if not all the rows run at once. A layer that is given
    the rows themselves must have been made to follow them."""
    state, vision = state.map(lambda x: x.to(model.like)), unit.half == "vision"
    given = {name: case.inputs[name] for name in _PLANNED if name in case.inputs}
    in_tower = vision or (unit.kind == "embedding" and case.prompt is not None)
    # No child has that name, so only the modules down to the two lists are copied.
    paths = [f"{model.text_prefix}model.layers.none", "vision_tower.encoder.blocks.none"]
    model = copy_of(model, None, paths[vision : 1 + in_tower])
    layout = layout or case.rows
    vars(model)["plan"] = partial(_planned, given, (layout, case.prompt))
    if in_tower:
        vars(model)["plan_media"] = _giving(case.geometry(model))
        _cut_tower(model, unit, state.x)
    if not vision:
        _cut_decoder(model, unit, state)
    more: dict[str, Any] = {"pixel_values": case.inputs.get("pixel_values")}
    if not vision and "inputs_embeds" in case.inputs:
        more["inputs_embeds"] = (
            case.inputs["inputs_embeds"] if unit.kind == "embedding" else state.x
        )
    if state.cache is not None:
        more["cache"] = Cache(layout, (state.cache,) * model.config.text.layers)
    try:
        output = model(
            case.inputs.get("input_ids"), **given, **more, logit_positions=logit_positions
        )
    except _Ended as ended:
        return State(*ended.args)
    return State(output[0])


def run_as_called(model: Kimi, case: Case, unit: Unit, state: State) -> State:
    """A unit as the backend's calls would run it: a layer takes its steps through its cache."""
    rows = case.rows
    if rows is None or unit.half == "vision":
        return run_unit(model, case, unit, state)
    if rows.served:  # no call of the model takes a forest
        follow_rows((model := copy_of(model, None, unit.paths)).get_submodule(unit.paths[0]), True)
        return run_unit(model, case, unit, state, rows, case.logit_positions)._replace(cache=None)
    steps = rows.passes if unit.kind == "layer" else [slice(0, len(rows.previous))]
    after = [State()]
    for step in steps:
        before = state.map(lambda x, step=step: x[:, step]) if steps[1:] else state  # type: ignore[misc]
        before, layout = before._replace(cache=after[-1].cache), rows.layout(step)
        after.append(run_unit(model, case, unit, before, layout, case.logit_positions))
    if not steps[1:]:
        return after[1]._replace(cache=None)
    pieces = zip(*((done.x, *done.blocks) for done in after[1:]), strict=True)
    x, *blocks = (torch.cat(piece, dim=1) for piece in pieces)
    return State(x, tuple(blocks))
