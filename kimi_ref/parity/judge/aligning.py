"""A dump, matched to the model's taps and cut into rows that line up with the golden model's."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit
from kimi_ref.model import Kimi
from kimi_ref.parity.dumps import Dump, MalformedTensor
from kimi_ref.parity.dumps.inputs import input_names
from kimi_ref.parity.judge.unrecognised import unrecognised
from kimi_ref.parity.taps.inputs import Case, plan_case, read_inputs, refuse_non_finite
from kimi_ref.parity.taps.table import Rows, Tap, tap_table, units_of
from kimi_ref.parity.taps.units import UnitRunner
from kimi_ref.weights.part import Part

# A budget drawn from one kept token's error would be noise, so the head runs on more.
EXTRA_LOGIT_ROWS = 32


class Frame(NamedTuple):
    """The rows of one kind of tap."""

    leading: tuple[int, ...]  # the axes that count them in a dump
    real: Tensor  # [R] not padding
    held: Tensor  # [R] real, and given by the dump
    token: Tensor | None  # [R] the last of the B * T tokens on which each depends


def _nests(shape: Iterable[int], leading: tuple[int, ...], row: tuple[int, ...]) -> bool:
    """Whether `shape` only joins or splits the expected axes, so that a reshape is safe."""
    ours, theirs = ({1, *accumulate(axes, mul)} for axes in (leading + row, shape))
    rows, size = math.prod(leading), math.prod(leading + row)
    if rows not in theirs or max(theirs) != size or 0 in theirs:
        return False
    inner_ours, inner_theirs = ({n for n in edges if n >= rows} for edges in (ours, theirs))
    inner = inner_ours <= inner_theirs or inner_theirs <= inner_ours
    return inner and {n for n in theirs if n <= rows} <= ours


class AlignedDump:
    """`taps` are those that the dump holds, and `judged` those of them in the chosen part."""

    def __init__(
        self,
        model: Kimi,
        dump: Dump,
        part: Part,
        padded: bool = False,
        as_given: bool = False,
        partial: bool = False,
    ) -> None:
        self.model, self.source, self.part, self.padded = model, dump, part, padded
        self.partial = partial  # its taps are all that the user asks about
        self.table, self.units = tap_table(model.config), units_of(model.config)
        inputs = input_names(dump)
        if inputs.keys() >= {"input_ids", "inputs_embeds"}:
            media_unknown = "pixel_values" not in inputs and self._has_placeholders()
            del inputs["input_ids" if media_unknown else "inputs_embeds"]
        self.taps = {n: tap for n, tap in self.table.items() if n in dump and n not in inputs}
        self.unrecognised = unrecognised(dump, self.table)
        self.judged = [tap for tap in self.taps.values() if part.holds(tap.module)]
        if not self.judged:
            raise InputError(self._nothing_to_judge())
        self.incomplete = False  # an input is absent, and NaN stands for what it would give
        self.case = self._plan(inputs, as_given)
        self.head_positions = self._head_positions()
        self._frames: dict[Rows, Frame] = {}
        self._recent: dict[str, Tensor] = {}
        for tap in self.taps.values():
            self._stored_rows(tap)
        self.in_order = list(self.table.values())  # of execution
        self.order = {name: n for n, name in enumerate(self.table)}
        self.held_in: dict[int, list[Tap]] = {n: [] for n in range(len(self.units))}
        self.choices_in: dict[int, list[Tap]] = {n: [] for n in range(len(self.units))}
        for tap in self.table.values():
            if tap.name in self.taps:
                self.held_in[tap.unit].append(tap)
            if tap.kind == "choice":
                self.choices_in[tap.unit].append(tap)
        self.runner = UnitRunner(self.case)

    @property
    def whole(self) -> "AlignedDump":
        """The dump of all the tokens. A sample of them is a subclass."""
        return self

    def origin(self, tap: Tap) -> Tensor:
        """[R] each row's place among the whole dump's B * T tokens, or else among its rows."""
        frame = self.frame(tap)
        return (
            torch.arange(len(frame.real)).to(self.model.device)
            if frame.token is None
            else frame.token
        )

    def mixing(self, layer: nn.Module, unit: int, arithmetic: Any) -> AbstractContextManager[None]:
        """Lasts for one run of a copy of a layer. A sample brings in the other tokens here."""
        return nullcontext()

    def page_components(self, unit: int, inside: Any) -> list[Any]:
        """What some pages of keys add to a layer's attention. Only a sample suspects any."""
        return []

    def _has_placeholders(self) -> bool:
        token = self.model.config.media_token_id
        return token is not None and bool((self.source["input_ids"] == token).any())

    def _nothing_to_judge(self) -> str:
        if self.taps:
            return "nothing to judge: none of its taps is in the chosen part"
        listed = "".join(
            f"\n  {name!r}" + (f": did you mean {near[0]}?" if near else "")
            for name, near in list(self.unrecognised.items())[:8]
        )
        return (
            f"nothing to judge: it holds no tap that this model has (see `kimi-ref taps`){listed}"
        )

    def _plan(self, names: dict[str, str], as_given: bool) -> Case:
        given = read_inputs(self.model, self.source, names)
        inputs, unknown = dict(given), torch.tensor(torch.nan)
        halves = {self.units[tap.unit].half for tap in self.taps.values()}
        if "text" in halves and not given.keys() & {"input_ids", "inputs_embeds"}:
            self._do_without("input_ids", "text")
            tokens = self._token_shape(given.get("attention_mask"))
            inputs["inputs_embeds"] = unknown.expand(*tokens, self.model.config.text.width)
        if "vision" in halves and "grid_thws" not in given:
            raise InputError("grid_thws: missing, and the vision taps cannot be judged without it")
        case = plan_case(self.model, inputs, self.padded, by_positions=not as_given)
        refuse_non_finite(given, case)
        if (vision := self.model.config.vision) and case.grids and "pixel_values" not in given:
            if "vision" in halves or case.prompt:
                self._do_without("pixel_values", "vision")
            side = vision.patch_size
            case.inputs["pixel_values"] = unknown.expand(case.patches, 3, side, side)
        if "inputs_embeds" in inputs and any(tap.rows == "ids" for tap in self.taps.values()):
            raise InputError("input_ids: missing, and embed_tokens cannot be judged without it")
        return case

    def _do_without(self, name: str, half: str) -> None:
        inputs = [tap for tap in self.taps.values() if tap.kind == "input"]
        if self.part.whole and not any(self.units[tap.unit].half == half for tap in inputs):
            raise InputError(
                f"{name}: missing. A dump needs the inputs that the backend ran on, "
                "or a `<module>.input` tap to start from"
            )
        self.incomplete = True

    def _token_shape(self, mask: Tensor | None) -> tuple[int, ...]:
        if mask is not None:
            return tuple(torch.atleast_2d(mask).shape[:2])
        shapes = [
            shape[: -len(tap.shape)] or (shape[0] // math.prod(tap.shape),)  # a flat tap
            for name, tap in self.taps.items()
            if tap.rows in ("tokens", "logits") and (shape := self.source.shape(name))
        ]
        tokens = (1, 1, *max(shapes, key=len, default=()))[-2:]
        check_limit("taps", math.prod(tokens), "tokens")
        return tokens

    def _head_positions(self) -> Tensor | None:
        if (kept := self.case.logit_positions) is None:
            return None
        assert self.case.layout
        last = self.case.layout.real.shape[1] - 1
        extra = torch.linspace(0, last, min(EXTRA_LOGIT_ROWS, last + 1)).round().to(kept)
        return torch.cat([kept, extra.expand(len(kept), -1)], dim=1)

    def frame(self, tap: Tap) -> Frame:
        return self.frame_of(tap.rows)

    def frame_of(self, rows: Rows) -> Frame:
        if rows not in self._frames:
            self._frames[rows] = self._frame(rows)
        return self._frames[rows]

    def _frame(self, rows: Rows) -> Frame:
        case, device = self.case, self.model.device
        if rows in ("patches", "merged"):
            count = case.patches if rows == "patches" else sum(case.counts)
            real = torch.ones(count, dtype=torch.bool, device=device)
            return Frame((count,), real, real, None)
        assert case.layout
        real = case.layout.real
        token = torch.arange(real.numel(), device=device).view_as(real)
        if rows == "ids":  # engines embed some other id where media will go
            ids = case.inputs["input_ids"].to(device)
            real = case.inputs.get("attention_mask", torch.ones_like(ids)).to(real)
            real = real & (ids != self.model.config.media_token_id) if case.prompt else real
            return Frame(tuple(ids.shape), real.flatten(), real.flatten(), None)
        if rows == "sequences" and case.forest:
            last = token.new_tensor(case.forest.last_rows)
            return Frame((len(last),), last >= 0, last >= 0, last)
        if rows == "sequences":
            packed = case.layout.cu_seqlens
            last = token[:, -1] if packed is None else (packed[1:].to(device) - 1).clamp(min=0)
            real = real.any(1) if packed is None else packed.diff().to(device) > 0
            return Frame((len(last),), real, real, last)
        held, leading = real, tuple(real.shape)
        if rows == "logits" and (positions := self.head_positions) is not None:
            assert case.logit_positions is not None
            leading = tuple(case.logit_positions.shape)
            real, token = real.gather(1, positions), token.gather(1, positions)
            held = real & (torch.arange(real.shape[1], device=device) < leading[1])
        return Frame(leading, real.flatten(), held.flatten(), token.flatten())

    def _stored_rows(self, tap: Tap) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The leading axes and the row shape with which the dump stores a tap."""
        frame, shape, row = self.frame(tap), tuple(self.source.shape(tap.name)), tap.shape
        if ".indexer." in tap.name and tap.kind == "choice" and shape and shape[-1]:
            # Any width will do, since unused slots hold -1.
            counts = (math.prod(frame.leading), int(frame.held.sum()))
            flat = [(shape[0] // n,) for n in counts if len(shape) == 1 and shape[0] % n == 0]
            row = flat[0] if flat else shape[-1:]
        if self.padded and tap.rows == "logits" and len(shape) > 1 and shape[-1] > row[0]:
            row = (shape[-1],) if tap.kind == "output" else row  # a padded vocabulary
        options = [frame.leading, (int(frame.held.sum()),)]  # the second: padding left out
        if (batch_rows := self.case.packed_rows) > 1 and len(frame.leading) > 1:
            options.append((batch_rows, frame.leading[1] // batch_rows))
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

    def value(self, tap: Tap) -> Tensor:
        """A tap as [R, width] in the dump's dtype, with zeros in rows that the dump leaves out."""
        if tap.name not in self._recent:
            self._recent = {n: v for n, v in self._recent.items() if self.table[n].unit == tap.unit}
            self._recent[tap.name] = self.read(tap)
        return self._recent[tap.name]

    def is_unordered(self, tap: Tap) -> bool:
        """Routing weights come in any order, unless the dump also says whose they are."""
        return tap.kind == "weights" and tap.name.replace("_weight", "_idx") not in self.taps

    def lined_up(self, tap: Tap, ours: Tensor) -> Tensor:
        """`value`, with unordered routing weights put in the order of ours."""
        value = self.value(tap)
        if self.is_unordered(tap):
            return value.sort(-1).values.gather(-1, ours.argsort(-1).argsort(-1))
        return value

    def read(self, tap: Tap, copy: bool = True) -> Tensor:
        """`value`, read afresh. Without `copy` it may be a view of the dump's file."""
        frame, (leading, row) = self.frame(tap), self._stored_rows(tap)
        value = self.source[tap.name] if copy else self.source.entries[tap.name].read()
        value = value.to(self.model.device)
        if value.is_complex() or value.dtype == torch.bool:
            raise MalformedTensor(tap.name, f"expected real numbers, got {value.dtype}")
        if tap.kind == "choice":  # what is not a whole number becomes an invalid choice
            exact = value.double()
            value = torch.where(
                (exact == exact.round()) & (exact.abs() < 2**40), exact, 2**40
            ).long()
        elif not value.is_floating_point():
            raise MalformedTensor(tap.name, f"expected floats, got {value.dtype}")
        value = value.reshape(*leading, math.prod(row))
        value = value if tap.kind == "choice" else value[..., : math.prod(tap.shape)]
        value = value.float() if value.dtype.itemsize == 1 else value
        if math.prod(leading) < math.prod(frame.leading):
            spread = value.new_zeros(len(frame.held), value.shape[-1])
            return spread.index_put_((frame.held,), value)
        if len(leading) == len(frame.leading):
            value = value[..., : frame.leading[-1], :]
        value = value.flatten(0, -2)[: math.prod(frame.leading)]
        if (forest := self.case.forest) and tap.name.endswith("indexer.topk_idx"):
            keys = forest.ancestors(torch.arange(len(value), device=value.device), value)
            # As without traffic, a later key is hidden, and one outside the run is invalid.
            value = keys.where((value >= -1) & (value < len(value)), value)
        if len(value) == len(frame.held):
            return value
        spread = value.new_zeros(
            frame.leading[0], len(frame.held) // frame.leading[0], value.shape[1]
        )
        spread[:, : frame.leading[1]] = value.view(*frame.leading, -1)
        return spread.flatten(0, 1)
