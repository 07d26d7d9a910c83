"""Hooks on any torch model that give a trace.

This runs inside engines' own environments. It and all that it imports must keep to Python 3.10,
torch 2.1 and NumPy, and import no other package until it is needed.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.errors import InputError
from kimi_ref.files import staged
from kimi_ref.parity.dumps.backward_log import BackwardLog, Respelling, in_backward
from kimi_ref.parity.dumps.calls import (
    CacheLog,
    arguments,
    labels_and_loss,
    media_inputs,
    model_inputs,
    outputs,
)
from kimi_ref.parity.dumps.dump import Dump, open_dump
from kimi_ref.parity.dumps.entry import Entries, Entry, SetAside, is_media, join_calls
from kimi_ref.parity.dumps.metadata import AUTOCAST, UNFINISHED, Notes
from kimi_ref.parity.dumps.micro_batches import join_micro_batches
from kimi_ref.parity.dumps.names import BY_THE_MAP
from kimi_ref.parity.dumps.selection import NAMED_SETS, Selection
from kimi_ref.parity.dumps.steps import join_passes
from kimi_ref.parity.dumps.traffic import Segment
from kimi_ref.parity.dumps.values import as_entry
from kimi_ref.parity.dumps.watching import watch_submodules, wrap_forward
from kimi_ref.parity.dumps.writer import Spool, TraceWriter
from kimi_ref.weights.safetensors_io import DTYPE_NAMES

Describer = Callable[[Mapping[str, Any]], Sequence[Segment] | None]
"""From the arguments of a forward pass, by name, to its requests; None for a pass to leave out."""


class Recording(Dump):
    """What `record` returns: the trace so far, as a mapping that `diff` takes."""

    def __init__(
        self,
        module: nn.Module,
        path: Path | None,
        selection: Selection,
        prefix: str,
        traffic: Describer | None = None,
        gradients: bool = False,
        respell: Respelling | None = None,
    ) -> None:
        self.where, self._path = str(path or "recording"), path
        self._selection, self._names, self._prefix = selection, selection.names, prefix
        self._wants = cache(selection.wants)
        self._passes: list[dict[str, list[Entry]]] = [defaultdict(list)]
        self._traffic, self._left_out = traffic, False
        self._segments: list[Sequence[Segment]] = []  # of each pass, from `traffic`
        self._caches = CacheLog()
        self._tower_inputs: dict[str, list[Entry]] = defaultdict(list)
        self._final_norm: Any = None  # its output in this pass
        self._started = False
        self._dropped: SetAside = {}  # seen, and not kept
        self._declared: dict[str, str] = {}
        self._crash: str | None = None  # the exception that cut the run short
        self._joined: Dump | None = None
        self._spool: Spool | None = None
        self._hooks, self._parameters = ExitStack(), dict[str, Entry]()
        self._backward = (
            BackwardLog(module, self._copy, self._hooks, respell) if gradients else None
        )
        if path:
            self._writer, self._spool = TraceWriter(path), Spool(path)
            if path.is_file():
                with staged(path) as mark:
                    mark.write_text(f"{UNFINISHED}\n")
        self._hooks.enter_context(watch_submodules(module, prefix, self._before, self._after))
        self._hooks.enter_context(wrap_forward(module, self._run_root))

    def __enter__(self) -> "Recording":
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0] is None:
            self.stop()
        else:
            self._hooks.close()
            self._crash = error[0].__name__

    @property
    def entries(self) -> Entries:
        return self._trace().entries

    @property
    def notes(self) -> Notes:
        return self._trace().notes

    def _refuse_a_crash(self) -> None:
        if self._crash:
            raise InputError(f"{self.where}: did not finish, since the run raised {self._crash}")

    def _trace(self) -> Dump:
        self._refuse_a_crash()
        if self._joined is None:
            written = self._path and not self._spool
            self._joined = open_dump(self._path) if written else self._join()
        return self._joined

    def _join(self) -> Dump:
        log = self._backward
        passes = [log.with_gradients(calls) if log else dict(calls) for calls in self._passes]
        notes = Notes(aside := dict(self._dropped), declared=dict(self._declared))
        if not any("pixel_values" in calls for calls in passes):
            passes[0] = self._tower_inputs | passes[0]
        renamed = [self._names.apply(join_calls(calls, aside), aside) for calls in passes]
        if self._backward:  # each pass is a micro-batch
            joined = join_micro_batches([join_passes([x], notes) for x in renamed])
            return Dump(self.where, joined | self._parameters, notes)
        joined = join_passes(renamed, notes, self._segments or None, self._caches.lengths)
        return Dump(self.where, joined, notes)

    def add(self, name: str, value: Any) -> None:
        """Add to the latest pass what no hook sees, such as a state, or replace what one saw."""
        if self._path and not self._spool:
            raise InputError(f"{self._path}: is already written; add {name} before stopping")
        if not self._left_out:
            self._passes[-1].pop(name, None)
            read = as_entry(name, value).read()
            self._keep([(name, value if getattr(value, "requires_grad", False) else read)])

    def stop(self) -> None:
        """Remove the hooks, and write the file if there is to be one."""
        self._hooks.close()
        self._refuse_a_crash()
        seen = {name for calls in self._passes for name in calls}
        if not seen:
            raise InputError(f"{self.where}: nothing was recorded; did the model run?")
        for glob in set(self._selection.globs) - NAMED_SETS:
            if not any(fnmatchcase(name, glob) for name in seen):
                raise InputError(f"taps: {glob!r} matches no module that ran")
        if self._backward and not self._parameters:
            self._parameters = self._backward.parameters(self._prefix, self._selection.has_weight)
            self._joined = None
        if self._spool:
            self._writer.write(self)
            self._spool.close()
            self._spool, self._joined = None, None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stop, and write the trace as one file: safetensors, .npz or .pt."""
        self.stop()
        TraceWriter(path).write(self)

    def _copy(self, name: str, value: Tensor) -> Entry:
        """Engines overwrite their buffers, so a reference would not do."""
        self._joined = None
        value = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        if value.dtype not in DTYPE_NAMES:
            value = torch.view_as_real(value) if value.is_complex() else value.float()
        return self._spool.add(name, value) if self._spool else Entry.of(name, value)

    def _drop(self, names: Iterable[str]) -> None:
        """Of outputs that are not kept, list those that only the name map stands against."""
        for name in names:
            selected = ":" not in name and self._selection.selects(name)
            if selected and self._names.sets_aside(name):
                self._dropped[name], self._joined = BY_THE_MAP, None

    def _keep(self, found: Iterable[tuple[str, Tensor]], calls: Any = None) -> None:
        for name, value in found:
            if self._left_out and (self._backward or not is_media(name)):  # a tower runs earlier
                continue
            if in_backward():
                if self._backward:
                    self._backward.recomputed(name, value, self._passes)
                continue
            entry = self._copy(name, value)
            (self._passes[-1] if calls is None else calls)[name].append(entry)
            if self._backward:
                self._backward.watch(name, value, entry)

    def _before(self, paths: list[str], module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._left_out and torch._C._is_any_autocast_enabled():
            self._declared.setdefault(AUTOCAST, f"it was on when {paths[0]} ran")
        if paths[0].endswith("patch_embed"):  # engines run the tower outside the model's forward
            self._keep(media_inputs(arguments(module.forward, args, kwargs)), self._tower_inputs)
        name = next((f"{path}.input" for path in paths if self._wants(f"{path}.input")), None)
        self._keep(_first_float(name, args, kwargs) if name else ())

    def _after(self, paths: list[str], _: nn.Module, args: Any, output: Any) -> None:
        if paths[0].rpartition(".")[2] == "norm":
            self._final_norm = output[0] if isinstance(output, tuple) else output
        for path in paths:  # a shared module is recorded under the first name that is wanted
            if found := [tap for tap in outputs(path, output) if self._wants(tap[0])]:
                return self._keep(found)
        self._drop(name for name, _ in outputs(paths[0], output))

    def _run_root(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        given = arguments(forward, args, kwargs)
        if in_backward():
            return forward(*args, **kwargs)
        if self._backward:  # a pass without a graph, as of a reference model, is not of the step
            self._left_out = not torch.is_grad_enabled()
            if self._left_out:
                try:
                    return forward(*args, **kwargs)
                finally:
                    self._left_out = False
        elif self._traffic is None:
            self._caches.before(given)
        elif segments := self._traffic(given):
            # An engine goes on to overwrite the lists that these come from.
            self._segments.append([_frozen(Segment(*segment)) for segment in segments])
            self._left_out = False
        else:
            self._left_out = True
            return forward(*args, **kwargs)
        if self._started:
            self._passes.append(defaultdict(list))
        self._started = True
        inputs = dict(model_inputs(given, self._dropped))
        has_tokens = bool(inputs.keys() & {"input_ids", "inputs_embeds"})
        if self._prefix and not has_tokens and "pixel_values" not in inputs:
            inputs |= _first_float(f"{self._prefix}.input", args, kwargs)
        self._keep((n, x) for n, x in inputs.items() if not self._names.sets_aside(n))
        self._dropped |= {n: BY_THE_MAP for n in inputs if self._names.sets_aside(n)}
        try:
            output = forward(*args, **kwargs)
        except BaseException as error:  # the caller may catch it, and the pass would look whole
            self._crash = type(error).__name__
            raise
        self._caches.after(output)
        if self._backward:
            self._keep(labels_and_loss(given, output))
        name = self._prefix or ("logits" if has_tokens else "output")
        for n, x in outputs(name, output, logits_as="logits"):
            if n == "logits" and x is self._final_norm:  # a decoder that has no head
                continue
            result = n == name and self._selection.in_layers(n)  # is kept whatever the taps
            if self._wants(n) or (result and not self._names.sets_aside(n)):
                self._keep([(n, x)])
            else:
                self._drop([n])
        self._final_norm = None
        return output


def _frozen(segment: Segment) -> Segment:
    tokens, slots = (
        None if x is None else x.tolist() if hasattr(x, "tolist") else list(x)
        for x in (segment.tokens, segment.slots)
    )
    start, length = int(segment.start), int(segment.length)
    return segment._replace(start=start, length=length, tokens=tokens, slots=slots)


def _first_float(name: str, args: Any, kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and value.is_floating_point():
            yield name, value
            return
