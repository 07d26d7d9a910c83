"""Saving a failure as a dump with the command that replays it, and reading one back."""

import hashlib
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kimi_ref.backends.base import Backend, Capabilities
from kimi_ref.backends.serving.jobs import checked_workload
from kimi_ref.backends.serving.workload import workload_names
from kimi_ref.errors import InputError
from kimi_ref.files import staged
from kimi_ref.model import Kimi
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.dumps.inputs import input_names
from kimi_ref.parity.run.case import Case, plan_case, read_inputs, refuse_non_finite
from kimi_ref.parity.run.reloading import is_edited
from kimi_ref.parity.run.tracing import save_trace
from kimi_ref.presets import find_preset
from kimi_ref.settings import SETTINGS
from kimi_ref.weights.loading.loader import adapter_of, origin_of
from kimi_ref.weights.loading.seeded import Seeded

FAILURES = "kimi-ref-failures"  # the folder, unless the user names one


def _field(owner: Any, path: str) -> Any:
    return reduce(lambda value, name: getattr(value, name, None), path.split("."), owner)


def source_arguments(model: Kimi) -> list[str] | None:
    """The arguments that load this model again, unless it has no name or was edited."""
    if (origin := origin_of(model)) is None or is_edited(model):
        return None
    adapter, preset = adapter_of(model), find_preset(origin.weights.where)
    weights = adapter.base if adapter else origin.weights
    if origin.folder:
        words = [str(origin.folder.absolute())]
    elif preset and preset.config == weights.config and isinstance(weights.source, Seeded):
        words = [weights.where, *([f"--seed={weights.source.seed}"] if weights.source.seed else [])]
    else:
        return None
    words += [f"--adapter={adapter.folder}"] if adapter else []
    for name, setting in SETTINGS.items():
        if (value := _field(model.config, setting.field)) != _field(weights.config, setting.field):
            words.append(f"--set={name}={str(value).lower()}")
    return words


def save_dump(label: str, taps: Mapping[str, Tensor], out: Path) -> Path:
    """The file is named after its contents, so that it replaces no other."""
    digest = hashlib.sha256()
    for name, value in taps.items():
        digest.update(name.encode())
        digest.update(value.detach().cpu().double().contiguous().numpy().tobytes())
    path = out.absolute() / f"{label}-{digest.hexdigest()[:8]}.safetensors"
    save_trace(taps, path)
    return path


def replay_command(backend: Backend, declare: Sequence[str], dump: Path) -> str | None:
    if (source := source_arguments(backend.model)) is None:
        return None
    artifact, options = backend.artifact, backend.options
    words = ["kimi-ref", "check", source[0], str(artifact.absolute() if artifact else backend.name)]
    words += [*source[1:], *([f"--backend={backend.name}"] if artifact else [])]
    words += [f"--precision={options.precision}"] if options.precision else []
    words += [f"--declare={name}" for name in declare]
    words += [f"--correct={name}" for name in options.corrections]
    words += ["--gradients"] if options.gradients else []
    words += [f"--python={options.python}"] if options.python else []
    words += [f"--ranks={options.ranks}"] if options.ranks > 1 else []
    words += [f"--page-size={options.page_size}"] if options.page_size else []
    words += [f"--time-limit={options.time_limit:g}"] if options.time_limit else []
    if options.names:
        with staged(names := dump.with_suffix(".names.json")) as scratch:
            scratch.write_text(json.dumps(dict(options.names), indent=2) + "\n")
        words += ["--names", str(names)]
    return shlex.join([*words, "--inputs", str(dump)])


def _unsupported(case: Case, able: Capabilities) -> Iterator[str]:
    if case.grids and not able.images:
        yield "images"
    if any(t > 1 for t, _, _ in case.grids) and not able.clips:
        yield "clips"
    if case.patches > (able.max_patches or case.patches):
        yield f"more than {able.max_patches} patches"
    if case.rows is None or not able.text:
        return
    batch, tokens = case.rows.real.shape
    if batch > 1 and not able.batches:
        yield "batches"
    if not (case.rows.real.all() or able.padding):
        yield "padding"
    if case.rows.passes[1:] and not able.steps:
        yield "decode steps"
    if any(step.stop - step.start > 1 for step in case.rows.passes[1:]) and not able.chunks:
        yield "several tokens in a later step"
    if tokens > (able.max_tokens or tokens):
        yield f"more than {able.max_tokens} tokens"


def runnable_inputs(backend: Backend, given: Any) -> dict[str, Tensor]:
    """A dump's inputs as backends take them. What one never claimed to take is not its failure."""
    model, dump = backend.model, open_dump(given)
    if asked := workload_names(dump):
        if not backend.capabilities.traffic:
            raise InputError(f"{dump.where}: {backend.name} does not take serving traffic")
        return checked_workload(backend, {name: dump[name] for name in asked}).tensors()
    names = input_names(dump)
    names.pop("logit_positions", None)  # the backend's own choice
    if "input_ids" in names:
        names.pop("inputs_embeds", None)  # a tap, then
    with dump.naming_errors():
        found = read_inputs(model, dump, names)
        case = plan_case(model, found)
        refuse_non_finite(found, case)
    if bool(case.grids) != ("pixel_values" in found):
        raise InputError(f"{dump.where}: has grid_thws, but no pixel_values")
    if not (case.grids or (case.rows and backend.capabilities.text)):
        raise InputError(f"{dump.where}: holds no input that {backend.name} takes")
    if excess := next(_unsupported(case, backend.capabilities), None):
        raise InputError(f"{dump.where}: {backend.name} does not take {excess}")
    inputs = {name: value.cpu() for name, value in case.inputs.items()}
    if case.prompt and case.prompt.source.shape != (ids := inputs["input_ids"]).shape:
        media = torch.full([sum(case.counts)], model.config.media_token_id or 0)
        pad = torch.tensor([model.config.pad_token_id or 0])
        inputs["input_ids"] = torch.cat([ids.flatten(), media, pad])[case.prompt.source.cpu()]
        inputs["attention_mask"] = case.prompt.real.long().cpu()
        if "step_lengths" in inputs:
            inputs["step_lengths"] = torch.tensor(case.step_lengths)
    return inputs
