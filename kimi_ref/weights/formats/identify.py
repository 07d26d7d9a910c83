"""Which format a stored matrix is in.

Its own tensors decide, since configs' lists of exceptions are incomplete, and a converter may leave
its source's config in place. A config adds what shapes cannot show, and holds the tensors to the
sizes that it states.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kimi_ref.weights.formats.awq import Awq
from kimi_ref.weights.formats.base import FLOATS, Format, Header, TensorShape
from kimi_ref.weights.formats.fp8 import Fp8
from kimi_ref.weights.formats.gptq import Gptq
from kimi_ref.weights.formats.int8 import Int8
from kimi_ref.weights.formats.mlx_affine import MlxAffine
from kimi_ref.weights.formats.mxfp4 import Mxfp4
from kimi_ref.weights.formats.mxfp8 import Mxfp8
from kimi_ref.weights.formats.nvfp4 import Nvfp4
from kimi_ref.weights.formats.packed_int import PackedInt
from kimi_ref.weights.formats.undecodable import UNKNOWN_PARTS, Undecodable

# Asked in this order, so each may leave the earlier ones' tensors out of its own test.
_KINDS = (Nvfp4, Mxfp4, Mxfp8, Fp8, PackedInt, Int8, Gptq, Awq, MlxAffine, Undecodable)
# Every format has one of these, beside or in place of `weight`.
MARKS = ("weight_packed", "weight_scale", "weight_scale_inv", "qweight", "scales")
PARTS = (
    *MARKS,
    *("weight", "weight_scale_2", "weight_global_scale", "weight_zero_point", "weight_shape"),
    *("weight_g_idx", "qzeros", "g_idx", "biases", *UNKNOWN_PARTS),
)
NarrowType = Literal["fp4", "fp8", "int8"]


class Scheme(NamedTuple):
    """A format that a config names, and what the inputs of such a matrix are rounded to."""

    format: Format
    activations: NarrowType | None = None


@dataclass(frozen=True)
class Quantisation:
    """What a checkpoint's configs say of it."""

    schemes: tuple[Scheme, ...] = ()
    kv_cache: NarrowType | None = None
    unknown: str | None = None  # a scheme that they name, for which there is no decoder
    transformed: bool = False  # the decoder's matrices were rotated, quantised or not
    unknown_key: str | None = None  # of a scheme that has a decoder

    def stating(self, found: Format) -> list[Scheme]:
        return [scheme for scheme in self.schemes if type(scheme.format) is type(found)]

    def activations_of(self, found: Format) -> set[NarrowType]:
        schemes = [s for s in self.stating(found) if found.as_stated(s.format) == found]
        return {scheme.activations for scheme in schemes if scheme.activations}


def identify(
    found: Mapping[str, Header], shape: TensorShape, stated: Quantisation
) -> Format | None:
    """The format of a matrix whose module holds the tensors `found`. None means plain floats."""
    for part in UNKNOWN_PARTS.keys() & found.keys():
        return Undecodable(scheme=UNKNOWN_PARTS[part])
    guess = next(filter(None, (kind.recognise(found, shape) for kind in _KINDS)), None)
    if guess and stated.unknown_key:
        return Undecodable(scheme=f"a quantisation config with {stated.unknown_key!s:.200}")
    options = [guess.as_stated(s.format) for s in stated.stating(guess)] if guess else []
    fitting = next((option for option in options if option.fits(found, shape)), None)
    if stated.unknown and not fitting:
        is_plain = "weight" in found and found["weight"].dtype in FLOATS
        if not is_plain or not found.keys().isdisjoint(MARKS):
            return Undecodable(scheme=stated.unknown)
    return fitting or (options[0] if options else guess)
