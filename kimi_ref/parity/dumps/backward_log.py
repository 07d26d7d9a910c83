"""What the recorder keeps of a backward pass. It keeps to the recorder's imports."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import Entries, Entry
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS
from kimi_ref.parity.dumps.training import AGAIN, FROZEN, GRAD, LOSS, NO_GRAD

Calls = Mapping[str, list[Entry]]
Respelling = Callable[[str, Tensor], Mapping[str, Tensor]]
"""From a parameter's name, and a tensor like it, to the same under a checkpoint's names."""


def in_backward() -> bool:
    """A module that runs now is being recomputed."""
    return torch._C._current_graph_task_id() != -1


def _gradient(parameter: nn.Parameter) -> Any:
    main = getattr(parameter, "main_grad", None)  # Megatron's
    return parameter.grad if main is None else main


def _shape(name: str, shape: Sequence[int]) -> Entry:
    return Entry.of(name, torch.tensor(list(shape), dtype=torch.long))


class BackwardLog:
    """It knows each recorded value by the id of its entry."""

    def __init__(
        self,
        module: nn.Module,
        copy: Callable[[str, Tensor], Entry],
        hooks: ExitStack,
        respell: Respelling | None,
    ) -> None:
        self._module, self._copy, self._hooks, self._respell = module, copy, hooks, respell
        self._watched: dict[int, Entry] = {}
        self._arrived: dict[int, Entry] = {}
        self._again: dict[int, Entry] = {}
        for name, parameter in module.named_parameters():
            own = _gradient(parameter)
            if own is not None and getattr(own, "to_local", lambda x=own: x)().any():
                raise InputError(f"record: {name} has an earlier step's gradient; call zero_grad()")

    def watch(self, name: str, value: Tensor, entry: Entry) -> None:
        """An input's gradient is left out, since it would hold what the residual path adds."""
        is_output = not (name in INPUTS or name in ALIASES or name.endswith(".input"))
        joined = hasattr(value, "pieces")  # by the recorder, so the model never uses it
        if is_output and value.is_floating_point() and ".cache." not in name and not joined:
            self._watched[id(entry)] = entry
            if value.requires_grad:
                self._hooks.enter_context(value.register_hook(partial(self._arrive, name, entry)))

    def _arrive(self, name: str, entry: Entry, gradient: Tensor | None) -> None:
        if gradient is not None:
            if earlier := self._arrived.get(id(entry)):
                gradient = gradient + earlier.read().to(gradient.device)
            self._arrived[id(entry)] = self._copy(name + GRAD, gradient)

    def recomputed(self, name: str, value: Tensor, passes: Sequence[Calls]) -> None:
        """Reentrant recomputation has its graph only now. The other kind never uses this one."""
        own = value.detach().cpu().double().nan_to_num(0, 0, 0)
        alike = [x for calls in passes for x in calls.get(name, ()) if x.shape == value.shape]
        best, first = torch.inf, None
        for entry in reversed(alike):
            distance = float((entry.read().double().nan_to_num(0, 0, 0) - own).abs().sum())
            best, first = min((best, first), (distance, entry), key=lambda pair: pair[0])
            if not best:
                break
        if first:
            self.watch(name, value, first)
            if best:
                self._again[id(first)] = self._copy(name + AGAIN, value)

    def with_gradients(self, calls: Calls) -> dict[str, list[Entry]]:
        """One pass's calls, and what the backward pass added to each."""
        found = dict(calls)
        for name, entries in calls.items():
            if any(id(x) in self._again for x in entries):
                found[name + AGAIN] = [self._again.get(id(x), x) for x in entries]
            if not all(id(x) in self._watched for x in entries):
                continue
            if name == LOSS or any(id(x) in self._arrived for x in entries):
                zeros = (x.then(torch.zeros_like) for x in entries)
                pairs = zip(entries, zeros, strict=True)
                found[name + GRAD] = [self._arrived.get(id(x), zero) for x, zero in pairs]
            else:
                found[name + NO_GRAD] = [_shape(name + NO_GRAD, entries[0].shape)]
        return found

    def _stated(self, name: str, parameter: nn.Parameter) -> Iterator[tuple[str, Entry]]:
        gradient = _gradient(parameter) if parameter.requires_grad else None
        if hasattr(gradient, "full_tensor"):  # FSDP2's shard. Every rank must get here.
            gradient = gradient.full_tensor()  # type: ignore[union-attr]
        value = torch.empty(parameter.shape, device="meta") if gradient is None else gradient
        suffix = GRAD if gradient is not None else NO_GRAD if parameter.requires_grad else FROZEN
        for own, x in (self._respell(name, value) if self._respell else {name: value}).items():
            own += suffix
            yield own, self._copy(own, x) if suffix == GRAD else _shape(own, x.shape)

    def parameters(self, prefix: str, keeps: Callable[[str], bool]) -> Entries:
        """Frozen ones are all listed, since they say which taps are right to have no gradient."""
        named = dict(self._module.named_parameters(prefix=prefix))
        if not any(_gradient(parameter) is not None for parameter in named.values()):
            cause = (
                "the parameters' gradients were cleared; end the block before zero_grad()"
                if self._arrived
                else "no gradient arrived; call backward() inside the block"
            )
            raise InputError(f"record: {cause}")
        kept = ((name, x) for name, x in named.items() if keeps(name) or not x.requires_grad)
        return {own: entry for item in kept for own, entry in self._stated(*item)}
