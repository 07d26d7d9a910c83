"""The door for a training step: which gradients a dump holds, under the golden model's names."""

import math
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.anchoring.reading import TapReader
from kimi_ref.parity.dumps import Dump, MalformedTensor
from kimi_ref.parity.dumps.entry import Entries
from kimi_ref.parity.dumps.training import (
    AGAIN,
    FROZEN,
    GRAD,
    LOSS,
    NO_GRAD,
    is_of_training,
    split_suffix,
)
from kimi_ref.parity.gradients.sketches import Views, sketch, stacked, zeros
from kimi_ref.parity.run.taps import Tap
from kimi_ref.weights.formats import Header
from kimi_ref.weights.loading.adapter import Adapter, factor_name
from kimi_ref.weights.loading.dialects import Released
from kimi_ref.weights.names import expert_name, is_expert_stack, parameter_shapes, weight_shapes
from kimi_ref.weights.part import unwrapped

# The loss never reaches these. The indexer is trained by a loss of its own.
NEVER_REACHED = re.compile(r"\.indexer\.|e_score_correction_bias")
_PADDED = ("A_log", "embed_tokens.weight", "lm_head.weight")


def split_step(dump: Dump) -> tuple[Dump, Entries]:
    """The forward pass, and the rest. A tap's gradient is keyed by the tap's own spelling."""
    forward = {name: x for name, x in dump.entries.items() if not is_of_training(name)}
    rest = {}
    for name in (name for name in dump if name not in forward):
        base, suffix = split_suffix(name)
        rest[forward[base].spelling + suffix if base in forward else name] = dump.entries[name]
    return Dump(dump.where, forward, dump.notes), rest


def holds_gradients(entries: Entries) -> bool:
    return any(name.endswith((GRAD, NO_GRAD)) for name in entries)


class _Stated:
    """Parameters' gradients as a source of weights, so that the loader's dialects apply."""

    def __init__(self, entries: Entries, names: dict[str, str]) -> None:
        self.entries, self.names, self.headers = entries, names, dict[str, Header]()
        self._whole = lru_cache(maxsize=1)(lambda name: entries[name].read())
        for own, name in names.items():
            shape = entries[name].shape if name.endswith(GRAD) else self._marked_shape(name)
            self.headers[own] = Header(tuple(shape), "F64")

    def _marked_shape(self, name: str) -> list[int]:
        if len(shape := self.entries[name].shape) != 1 or shape[0] > 8:
            raise MalformedTensor(name, "expected the parameter's shape")
        return self.entries[name].read().long().tolist()

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        if self.names[name].endswith(GRAD):
            return self._whole(self.names[name])[rows]
        return torch.zeros(()).expand(self.headers[name].shape)[rows]


class Step:
    """A parameter's state is the suffix under which the dump has it, or "" if it has not."""

    def __init__(
        self, dump: AlignedDump, entries: Entries, adapter: Adapter | None, padded: bool
    ) -> None:
        self.dump, self.entries, self.adapter, self._padded = dump, entries, adapter, padded
        self.weights = parameter_shapes(dump.model.config)
        self.shapes = dict(self.weights)  # and the adapter's factors
        self.micro_batches = math.prod(entries[LOSS].shape) if LOSS in entries else 1
        for pair in adapter.pairs if adapter else ():
            self.shapes |= zip(pair.names, (tuple(pair.a.shape), tuple(pair.b.shape)), strict=True)
        taps = {LOSS, *(x.spelling for x in dump.source.entries.values()), *dump.source.set_aside}
        names: dict[str, str] = {}
        for name in entries:
            base, suffix = split_suffix(name)
            if suffix in (GRAD, NO_GRAD, FROZEN) and base not in taps:
                if (factor := factor_name(base)) and not adapter and suffix != FROZEN:
                    raise InputError(f"{base}: is LoRA's; give the adapter's folder with --adapter")
                if ".original_module." not in base:  # PEFT trains a copy in its place
                    names[factor or unwrapped(base)] = name
        self._factors = _Stated(entries, {n: x for n, x in names.items() if factor_name(n)})
        self._stated = _Stated(entries, {n: x for n, x in names.items() if not factor_name(n)})
        self._released = Released(self._stated, dump.model.config)

    def members(self, parameter: str) -> list[str]:
        """Its names in a checkpoint: one for each expert of a stack."""
        if factor_name(parameter) or not is_expert_stack(parameter):
            return [parameter]
        return [expert_name(parameter, e) for e in range(self.shapes[parameter][0])]

    def _key(self, member: str) -> str:
        if member in self._factors.names:
            return self._factors.names[member]
        own = self._released.spelling.get(member, member)
        return self._stated.names[own] if member in self._released.headers else ""

    def state(self, member: str) -> str:
        return split_suffix(self._key(member))[1]

    def is_judged(self, member: str) -> bool:
        return self.state(member) in (GRAD, NO_GRAD)

    def spelling(self, parameter: str) -> str:
        """The dump's name for a gradient; ours if that name covers more, or less."""
        own, theirs = parameter + GRAD, split_suffix(self._key(parameter))[0]
        whole = self._stated.headers.get(unwrapped(theirs)) == self._released.headers.get(parameter)
        return theirs + GRAD if theirs and (whole or factor_name(theirs)) else own

    def trains(self, member: str) -> bool:
        """Whether the backward pass must reach a weight, for its own sake or its adapter's."""
        updates = self.adapter.updates.get(member, ()) if self.adapter else ()
        names = [member, *(name for update in updates for name in update.pair.names)]
        return any(self.state(name) != FROZEN for name in names)

    @cached_property
    def unread(self) -> list[str]:
        """Gradients of parameters that the model does not have."""
        known = {*dict(weight_shapes(self.dump.model.config)), *self.shapes}
        unknown = (x for x in (*self._released.headers, *self._factors.names) if x not in known)
        return [key for key in map(self._key, unknown) if key.endswith(GRAD)]

    def _read(self, member: str, shape: tuple[int, ...]) -> Tensor:
        source = self._factors if member in self._factors.names else self._released
        value, count = source.read(member), math.prod(shape)
        squeezed = [[n for n in x if n != 1] for x in (value.shape, shape)]
        flat = value.ndim == 2 and len(value) == shape[0] and value.numel() == count
        longer = member.endswith(_PADDED) and squeezed[0][1:] == squeezed[1][1:]
        if not value.is_floating_point() or not (
            squeezed[0] == squeezed[1] or flat or (longer and value.numel() >= count)
        ):
            cause = f"expected floats of shape {list(shape)}, got {value.dtype} {list(value.shape)}"
            raise MalformedTensor(self._key(member), cause)
        return value.flatten()[:count].view(shape).to(self.dump.model.device)

    def sketch(self, parameter: str) -> Views:
        members, shape = self.members(parameter), self.shapes[parameter]
        shape = shape if members == [parameter] else shape[1:]
        nothing = zeros(shape, len(members), self.dump.model.device)
        return stacked(
            [
                sketch(self._read(x, shape), len(members)) if self.state(x) == GRAD else nothing
                for x in members
            ]
        )

    def tap_state(self, tap: Tap) -> str:
        """Routing weights whose experts are unknown cannot be lined up, nor can their gradient."""
        own = self.dump.source.spelling(tap.name)
        usable = tap.kind in ("output", "weights") and not self.dump.is_unordered(tap)
        return next((x for x in (GRAD, NO_GRAD) if usable and own + x in self.entries), "")

    def beside(self, tap: Tap, suffix: str) -> Tensor:
        """[R, W] a tap's gradient or its second value, read as the tap itself is."""
        dump, own = self.dump, self.dump.source.spelling(tap.name)
        if own + suffix not in self.entries:
            return torch.zeros_like(dump.value(tap))
        source = Dump(dump.source.where, {tap.name: self.entries[own + suffix]})
        try:
            value = TapReader(source, dump.case, dump.frames, self._padded)(tap)
        except MalformedTensor as error:
            raise MalformedTensor(own + suffix, error.cause) from error
        return value.masked_fill(~dump.frame(tap).held[:, None], 0)

    def second_values(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """What the dump holds twice: its name, and both values as rows."""
        taps = {self.dump.source.spelling(tap.name): tap for tap in self.dump.graph.judged}
        for name in (name for name in self.entries if name.endswith(AGAIN)):
            first = name.removesuffix(AGAIN)
            if tap := taps.get(first):
                held = self.dump.frame(tap).held
                yield name, self.dump.value(tap)[held], self.beside(tap, AGAIN)[held]
            elif first in self.entries:
                yield name, *(self.entries[x].read().reshape(1, -1) for x in (first, name))  # type: ignore[misc]
