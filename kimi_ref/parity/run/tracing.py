"""Runs the golden model a unit at a time, and keeps its taps."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.precision import upcast
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.dumps import Dump, open_dump
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS, input_names
from kimi_ref.parity.dumps.selection import DRAFTER
from kimi_ref.parity.dumps.steps import join_steps
from kimi_ref.parity.dumps.writer import TraceWriter
from kimi_ref.parity.run.case import Case, next_ids, plan_case, read_inputs, refuse_non_finite
from kimi_ref.parity.run.graph import Graph
from kimi_ref.parity.run.taps import Tap, hook, tap_table, units_of
from kimi_ref.parity.run.units import State, exact_float32, run_as_called
from kimi_ref.progress import progress
from kimi_ref.weights.loading.loader import origin_of, require_golden
from kimi_ref.weights.part import Part

TapChoice = str | Iterable[str]


def select_taps(model: Kimi, taps: TapChoice) -> list[Tap]:
    table = [tap for tap in tap_table(model.config).values() if tap.name not in INPUTS]
    chosen: set[str] = set()
    for pattern in [taps] if isinstance(taps, str) else taps:
        found = {
            tap.name
            for tap in table
            if (pattern == "all" and tap.kind != "scores")
            or (pattern == "standard" and tap.standard)
            or (pattern == "drafter" and DRAFTER.fullmatch(tap.name))
            or (pattern == tap.name if tap.kind == "scores" else fnmatchcase(tap.name, pattern))
        }
        if not found:
            raise InputError(f"taps: {pattern!r} matches none; `kimi-ref taps` lists them")
        chosen |= found
    return [tap for tap in table if tap.name in chosen]


def _joined(tap: Tap, pieces: list[Tensor], case: Case) -> Tensor:
    if tap.kind == "cache" or tap.rows != "tokens":
        return pieces[-1]
    assert case.rows
    if case.rows.served and tap.of_indexer:  # a trace names keys by position
        depths = pieces[0].new_tensor([*case.rows.depths, -1])
        pieces = [depths[piece] for piece in pieces]
    if tap.kind == "choice":  # a short prompt has fewer keys than the indexer may keep
        pieces = [F.pad(piece, (0, tap.shape[0] - piece.shape[-1]), value=-1) for piece in pieces]
    batch = len(case.rows.real)
    pieces = [piece.reshape(batch, -1, *tap.shape) for piece in pieces]
    joined = join_steps(tap.name, pieces, batch, case.step_lengths)
    return joined.flatten(0, 1) if tap.dimensions[0] == "B*T" else joined


def _score(tap: Tap, logits: Tensor, case: Case) -> Tensor:
    logprobs = upcast(logits).log_softmax(-1)
    if tap.name != "logprobs":
        return logprobs.topk(tap.shape[0])[tap.holds_ids].contiguous()
    follows = next_ids(case)
    follows = follows if case.logit_positions is None else follows.gather(1, case.logit_positions)
    return logprobs.gather(2, follows.clamp(min=0)[..., None])[..., 0].masked_fill(follows < 0, 0)


def _keep(pieces: list[Tensor], value: Tensor) -> Tensor:
    pieces.append(value)
    return value


def starting_state(
    model: Kimi, case: Case, first: int, given: Mapping[str, Tensor]
) -> State | None:
    """The state before the first unit of a part, if taps among the inputs give it."""
    graph = Graph(model.config, given, case, Part())
    names = graph.start(first)
    if not names or not case.rows or first <= graph.embedding or not given.keys() >= set(names):
        return None
    shape = (*case.rows.real.shape, model.config.text.width)
    for name in names:
        if given[name].shape not in (shape, (case.rows.real.numel(), shape[2])):
            raise InputError(f"{name}: expected shape {list(shape)}, got {list(given[name].shape)}")
    x, *blocks = (given[name].reshape(shape) for name in names)
    return State(x, tuple(blocks))


def _feeding_taps(model: Kimi, part: Part) -> set[str]:
    """The taps from which each unit of a part can be run again, or judged, on its own."""
    kind = "embedding" if part.layers is None else "layer"
    units = (x for x in units_of(model.config) if x.kind == kind and part.holds(x.paths[0]))
    return {name for unit in units for name in unit.reads}


def inputs_of(model: Kimi, dump: Dump) -> dict[str, Tensor]:
    """What to take from a dump to trace the same run; for some layers, the taps that feed them."""
    names, origin = input_names(dump), origin_of(model)
    if "input_ids" in names and ("pixel_values" in names or not model.config.vision):
        names.pop("inputs_embeds", None)
    elif "inputs_embeds" in names:
        names.pop("input_ids", None)
    with dump.naming_errors():
        inputs = read_inputs(model, dump, names)
        if "position_ids" in inputs and "cu_seqlens" in (
            read := plan_case(model, inputs, by_positions=True).inputs
        ):
            inputs = read
    if origin and origin.part.layers:
        feeding = _feeding_taps(model, Part.of(model.config, [min(origin.part.layers)], None))
        inputs |= {name: dump[name] for name in feeding if name in dump}
    return inputs


def stream_trace(
    model: Kimi, taps: TapChoice = "standard", **inputs: Any
) -> Iterator[tuple[str, Tensor]]:
    """`trace`, tap by tap, holding no more than one layer's."""
    require_golden(model)
    table, units = tap_table(model.config), units_of(model.config)
    dump = open_dump({name: value for name, value in inputs.items() if value is not None})
    if unknown := sorted(dump.keys() - {*INPUTS, *ALIASES, *table}):
        raise InputError(f"{unknown[0]}: not an input; there are {', '.join(INPUTS)}")
    given = read_inputs(model, dump, input_names(dump))
    if {"input_ids", "inputs_embeds"} <= given.keys():
        raise InputError("input_ids and inputs_embeds: give one or the other")
    case = plan_case(model, given)
    refuse_non_finite(given, case)
    if case.grids and "pixel_values" not in given:
        raise InputError("pixel_values: missing, although there is grid_thws")
    if len(case.step_lengths) > 1 and "cu_seqlens" in given:
        raise InputError("step_lengths: packed sequences cannot be traced in steps")

    part = origin.part if (origin := origin_of(model)) else Part()
    runs = {"vision": bool(case.grids), "text": case.rows is not None and part.only != "vision"}
    idle = {"ids"} if "inputs_embeds" in given else set()
    wanted = [
        tap
        for tap in select_taps(model, taps)
        if part.holds(tap.name) and runs[units[tap.unit].half] and tap.rows not in idle
    ]
    if not wanted:
        raise InputError("nothing to trace: the taps need input_ids, or pixel_values and grid_thws")
    first = min(tap.unit for tap in wanted)
    state = starting_state(model, case, first, dump)
    context = _feeding_taps(model, part) if part.layers or (part.only and case.grids) else set()
    wanted += [table[name] for name in sorted(context) if table[name] not in wanted]
    yield from case.inputs.items()
    if state is None:
        state, first = State(), 0
    else:
        earlier = (n for n in dump if n in table and n not in INPUTS and table[n].unit < first)
        yield from ((name, dump[name]) for name in earlier)

    for index in progress(range(first, max(tap.unit for tap in wanted) + 1), "tracing"):
        if not runs[units[index].half]:
            continue
        seen: dict[Tap, list[Tensor]] = {tap: [] for tap in wanted if tap.unit == index}
        scores = [tap for tap in seen if tap.kind == "scores"]
        seen = {tap: pieces for tap, pieces in seen.items() if tap not in scores}
        with ExitStack() as hooks, torch.no_grad(), exact_float32(model.device):
            for tap, pieces in seen.items():
                hooks.enter_context(hook(model, tap, partial(_keep, pieces)))
            state = run_as_called(model, case, units[index], state)
        for tap, pieces in seen.items():
            yield tap.name, _joined(tap, pieces, case).clone(memory_format=torch.contiguous_format)
        yield from ((tap.name, _score(tap, cast(Tensor, state.x), case)) for tap in scores)


def save_trace(taps: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write inputs and taps as one file: .npz or .pt by its suffix, and otherwise safetensors."""
    TraceWriter(path).write(open_dump(taps))
