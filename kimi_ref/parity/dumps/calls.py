"""What a module's arguments and its result hold, for the recorder."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import SetAside
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS, PACKING
from kimi_ref.parity.dumps.packing import numbered_mask
from kimi_ref.parity.dumps.training import LABELS, LOSS
from kimi_ref.parity.dumps.values import split_output

SYNONYMS = {"positions": "position_ids", "input_embeds": "inputs_embeds"}
CACHES = ("cache", "past_key_values", "past_key_value")
ALONE = "record each alone, or describe the requests with `traffic`"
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
            if len(pieces) > 1:
                vars(joined := torch.cat(pieces))["pieces"] = len(pieces)
            yield tap, joined if len(pieces) > 1 else pieces[0]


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
        if name == "packed_seq_params":  # Megatron's
            padded = getattr(value, "cu_seqlens_q_padded", None)
            name = "cu_seqlens"
            value = getattr(value, "cu_seqlens_q", None) if padded is None else padded
        is_square_mask = name == "attention_mask" and getattr(value, "ndim", 0) > 2
        if is_square_mask and (value := numbered_mask(value)) is None:
            set_aside[name] = "a mask of queries by keys, which is not plainly causal"
        if name in PACKING and isinstance(value, Tensor):
            is_bounds = ALIASES.get(name, name) == "cu_seqlens"
            if name not in INPUTS and len(value.unique()) <= 1 + is_bounds:
                continue  # one sequence, as in each step of decoding
        if not (
            name in INPUTS or name in ALIASES or "grid" in name or name.startswith("pixel_values")
        ):
            whole = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)
            if n or not whole or "input_ids" in given:
                continue
            name = "input_ids"  # whatever the model calls them
        yield from _tensors(name, value)


def labels_and_loss(given: Mapping[str, Any], output: Any) -> Iterator[tuple[str, Tensor]]:
    found = {name: given.get(name) for name in LABELS}
    found[LOSS] = output.get(LOSS) if isinstance(output, Mapping) else getattr(output, LOSS, None)
    return ((name, x) for name, x in found.items() if isinstance(x, Tensor))


def _sequences(cache: Any) -> Tensor | None:
    """[B, S] of the golden model's cache."""
    return cache.layout.sequences if "layout" in getattr(cache, "_fields", ()) else None


def _length(cache: Any) -> int | None:
    """None where it cannot be told, as of a buffer that was allocated beforehand."""
    if hasattr(cache, "get_seq_length"):
        return int(cache.get_seq_length())
    if (sequences := _sequences(cache)) is not None:
        return sequences.shape[1]
    return 0 if cache is None else None


class CacheLog:
    """The cache that each call was handed. Calls that it cannot account for are refused."""

    def __init__(self) -> None:
        self.lengths: list[int | None] = []  # padding included; None if empty or unknown
        # Where caches are values, any earlier one can be resumed: each -> the calls before it.
        self._returned = WeakIdKeyDictionary()

    def before(self, given: Mapping[str, Any]) -> None:
        caches = [given[name] for name in CACHES if name in given]
        lengths = set(map(_length, caches))
        if self.lengths and lengths == {0}:
            raise InputError(f"record: this call starts a second run, with no cache; {ALONE}")
        if not self.lengths and any(lengths):
            raise InputError("record: this call continues from a cache; record its prefill as well")
        length = next(filter(None, lengths), None)
        for sequences in (x for x in map(_sequences, caches) if x is not None):
            later = self.lengths[self._returned.get(sequences, len(self.lengths)) :]
            if any((other or 0) < (length or 0) for other in later):
                raise InputError(f"record: this call resumes a branch that was dropped; {ALONE}")
        self.lengths.append(length)

    def after(self, output: Any) -> None:
        if (sequences := _sequences(getattr(output, "cache", None))) is not None:
            self._returned[sequences] = len(self.lengths)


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
    if name == logits_as and type(output) is tuple and isinstance(output[-1], list):
        output = (*output[:-1], *output[-1])  # the states of several layers, for a drafter
    yield from _tensors(name, output)
    for part in output if type(output) is tuple and name.endswith("self_attn") else ():
        if LAYER_CACHE_FIELDS & set(getattr(part, "_fields", ())):
            held = part._asdict().items()
            yield from ((f"{name}.cache.{n}", x) for n, x in held if x is not None and x.numel())
