"""Judges each of a port's weights against the source's."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.port_weights.faults import UNEXPLAINED, UNRELATED, Fault, distance
from kimi_ref.parity.port_weights.folds import Folds
from kimi_ref.parity.port_weights.overlay import Overlay
from kimi_ref.parity.port_weights.screening import nearest_rounding
from kimi_ref.parity.port_weights.slips import likeness, name_slip
from kimi_ref.parity.port_weights.tensor import WeightVerdict, compare_tensor
from kimi_ref.progress import progress
from kimi_ref.weights.loading.held import row_blocks
from kimi_ref.weights.loading.loader import origin_of
from kimi_ref.weights.part import Part

_WHOLE = 2**25  # values up to which the search for a known slip reads all of a tensor
_LARGE = 2**20  # values from which a cheap test of them all comes first
_FIRST_ROWS, _SAMPLED_ROWS, _FEW_ROWS = slice(256), slice(32), slice(16)
_OPENING = 256  # values by which a tensor is recognised under another's name
_PARTNERS = {"gate_proj": "up_proj", "up_proj": "gate_proj", "w1": "w3", "w3": "w1"}
_DEPTH = re.compile(r"(?<=layers\.)\d+|(?<=blocks\.)\d+")


class WeightResult(NamedTuple):
    name: str
    distance: float  # L2 error over the source's norm; 1 where the two cannot be compared
    suspect: bool
    note: str | None = None

    def entry(self) -> dict[str, Any]:
        """As a report holds it."""
        return self._asdict() | {"inconclusive": (self.note or "").startswith(UNEXPLAINED)}


class Judged(NamedTuple):
    name: str
    distance: float
    fault: Fault | None
    stored_as: str | None = None  # a format or a float type; None if it could not be read
    expected: float | None = None  # the distance that this format should cost
    folded_with: tuple[str, ...] = ()  # the weights with which it has traded scales

    def result(self) -> WeightResult:
        folded = self.folded_with and f"scales are folded with {' and '.join(self.folded_with)}"
        note = self.fault.note if self.fault else folded or None
        if self.fault and self.fault.kind == UNEXPLAINED:
            return WeightResult(self.name, self.distance, False, f"{UNEXPLAINED}: {note}")
        return WeightResult(self.name, self.distance, bool(self.fault), note)


def _partner(name: str) -> str | None:
    """An MLP's up, for its gate, and its gate, for its up."""
    module, _, matrix = name.removesuffix(".weight").rpartition(".")
    return f"{module}.{_PARTNERS[matrix]}.weight" if matrix in _PARTNERS else None


class _Judge:
    def __init__(self, overlay: Overlay) -> None:
        self.overlay, self.folds = overlay, Folds(overlay)
        self._opening = lru_cache(maxsize=2**13)(self._read_opening)

    def judge(self, name: str) -> Judged:
        judged = self._judge(name)
        if judged.fault and self.overlay.match_neurons(name):
            self.folds.forget()
            self._opening.cache_clear()
            judged = self._judge(name)
        if (rank := self.overlay.adapted.get(name)) and not judged.fault:
            note = f"a LoRA adapter of rank {rank} lies beside it, and changes what it computes"
            return judged._replace(fault=Fault("adapter", note))
        return judged

    def _quickly(self, name: str) -> WeightVerdict | None:
        """For a large matrix that is unchanged, or evenly rounded: the dear tests on a few rows."""
        overlay, grid, peaks = self.overlay, self.overlay.grid(name), list[float]()
        if overlay.is_unchanged(name):
            far, rows = 0.0, _FEW_ROWS  # there is only the format's cost to estimate
        elif grid and (found := nearest_rounding(overlay.quick_pairs(name), grid, peaks)):
            far, rows = found, _SAMPLED_ROWS
        else:
            return None
        pair = overlay.read(name, rows), overlay.source(name, rows)
        sample = compare_tensor([pair], grid, peaks=peaks)
        return None if sample.fault else sample._replace(distance=far)

    def _judge(self, name: str) -> Judged:
        overlay, source = self.overlay, self.folds.folded_source(name)
        doubt, folded_with = self.folds.doubt(name), tuple(self.folds.partners(name))
        rows = list(row_blocks(overlay.shape(name)))
        blocks = ((overlay.read(name, r), source(r)) for r in rows)
        is_large = len(overlay.shape(name)) == 2 and math.prod(overlay.shape(name)) >= _LARGE
        quick = self._quickly(name) if is_large and not folded_with else None
        far, fault, expected = quick or compare_tensor(blocks, overlay.grid(name), doubt)
        if folded_with and self._is_unfolded(name, source(_FIRST_ROWS)):
            note = f"lacks the scales that were folded into {folded_with[0]}"
            fault = Fault("missed-fold", note)
        elif fault:
            fault = self._described(name, fault)
        elif far > 2**-22 and name.endswith("e_score_correction_bias"):
            note = "rounded from float32, which ties experts that the source tells apart"
            fault = Fault("rounded-bias", note)
        return Judged(name, far, fault, overlay.stored_as(name), expected, folded_with)

    def _is_unfolded(self, name: str, folded: Tensor) -> bool:
        """Whether the port left a weight as it was, though it scaled that weight's neighbours."""
        port, source = self.overlay.read(name, _FIRST_ROWS), self.overlay.source(name, _FIRST_ROWS)
        missed, as_it_was = distance(port, folded), distance(port, source)
        return as_it_was < min(0.3, 0.8 * missed - self.folds.doubt(name))

    def _described(self, name: str, fault: Fault) -> Fault:
        overlay, shape = self.overlay, self.overlay.shape(name)
        rows = slice(None) if math.prod(shape) <= _WHOLE else next(row_blocks(shape))
        port, source = overlay.read(name, rows), self.folds.folded_source(name)(rows)
        if not port.isfinite().all() or fault.kind in ("low-rank", "zeroed"):
            return fault
        partner = _partner(name) if fault.gain else None
        other = self.folds.folded_source(partner)(rows) if partner else None
        named = name_slip(fault, port, source, overlay.grid(name), other)
        if named is fault and (mistaken := self._mistaken_for(name, port)):
            if mistaken == _partner(name):
                return Fault("gate-and-up-swapped", f"holds the source's {mistaken}")
            return Fault("another-tensor", f"holds the source's {mistaken}")
        # Against values that have nothing to do with the source's, any finer test is chance.
        unrelated = port.ndim > 1 and abs(likeness(port.flatten(), source.flatten())) < 0.2
        return UNRELATED if named is fault and unrelated else named

    @cached_property
    def _neighbours(self) -> dict[object, list[str]]:
        """The weights of one shape in one layer, and those of one name in every layer."""
        groups = defaultdict(list)
        for name in self.overlay.names:
            for key in self._places(name):
                groups[key].append(name)
        return groups

    def _places(self, name: str) -> tuple[object, object]:
        shape = self.overlay.shape(name)
        return (shape, *_DEPTH.findall(name)), (shape, _DEPTH.sub("", name))

    def _read_opening(self, name: str) -> Tensor:
        rows = slice(math.ceil(_OPENING / math.prod(self.overlay.shape(name)[1:])))
        return self.overlay.source(name, rows).flatten()[:_OPENING].clone()

    def _mistaken_for(self, name: str, port: Tensor) -> str | None:
        names = [name, *(other for key in self._places(name) for other in self._neighbours[key])]
        openings, first = torch.stack(list(map(self._opening, names))), port.flatten()[:_OPENING]
        if port.ndim > 1 and len(first) >= 64:
            misses, near = 1 - likeness(openings, first), 0.3
        else:  # a norm's signs are all alike
            misses, near = (openings - first).norm(dim=1) / first.norm(), 0.01
        best = int(misses.argmin())
        return names[best] if misses[best] < min(near, float(misses[0]) / 3) else None


def judge_weights(overlay: Overlay) -> Iterator[Judged]:
    """Each weight of the part that the port holds, or should."""
    yield from (Judged(name, 1.0, fault) for name, fault in overlay.faults.items())
    judge, unusable = _Judge(overlay), []
    for name in progress([n for n in overlay.names if n in overlay.usable], "comparing weights"):
        yield (judged := judge.judge(name))
        if judged.fault and judged.fault.kind == "not-finite":
            unusable.append(name)
    overlay.usable.difference_update(unusable)


def loaded_part(model: Kimi) -> Part:
    return origin.part if (origin := origin_of(model)) else Part()


@torch.no_grad()
def compare_weights(
    model: Kimi, weights: Any, part: Part | None = None
) -> tuple[Kimi, list[WeightResult]]:
    """The golden model on a port's weights, and each one's distance from the source's.

    Args:
        weights: a checkpoint folder, a safetensors file, a mapping or a module, under the released
            names or transformers'. What it lacks, or holds in an unusable shape, is the source's.
        part: compare only this part. By default, the part that the model was loaded for.
    """
    overlay = Overlay(model, weights, part or loaded_part(model))
    if overlay.is_pruned:
        raise InputError(
            f"{overlay.port.where}: has fewer experts than the source, so it is another model. "
            "Check it with `compare`, and judge a port against it as the source"
        )
    results = [judged.result() for judged in judge_weights(overlay)]
    note = "not a weight of this model, so not compared"
    results += [WeightResult(name, 1.0, False, note) for name in overlay.foreign]
    return overlay.build(), results
