"""A port's own weights: how far each is from the source's, and the golden model running on them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.parity.port_weights.distance import FAR, compare, distance, explain
from kimi_ref.progress import progress
from kimi_ref.weights.config.write import release_like
from kimi_ref.weights.formats import FLOATS, Header, Shape
from kimi_ref.weights.loading.accounting import find_problems
from kimi_ref.weights.loading.foreign import open_foreign
from kimi_ref.weights.loading.held import Held, row_blocks
from kimi_ref.weights.loading.loader import Origin, build, origin_of
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.names import parameter_of, weight_of, weight_shapes
from kimi_ref.weights.part import Part, is_vision, layer_of

_EXPLAINED = 256  # suspects that are searched for a known slip; a wrong repack makes thousands
_WHOLE = 2**25  # values up to which that search reads all of a tensor
_NEARLY_ALL = 0.85


class WeightResult(NamedTuple):
    name: str
    distance: float  # L2 error over the source's norm; 1 where the two cannot be compared
    suspect: bool
    note: str | None = None


class _Overlay:
    """The port's weights where they can be used, else the model's, as a source of plain floats."""

    def __init__(self, held: Held, port: Weights) -> None:
        self.held, self.port = held, port
        self.headers = {name: Header(shape, "F64") for name, shape in weight_shapes(port.config)}
        self.usable = {name for name in self.headers if self.stored_shape(name)}

    def stored_shape(self, name: str) -> Shape | None:
        headers = self.port.source.headers
        if self.port.format(name):
            return self.headers[name].shape
        return headers[name].shape if name in headers else None

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        if name not in self.usable:
            return self.held.read(name, rows=rows)
        shape = self.headers[name].shape
        rows = slice(*rows.indices(shape[0]))  # an engine may pad its vocabulary
        if name.endswith("A_log") or (self.stored_shape(name) or ())[1:] == shape[1:]:
            return self.port.read(name, rows=rows)
        return self.port.read(name).reshape(shape)[rows]


def _same_layout(name: str, found: Shape, wanted: Shape) -> bool:
    """Whether they differ only in axes of size one, flattening, or a padded vocabulary."""
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        return found[1:] == wanted[1:] and found >= wanted
    squeezed = [[size for size in shape if size != 1] for shape in (found, wanted)]
    return bool(found) and (
        squeezed[0] == squeezed[1] or found == (wanted[0], math.prod(wanted[1:]))
    )


def _unusable(overlay: _Overlay, part: Part) -> Iterator[WeightResult]:
    """Tensors that have no place in the model, or do not fit theirs."""
    port, source = overlay.port, overlay.port.source
    released = {theirs: ours for ours, theirs in getattr(source, "spelling", {}).items()}
    for kind, stored, detail in find_problems(port, Part()):
        name = weight_of(released.get(stored, stored))
        if kind == "extra":
            yield WeightResult(stored, 1.0, False, "not a weight of this model, so not compared")
        elif kind != "undecodable" and name in overlay.usable:
            found, wanted = source.headers.get(name), overlay.headers[name].shape
            if found and not port.format(name):
                if found.dtype not in FLOATS:
                    raise InputError(f"{port.where}: {stored}: {found.dtype} cannot be decoded")
                if _same_layout(name, found.shape, wanted):
                    continue
            elif kind == "misshapen" and not (found and found.shape == wanted[::-1] != wanted):
                raise InputError(f"{port.where}: {stored} {detail}; pass it decoded instead")
            overlay.usable.remove(name)
            note = f"{stored} is absent" if kind == "missing" else detail
            if found and found.shape == wanted[::-1] != wanted:
                note = f"transposed: {detail}"
            if part.holds(name):
                yield WeightResult(name, 1.0, True, note)


def _dropped(names: list[str], present: set[str], whole: bool) -> Iterator[str]:
    """What is absent from a whole checkpoint, or from an otherwise complete piece of a subset."""
    regions: dict[object, list[str]] = defaultdict(list)
    for name in names:
        regions[is_vision(name), None if whole else layer_of(name)].append(name)
    for members in regions.values():
        there = [name for name in members if name in present]
        kinds = [{parameter_of(name)[0] for name in some} for some in (there, members)]
        share = min(len(there) / len(members), len(kinds[0]) / len(kinds[1]))
        if there and (whole or share >= _NEARLY_ALL):
            yield from (name for name in members if name not in present)


def _compared(overlay: _Overlay, name: str) -> WeightResult:
    blocks = row_blocks(overlay.headers[name].shape)
    far, fault = compare((overlay.read(name, r), overlay.held.read(name, rows=r)) for r in blocks)
    if not fault and far > 2**-22 and name.endswith("e_score_correction_bias"):
        fault = "rounded from float32, which ties experts that the source tells apart"
    return WeightResult(name, far, fault is not None, fault)


def _explained(overlay: _Overlay, results: list[WeightResult]) -> Iterator[WeightResult]:
    @cache
    def openings(shape: Shape) -> tuple[list[str], Tensor]:
        """The first values of each of the source's weights of this shape."""
        names = [result.name for result in results if overlay.headers[result.name].shape == shape]
        rows = slice(math.ceil(64 / math.prod(shape[1:])))
        return names, torch.stack([overlay.held.read(n, rows=rows).flatten()[:64] for n in names])

    left = _EXPLAINED
    for result in results:
        if result.suspect and (left := left - 1) >= 0:
            shape = overlay.headers[result.name].shape
            rows = slice(None) if math.prod(shape) <= _WHOLE else next(row_blocks(shape))
            port, source = (
                overlay.read(result.name, rows),
                overlay.held.read(result.name, rows=rows),
            )
            if not port.isfinite().all():
                overlay.usable.remove(result.name)
            elif note := explain(port, source):
                result = result._replace(note=note)
            else:
                (names, firsts), first = openings(shape), port.flatten()[:64]
                best = int((firsts - first).norm(dim=1).argmin())
                near = min(FAR, result.distance / (3 if len(first) == 64 else 30))
                if names[best] != result.name and distance(first, firsts[best]) < near:
                    result = result._replace(note=f"holds the source's {names[best]}")
        yield result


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
    origin = origin_of(model)
    part = part or (origin.part if origin else Part())
    port, whole = open_foreign(weights, model.config, part)
    overlay = _Overlay(Held(model), port)
    names = [name for name in overlay.headers if part.holds(name)]
    if overlay.usable.isdisjoint(names):
        raise InputError(f"{port.where}: holds none of the model's weights, such as {names[-1]}")
    note = "dropped: the port holds its neighbours, but not this"
    odd = [WeightResult(name, 1.0, True, note) for name in _dropped(names, overlay.usable, whole)]
    odd += _unusable(overlay, part)
    usable = [name for name in names if name in overlay.usable]
    results = [_compared(overlay, name) for name in progress(usable, "comparing weights")]
    results = [*odd, *_explained(overlay, results)]
    mixed = Weights(port.where, model.config, overlay)
    origin = origin or Origin(release_like(model.config).release, mixed, Part())
    return build(replace(origin, weights=mixed), model.config, model.dtype, model.device), results
