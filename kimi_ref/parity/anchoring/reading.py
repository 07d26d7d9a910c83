"""The door: matches a dump to the model's taps, and reads them in any shape that fits."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit
from kimi_ref.model import Kimi
from kimi_ref.parity.anchoring.aligned import AlignedDump, Frame, frames_of
from kimi_ref.parity.anchoring.unrecognised import unrecognised
from kimi_ref.parity.dumps import Dump, MalformedTensor
from kimi_ref.parity.dumps.inputs import input_names
from kimi_ref.parity.run.case import Case, plan_case, read_inputs, refuse_non_finite
from kimi_ref.parity.run.graph import Graph
from kimi_ref.parity.run.taps import RowKind, Tap, tap_table, units_of
from kimi_ref.weights.part import Part


def _nests(shape: Iterable[int], leading: tuple[int, ...], row: tuple[int, ...]) -> bool:
    """Whether `shape` only joins or splits the expected axes, so that a reshape is safe."""
    ours, theirs = ({1, *accumulate(axes, mul)} for axes in (leading + row, shape))
    rows, size = math.prod(leading), math.prod(leading + row)
    if rows not in theirs or max(theirs) != size or 0 in theirs:
        return False
    inner_ours, inner_theirs = ({n for n in edges if n >= rows} for edges in (ours, theirs))
    inner = inner_ours <= inner_theirs or inner_theirs <= inner_ours
    return inner and {n for n in theirs if n <= rows} <= ours


@dataclass(frozen=True)
class TapReader:
    """What it gives may be a view of the dump's file."""

    source: Dump
    case: Case
    frames: Mapping[RowKind, Frame]
    padded: bool

    def stored_as(self, tap: Tap) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The leading axes and the row shape with which the dump stores a tap."""
        frame, shape, row = self.frames[tap.rows], tuple(self.source.shape(tap.name)), tap.shape
        any_width = tap.of_indexer or tap.name.startswith("top_")
        if any_width and shape and shape[-1]:
            # Any width will do, since unused slots hold -1.
            counts = (math.prod(frame.leading), int(frame.held.sum()))
            flat = [(shape[0] // n,) for n in counts if len(shape) == 1 and shape[0] % n == 0]
            row = flat[0] if flat else shape[-1:]
        if self.padded and tap.rows == "logits" and len(shape) > 1 and shape[-1] > row[0]:
            row = (shape[-1],) if tap.kind == "output" else row  # a padded vocabulary
        options = [frame.leading, (int(frame.held.sum()),)]  # the second: padding left out
        if (lanes := self.case.packed_lanes) > 1 and len(frame.leading) > 1:
            options.append((lanes, frame.leading[1] // lanes))
        if tap.name == "logprobs" and self.case.logit_positions is None and frame.leading[1] > 1:
            options.append((frame.leading[0], frame.leading[1] - 1))  # the last has no successor
        rows = math.prod(shape) // math.prod(row)
        if self.padded and rows > math.prod(frame.leading):
            batch = frame.leading[:-1] if len(shape) > len(row) + 1 else ()
            options.append((*batch, rows // math.prod(batch)))
        for leading in options:
            if _nests(shape, leading, row) or shape == (math.prod(leading + row),):
                return leading, row
        advice, expected = "", [*frame.leading, *tap.shape]
        if tap.rows == "logits" and rows < math.prod(frame.leading):
            advice = "if only some tokens' logits were kept, give logit_positions"
        elif math.prod(shape) == rows * math.prod(row) and rows > math.prod(frame.leading):
            advice = "if the surplus rows are a buffer's padding, declare that with --padded"
        cause = f"expected shape {expected}, but it is {list(shape)}"
        if len(shape) == 1:
            cause = f"holds {shape[0]:,} values, but shape {expected} has {math.prod(expected):,}"
        raise MalformedTensor(tap.name, cause, advice)

    def __call__(self, tap: Tap) -> Tensor:
        frame, (leading, row) = self.frames[tap.rows], self.stored_as(tap)
        value = self.source.entries[tap.name].read().to(frame.real.device)
        if value.is_complex() or value.dtype == torch.bool:
            raise MalformedTensor(tap.name, f"expected real numbers, got {value.dtype}")
        if tap.holds_ids:  # what is not a whole number becomes an invalid choice
            exact = value.double()
            value = exact.where((exact == exact.round()) & (exact.abs() < 2**40), 2**40).long()
        elif not value.is_floating_point():
            raise MalformedTensor(tap.name, f"expected floats, got {value.dtype}")
        value = value.reshape(*leading, math.prod(row))
        value = value if tap.kind in ("choice", "scores") else value[..., : math.prod(tap.shape)]
        if tap.name == "logprobs" and leading == (frame.leading[0], frame.leading[1] - 1):
            value, leading = F.pad(value, (0, 0, 0, 1)), frame.leading
        value = value.float() if value.dtype.itemsize == 1 else value
        if math.prod(leading) < math.prod(frame.leading):
            spread = value.new_zeros(len(frame.held), value.shape[-1])
            return spread.index_put_((frame.held,), value)
        if len(leading) == len(frame.leading):
            value = value[..., : frame.leading[-1], :]
        value = value.flatten(0, -2)[: math.prod(frame.leading)]
        if tap.of_indexer and (rows := self.case.rows) and rows.served:  # they are positions
            keys = rows.ancestors(torch.arange(len(value), device=value.device), value)
            # As without traffic, a later key is hidden, and one outside the run is invalid.
            value = keys.where((value >= -1) & (value < len(value)), value)
        if len(value) == len(frame.held):
            return value
        lanes = frame.leading[0]
        spread = value.new_zeros(lanes, len(frame.held) // lanes, value.shape[1])
        spread[:, : frame.leading[1]] = value.view(*frame.leading, -1)
        return spread.flatten(0, 1)


def _token_shape(dump: Dump, taps: list[Tap], mask: Tensor | None) -> tuple[int, ...]:
    if mask is not None:
        return tuple(torch.atleast_2d(mask).shape[:2])
    shapes = [
        shape[: -len(tap.shape)] or (shape[0] // math.prod(tap.shape),)  # a flat tap
        for tap in taps
        if tap.rows in ("tokens", "logits") and (shape := dump.shape(tap.name))
    ]
    tokens = (1, 1, *max(shapes, key=len, default=()))[-2:]
    check_limit("taps", math.prod(tokens), "tokens")
    return tokens


def _nothing_to_judge(dump: Dump, table: Mapping[str, Tap]) -> InputError:
    listed = "".join(
        f"\n  {name!r}" + (f": did you mean {near[0]}?" if near else "")
        for name, near in list(unrecognised(dump, table).items())[:8]
    )
    cause = "it holds no tap that this model has (see `kimi-ref taps`)"
    return InputError(f"nothing to judge: {cause}{listed}")


def align(
    model: Kimi, dump: Dump, part: Part, padded: bool = False, as_given: bool = False
) -> AlignedDump:
    config, names, unknown = model.config, input_names(dump), torch.tensor(torch.nan)
    if names.keys() >= {"input_ids", "inputs_embeds"}:
        blind = (
            "pixel_values" not in names
            and config.media_token_id in dump["input_ids"].flatten().tolist()
        )
        del names["input_ids" if blind else "inputs_embeds"]
    table, units = tap_table(config), units_of(config)
    taps = [tap for name, tap in table.items() if name in dump and name not in names]
    if not taps:
        raise _nothing_to_judge(dump, table)
    if not any(part.holds(tap.module) for tap in taps):
        raise InputError("nothing to judge: none of its taps is in the chosen part")
    halves, absent = {units[tap.unit].half for tap in taps}, []

    def do_without(name: str, half: str) -> None:
        if part.whole and not any(x.kind == "input" and units[x.unit].half == half for x in taps):
            raise InputError(
                f"{name}: missing. A dump needs the inputs that the backend ran on, "
                "or a `<module>.input` tap to start from"
            )
        absent.append(name)

    inputs = dict(given := read_inputs(model, dump, names))
    if "text" in halves and not given.keys() & {"input_ids", "inputs_embeds"}:
        do_without("input_ids", "text")
        tokens = _token_shape(dump, taps, given.get("attention_mask"))
        inputs["inputs_embeds"] = unknown.expand(*tokens, config.text.width)
    if "vision" in halves and "grid_thws" not in given:
        raise InputError("grid_thws: missing, and the vision taps cannot be judged without it")
    case = plan_case(model, inputs, padded, by_positions=not as_given)
    refuse_non_finite(given, case)
    if config.vision and case.grids and "pixel_values" not in given:
        if "vision" in halves or case.prompt:
            do_without("pixel_values", "vision")
        side = config.vision.patch_size
        case.inputs["pixel_values"] = unknown.expand(case.patches, 3, side, side)
    if "inputs_embeds" in inputs and any(tap.rows == "ids" for tap in taps):
        raise InputError("input_ids: missing, and embed_tokens cannot be judged without it")
    read = TapReader(dump, case, frames := frames_of(model, case), padded)
    for tap in taps:
        read.stored_as(tap)
    graph = Graph(config, {tap.name for tap in taps}, case, part)
    return AlignedDump(model, dump, graph, case, frames, read, incomplete=bool(absent))


def with_routes_given(dump: AlignedDump) -> AlignedDump:
    """A trainer that replays a sampler's routes does not choose them, so they are only followed."""
    routes = [x for x in dump.graph.in_order if x.kind == "choice" and not x.of_indexer]
    layers = {tap.unit for tap in dump.graph.judged if tap.is_branch}
    if absent := [x.name for x in routes if x.unit in layers and x.name not in dump.graph.taps]:
        raise InputError(f"{absent[0]}: missing, and replayed routes cannot be followed without it")
    return replace(dump, graph=dump.graph.judging(lambda tap: tap not in routes))
