"""What a module's arguments and its result hold, for the recorder."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import SetAside
from kimi_ref.parity.dumps.inputs import INPUTS
from kimi_ref.parity.dumps.values import split_output

SYNONYMS = {"positions": "position_ids", "input_embeds": "inputs_embeds"}
CACHES = ("cache", "past_key_values", "past_key_value")
# The golden model's caches are known by their fields: the recorder does not import the model.
LAYER_CACHE_FIELDS = {"latent", "state"}


def arguments(forward: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with the defaults of those left out."""
    parameters = inspect.signature(forward).parameters.values()
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names = (*positional, *(f"args[{n}]" for n in range(len(args))))
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    return given | {
        p.name: p.default for p in parameters if p.default is None and p.name not in given
    }


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if "grid" in name and isinstance(value, list | tuple):
        value = torch.tensor([[int(n) for n in grid] for grid in value])
    for tap, pieces in split_output(name, value):
        if all(isinstance(piece, Tensor) for piece in pieces):
            yield tap, pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def media_inputs(given: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """From the arguments of a patch embedding. Raw 8-bit levels are not `pixel_values`."""
    pixels = next(iter(given.values()), None)
    if isinstance(pixels, Tensor) and pixels.is_floating_point():
        yield "pixel_values", pixels
    for name, value in given.items():
        if "grid" in name:
            yield from _tensors("grid_thws", value)


def model_inputs(given: Mapping[str, Any], set_aside: SetAside) -> Iterator[tuple[str, Tensor]]:
    for n, (name, value) in enumerate(given.items()):
        name = SYNONYMS.get(name, name)
        if name == "attention_mask" and getattr(value, "ndim", 0) > 2:
            set_aside[name] = "a mask of queries by keys"
            continue
        if not (name in INPUTS or name.startswith("pixel_values") or "grid" in name):
            whole = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)
            if n or not whole or "input_ids" in given:
                continue
            name = "input_ids"  # whatever the model calls them
        yield from _tensors(name, value)


def _holds_tokens(cache: Any) -> bool | None:
    """None where it cannot be told, as of a buffer that was allocated beforehand."""
    if hasattr(cache, "get_seq_length"):
        return bool(cache.get_seq_length())
    return False if cache is None else "layout" in getattr(cache, "_fields", ()) or None


def check_cache(given: Mapping[str, Any], continues: bool) -> None:
    """Calls that are not one request from its start would be judged wrongly."""
    states = {_holds_tokens(given[name]) for name in CACHES if name in given}
    if continues and states == {False}:
        raise InputError("record: this call starts a second run, with no cache; record each alone")
    if not continues and True in states:
        raise InputError("record: this call continues from a cache; record its prefill as well")


def outputs(name: str, output: Any, logits_as: str = "") -> Iterator[tuple[str, Tensor]]:
    """A module's taps.

    Of a structure with named fields, the logits take the module's name, or else the first field
    does, and the others are `name:field`.
    """
    fields = output if isinstance(output, Mapping) else {}
    for field in ("logits", "next_token_logits"):
        if isinstance(logits := fields.get(field, getattr(output, field, None)), Tensor):
            yield logits_as or name, logits
            return
    if fields:
        others = list(fields.items())[1:]
        yield from ((f"{name}:{field}", x) for field, x in others if isinstance(x, Tensor))
        output, name = next(iter(fields.values())), "output" if name == logits_as else name
    yield from _tensors(name, output)
    for part in output if type(output) is tuple and name.endswith("self_attn") else ():
        if LAYER_CACHE_FIELDS & set(getattr(part, "_fields", ())):
            held = part._asdict().items()
            yield from ((f"{name}.cache.{n}", x) for n, x in held if x is not None and x.numel())
