"""A trace's inputs: read as engines save them, checked, and laid out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit
from kimi_ref.model import Kimi
from kimi_ref.parity.dumps import Dump, MalformedTensor
from kimi_ref.parity.dumps.inputs import BATCH_SIZE, INPUTS, PACKING
from kimi_ref.parity.dumps.packing import numbered_mask, packed
from kimi_ref.parity.run.media import MediaDoubts, traffic_prompt
from kimi_ref.parity.run.rows import Rows
from kimi_ref.text.prompt import Prompt
from kimi_ref.vision.geometry import Geometry, checked_grids, plan_geometry, token_counts


@dataclass(frozen=True)
class Case:
    """One run's inputs, and what follows from them. Either half of the model may have none."""

    inputs: dict[str, Tensor]
    grids: list[list[int]]
    counts: list[int]  # of each item's tokens
    rows: Rows | None = None
    prompt: Prompt | None = None
    logit_positions: Tensor | None = None  # [B, P]
    packed_lanes: int = 1  # how many lanes of packed documents were laid end to end
    media_doubts: MediaDoubts = field(default_factory=MediaDoubts)
    _geometries: dict[torch.dtype, Geometry] = field(default_factory=dict)

    @property
    def patches(self) -> int:
        return sum(t * h * w for t, h, w in self.grids)

    @property
    def step_lengths(self) -> list[int]:
        """Counted after media is inserted."""
        return [step.stop - step.start for step in self.rows.passes] if self.rows else []

    def geometry(self, model: Kimi) -> Geometry:
        if (dtype := wide(model.dtype)) not in self._geometries:
            assert model.config.vision
            grids = self.inputs["grid_thws"].to(model.device)
            self._geometries[dtype] = plan_geometry(grids, model.config.vision, dtype)
        return self._geometries[dtype]


def _batch_size(dump: Dump, names: Mapping[str, str]) -> int | None:
    if BATCH_SIZE not in names:
        return None
    if math.prod(dump.shape(names[BATCH_SIZE])) == 1:
        (size,) = _checked(BATCH_SIZE, dump[names[BATCH_SIZE]]).tolist()
        if size > 0:
            return size
    raise MalformedTensor(BATCH_SIZE, "expected one positive number")


def _unflattened(model: Kimi, name: str, stored_as: str, flat: Tensor, batch: int | None) -> Tensor:
    """Give a flat input its shape."""
    side = model.config.vision.patch_size if model.config.vision else 1
    if name == "pixel_values":
        shape = [-1, 3, side, side]
    elif name == "grid_thws":
        shape = [-1, 2 if stored_as.endswith("_hws") or len(flat) == 2 else 3]
    elif name == "inputs_embeds":
        shape = [batch or 1, -1, model.config.text.width]
    elif batch and INPUTS[name] == 2 and not (name == "logit_positions" and len(flat) % batch):
        shape = [batch, -1]
    else:
        return flat
    if len(flat) % -math.prod(shape):
        axes = ", ".join("n" if size < 0 else str(size) for size in shape)
        raise MalformedTensor(name, f"holds {len(flat):,} values, which fill no shape [{axes}]")
    return flat.reshape(shape) if len(flat) else flat


def read_inputs(model: Kimi, dump: Dump, names: Mapping[str, str]) -> dict[str, Tensor]:
    """The inputs that `names` maps to the dump's keys, with flat ones given their shapes."""
    side = model.config.vision.patch_size if model.config.vision else 1
    rows = {"pixel_values": 3 * side * side, "inputs_embeds": model.config.text.width}
    # Sizes are checked first, since a small compressed file may unpack to any size.
    for name, key in names.items():
        count = math.prod(dump.shape(key)) // rows.get(name, 1)
        check_limit(name, count, "patches" if name == "pixel_values" else "tokens")
    batch = _batch_size(dump, names)
    inputs = {name: dump[key] for name, key in names.items() if name != BATCH_SIZE}
    return {
        name: _unflattened(model, name, names[name], value, batch) if value.ndim == 1 else value
        for name, value in inputs.items()
    }


def _checked(name: str, value: Tensor) -> Tensor:
    if name in ("pixel_values", "inputs_embeds"):
        if not value.is_floating_point():
            raise MalformedTensor(name, f"expected floats, got {value.dtype}")
    elif value.is_complex() or not (value.long() == value).all():
        raise MalformedTensor(name, "expected whole numbers")
    else:
        value = value.long()
    if not value.numel():
        raise MalformedTensor(name, "is empty")
    if INPUTS[name] == 1:
        return value.flatten()
    if name == "attention_mask" and value.ndim > 2:
        value = value if (numbers := numbered_mask(value)) is None else numbers
    if name != "pixel_values":
        value = value[(None,) * max(0, INPUTS[name] - value.ndim)]
        if value.ndim != INPUTS[name]:
            raise MalformedTensor(name, f"expected {INPUTS[name]} axes, got {list(value.shape)}")
    if name == "attention_mask" and (value < 0).any():
        raise MalformedTensor(name, "expected 1 on tokens, or their document, and 0 on padding")
    return value


def _pixels(model: Kimi, pixels: Tensor, patches: int, padded: bool) -> Tensor:
    assert model.config.vision
    side = model.config.vision.patch_size
    if pixels.ndim == 2 and pixels.shape[1] == 3 * side * side:
        pixels = pixels.unflatten(1, (3, side, side))
    pixels = pixels[:patches] if padded and pixels.ndim else pixels
    if pixels.shape != (patches, 3, side, side):
        raise MalformedTensor(
            "pixel_values",
            f"grid_thws calls for shape {[patches, 3, side, side]}, but it is {list(pixels.shape)}",
        )
    return pixels


def _check_token_counts(inputs: Mapping[str, Tensor], batch: int, ids: int) -> None:
    """The model checks these too, but its refusal could not name the file that holds them."""
    allowed = {"attention_mask": [(batch, ids)], "sequence_ids": [(batch, ids)]}
    if "grid_thws" not in inputs:  # with media, positions count the inserted tokens too
        allowed["position_ids"] = [(batch, ids), (1, ids)]
    for name, shapes in allowed.items():
        if name in inputs and (found := inputs[name].shape) not in shapes:
            raise MalformedTensor(name, f"expected shape {[batch, ids]}, but it is {list(found)}")


def _steps(lengths: Tensor | None, ids: int, tokens: int) -> list[slice]:
    sizes = [tokens] if lengths is None else lengths.tolist()
    if sum(sizes) == ids:  # counted before the prefill's media was inserted
        sizes[0] += tokens - ids
    if sum(sizes) != tokens or min(sizes) < 1:
        raise MalformedTensor("step_lengths", f"must be positive and add up to the {tokens} tokens")
    return [slice(a, b) for a, b in pairwise([0, *accumulate(sizes)])]


def _logit_positions(positions: Tensor | None, real: Tensor) -> Tensor | None:
    if positions is None:
        return None
    batch, tokens = real.shape
    if (
        len(positions) not in (1, batch)
        or not -tokens <= positions.min() <= positions.max() < tokens
    ):
        raise MalformedTensor(
            "logit_positions", f"expected [P] or [{batch}, P] positions among {tokens} tokens"
        )
    return (positions % tokens).expand(batch, -1).to(real.device)


def _traffic_case(
    model: Kimi, inputs: dict[str, Tensor], source: str, grids: list[list[int]], counts: list[int]
) -> Case:
    batch, rows = inputs[source].shape[:2]
    if batch > 1 or inputs.keys() & {"attention_mask", *PACKING}:
        cause = (
            "describes one row of tokens, so there can be no batch, attention_mask or cu_seqlens"
        )
        raise MalformedTensor("previous_rows", cause)
    for name in ("previous_rows", "request_ids"):
        if name in inputs and len(inputs[name]) != rows:
            raise MalformedTensor(name, f"expected {rows} values, but it has {len(inputs[name])}")
    passes = _steps(inputs.get("step_lengths"), rows, rows)
    previous = inputs["previous_rows"].to(model.device)
    forest = Rows.of_traffic(previous, passes, inputs.get("request_ids"))
    positions = inputs.get("position_ids", forest.positions)
    layout, _ = model.plan(**{source: inputs[source]}, position_ids=positions)  # type: ignore[arg-type]
    forest, prompt, doubts = replace(forest, positions=layout.positions), None, MediaDoubts()
    if grids and source == "input_ids":
        prompt, doubts = traffic_prompt(model.config, inputs, forest, grids, counts)
    kept = _logit_positions(inputs.get("logit_positions"), forest.real)
    return Case(inputs, grids, counts, forest, prompt, kept, media_doubts=doubts)


def _with_prefill_positions(model: Kimi, inputs: dict[str, Tensor]) -> Tensor:
    """After a prefill with media, positions may be given for the later steps alone."""
    given, steps = inputs["position_ids"], inputs["step_lengths"]
    if "input_ids" not in inputs or given.shape[1] != steps[1:].sum():
        return given
    planned = {n: inputs[n] for n in ("input_ids", "grid_thws", "attention_mask") if n in inputs}
    default = model.plan(**planned).layout.positions.to(given)  # type: ignore[arg-type]
    return torch.cat([default[: len(given), : -given.shape[1]], given], 1)


def plan_case(
    model: Kimi, given: Mapping[str, Tensor], padded: bool = False, by_positions: bool = False
) -> Case:
    """Check the inputs, and lay out the tokens.

    Args:
        padded: drop the rows past those that the grids or `cu_seqlens` call for.
        by_positions: in a single call, positions that start again at 0 start another document.
    """
    inputs = {name: _checked(name, value) for name, value in given.items()}
    vision, grids, counts = model.config.vision, [], []
    if inputs.keys() & {"pixel_values", "grid_thws"}:
        if vision is None:
            raise InputError("pixel_values: this model has no vision tower")
        if "grid_thws" not in inputs:
            raise InputError("grid_thws: missing, and pixel_values means nothing without it")
        grids = checked_grids(inputs["grid_thws"], vision)
        counts = token_counts(inputs["grid_thws"], vision)
        check_limit("grid_thws", patches := sum(t * h * w for t, h, w in grids), "patches")
        if "pixel_values" in inputs:
            inputs["pixel_values"] = _pixels(model, inputs["pixel_values"], patches, padded)
    if padded and "cu_seqlens" in inputs:
        for name in inputs.keys() & {
            "input_ids",
            "inputs_embeds",
            "attention_mask",
            "position_ids",
        }:
            inputs[name] = inputs[name][:, : int(inputs["cu_seqlens"].max())]

    source = "inputs_embeds" if "inputs_embeds" in inputs else "input_ids"
    if source not in inputs:
        return Case(inputs, grids, counts)
    batch, ids = inputs[source].shape[:2]
    # Media may widen one row, and the others are then padded to match it.
    check_limit(source, batch * (ids + (sum(counts) if batch > 1 else 0)), "tokens")
    if source == "inputs_embeds" and inputs[source].shape[2] != model.config.text.width:
        raise InputError(
            f"inputs_embeds: expected width {model.config.text.width}, "
            f"got shape {list(inputs[source].shape)}"
        )
    _check_token_counts(inputs, batch, ids)
    if "previous_rows" in inputs:
        return _traffic_case(model, inputs, source, grids, counts)
    for name in inputs.keys() & {"request_ids", "media_requests"}:
        raise MalformedTensor(name, "means nothing without previous_rows")
    if inputs.keys() >= {"grid_thws", "position_ids", "step_lengths"}:
        inputs["position_ids"] = _with_prefill_positions(model, inputs)
    inputs = packed(inputs, source, by_positions and len(inputs.get("step_lengths", ())) < 2)
    rows, ids = batch // len(inputs[source]), inputs[source].shape[1]
    if rows > 1 and "step_lengths" in inputs and len(inputs.pop("step_lengths")) > 1:
        raise MalformedTensor("step_lengths", "several rows of packed documents take one step")
    planned = (source, "grid_thws", "attention_mask", "position_ids", "cu_seqlens")
    layout, prompt = model.plan(**{name: inputs[name] for name in planned if name in inputs})  # type: ignore[arg-type]
    if not layout.real.any():
        raise InputError("attention_mask: every token is padding")
    steps = _steps(inputs.get("step_lengths"), ids, layout.real.shape[1])
    kept = _logit_positions(inputs.get("logit_positions"), layout.real)
    return Case(inputs, grids, counts, Rows.of(layout, steps), prompt, kept, packed_lanes=rows)


def at_tokens(case: Case, per_id: Tensor, elsewhere: int) -> Tensor:
    """A number for each id [B, ids], at each token once media are inserted [B, T]."""
    assert case.rows
    flat = F.pad(per_id.flatten().to(case.rows.sequences), (0, 1), value=elsewhere)
    if case.prompt is None:
        return flat[:-1].view_as(case.rows.real)
    return flat[case.prompt.source.clamp(max=len(flat) - 1)]


def next_ids(case: Case) -> Tensor:
    """[B, T] the id that follows each token; -1 where none does, or a picture does."""
    if case.rows is None or "input_ids" not in case.inputs:
        raise InputError("input_ids: missing, and logprobs are those of the ids that follow")
    ids, after = at_tokens(case, case.inputs["input_ids"], -1), case.rows.after
    return ids.gather(1, after.clamp(min=0)).masked_fill(after < 0, -1)


def refuse_non_finite(inputs: Mapping[str, Tensor], case: Case) -> None:
    for name in sorted(inputs.keys() & {"pixel_values", "inputs_embeds"}):
        value = case.inputs[name]
        if name == "inputs_embeds" and case.rows:
            value = value[case.rows.real.to(value.device)]
        if not torch.isfinite(value).all():
            raise MalformedTensor(name, "holds NaN or infinity")
