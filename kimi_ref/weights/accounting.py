"""Accounts for every tensor of a checkpoint, from headers alone."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from kimi_ref.config import Config
from kimi_ref.weights.formats import Blocking, Header, Shape, stored_kind, stored_parts
from kimi_ref.weights.names import UNUSED, weight_shapes
from kimi_ref.weights.part import Part

FLOATS = ("BF16", "F16", "F32", "F64")


class Problem(NamedTuple):
    kind: Literal["missing", "extra", "misshapen"]
    name: str
    detail: str = ""


def _fits(name: str, found: Header, wanted: Header) -> bool:
    if name.endswith("A_log"):  # one per head: [1, 1, H, 1], or flat and perhaps padded
        (heads,) = wanted.shape
        fits = found.shape == (1, 1, heads, 1) or (
            len(found.shape) == 1 and found.shape >= (heads,)
        )
    else:
        fits = found.shape == wanted.shape
    kinds = (FLOATS, ("I32", "I64") if name.endswith("_shape") else (), (wanted.dtype,))
    return fits and any(found.dtype in kind and wanted.dtype in kind for kind in kinds)


def _wanted(
    name: str, shape: Shape, headers: Mapping[str, Header], blocking: Blocking
) -> dict[str, Header]:
    kind = stored_kind(name, headers) if len(shape) == 2 else None
    return stored_parts(kind, shape, blocking) if kind else {"": Header(shape, "BF16")}


def find_problems(
    config: Config, headers: Mapping[str, Header], blocking: Blocking, part: Part
) -> Iterator[Problem]:
    unclaimed = set(headers)
    for weight, shape in weight_shapes(config):
        needed = part.holds(weight)
        for suffix, wanted in _wanted(weight, shape, headers, blocking).items():
            name = weight + suffix
            unclaimed.discard(name)
            if (found := headers.get(name)) is None:
                if needed:
                    yield Problem("missing", name)
            elif found != wanted and not _fits(name, found, wanted):
                dtype = "a float type" if wanted.dtype in FLOATS else wanted.dtype
                detail = (
                    f"is {list(found.shape)} {found.dtype}, not {list(wanted.shape)} in {dtype}"
                )
                yield Problem("misshapen", name, detail)
    yield from (Problem("extra", name) for name in sorted(unclaimed) if not name.endswith(UNUSED))
