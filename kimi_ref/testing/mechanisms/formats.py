"""Inputs for the dequantisers. Scales differ widely, so each weight is judged on its own."""

from functools import partial
from math import log2
from typing import Any

import torch
from torch import Tensor

from kimi_ref.testing.mechanisms.base import FLAG, Draw, Kinds, Mechanism, released
from kimi_ref.weights.formats import (
    decode_awq,
    decode_fp8,
    decode_gptq,
    decode_int4,
    decode_int4_asymmetric,
    decode_int8,
    decode_mlx_affine,
    decode_mxfp4,
    decode_mxfp8,
    decode_nvfp4,
)
from kimi_ref.weights.formats.codes import pack_bits

_GROUPED: dict[str, tuple[Any, ...]] = {"rows": (1, 2, 3, 8, 17), "columns": (32, 64, 96, 160, 256)}
# Where zero points or codes are packed across rows, the rows fill whole words.
_PACKED_ROWS: dict[str, tuple[Any, ...]] = {
    "rows": (32, 64, 96),
    "groups": (1, 2, 3),
    "group_size": (32, 64, 128),
}
_ANY_ROWS = _PACKED_ROWS | {"rows": _GROUPED["rows"]}
_BLOCK_SIDES = (1, 2, 5, 127, 128, 129, 192, 256, 257)


def _words(d: Draw, *shape: int) -> Tensor:
    return d.integers(*shape, low=-(2**31), high=2**31).int()


def _scales(d: Draw, *shape: int, stored: torch.dtype, largest_code: int) -> Tensor:
    """With `extreme`: of either sign, zero, and as small and as large as the products allow."""
    if not d.extreme:
        return (2 ** d.uniform(*shape, low=-10, high=2)).to(stored)
    types = [torch.finfo(dtype) for dtype in (stored, d.dtype)]
    low, high = log2(max(x.tiny for x in types)), log2(min(x.max for x in types) / largest_code)
    signs = d.integers(*shape, low=-2, high=6).sign()
    return (signs * 2 ** d.uniform(*shape, low=low, high=high - 1)).to(stored)


def _exponents(d: Draw) -> Tensor:
    """E8M0's codes, up to `exponent_range` from that of 1. Half lie at the ends of that range."""
    d.require_multiple(32, "columns")
    reach, shape = (
        min(d.exponent_range, 14 if d.dtype == torch.float16 else 127),
        (d.rows, d.columns // 32),
    )
    return (
        127 + d.integers(*shape, low=-2 * reach, high=2 * reach + 1).clamp(-reach, reach)
    ).byte()


def _zero_what_overflows(d: Draw, codes: Tensor, weights: Tensor) -> Tensor:
    """codes [out, n] as bytes; weights [out, in] what they decode to, in float64"""
    limit = torch.finfo(d.dtype if d.dtype.itemsize <= 4 else torch.float32).max
    return codes.masked_fill((weights.abs() > limit).view(*codes.shape, -1).any(-1), 0)


def _e4m3(d: Draw, *shape: int) -> Tensor:
    """Every code but NaN's."""
    codes = d.integers(*shape, high=127) + 128 * d.integers(*shape, high=2)
    return codes.byte().view(torch.float8_e4m3fn)


def _columns(d: Draw) -> int:
    d.require_multiple(32, "group_size")
    return d.groups * d.group_size


def _mxfp4(d: Draw) -> tuple[Any, ...]:
    scale, packed = _exponents(d), d.integers(d.rows, d.columns // 2, high=256).byte()
    return (
        _zero_what_overflows(d, packed, decode_mxfp4(packed, scale, torch.float64)),
        scale,
        d.dtype,
    )


def _int4(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(32, "columns")
    packed = _words(d, d.rows, d.columns // 8)
    return (
        packed,
        _scales(d, d.rows, d.columns // 32, stored=torch.bfloat16, largest_code=8),
        d.dtype,
    )


def _fp8(d: Draw) -> tuple[Any, ...]:
    blocks = -(-d.rows // d.block[0]), -(-d.columns // d.block[1])
    return (
        _e4m3(d, d.rows, d.columns),
        _scales(d, *blocks, stored=torch.float32, largest_code=448),
        d.dtype,
        d.block,
    )


def _mxfp8(d: Draw) -> tuple[Any, ...]:
    scale, weight = _exponents(d), _e4m3(d, d.rows, d.columns)
    codes = _zero_what_overflows(
        d, weight.view(torch.uint8), decode_mxfp8(weight, scale, torch.float64)
    )
    return codes.view(weight.dtype), scale, d.dtype


def _nvfp4(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(16, "columns")
    packed = d.integers(d.rows, d.columns // 2, high=256).byte()
    scale = d.integers(d.rows, d.columns // 16, high=127).byte().view(torch.float8_e4m3fn)
    least = -4 if d.dtype == torch.float16 or not d.extreme else -30
    return packed, scale, (2 ** d.uniform(low=least, high=2)).float(), d.dtype


def _int4_asymmetric(d: Draw) -> tuple[Any, ...]:
    packed, zero = _words(d, d.rows, _columns(d) // 8), _words(d, -(-d.rows // 8), d.groups)
    return (
        packed,
        _scales(d, d.rows, d.groups, stored=torch.bfloat16, largest_code=16),
        zero,
        d.dtype,
    )


def _int8(d: Draw) -> tuple[Any, ...]:
    weight = d.integers(d.rows, _columns(d), low=-128, high=128).char()
    zero = d.integers(d.rows, d.groups, low=-128, high=128).char() if d.zero_point else None
    return (
        weight,
        _scales(d, d.rows, d.groups, stored=torch.bfloat16, largest_code=256),
        zero,
        d.dtype,
    )


def _awq(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(8, "rows")
    qweight, qzeros = _words(d, _columns(d), d.rows // 8), _words(d, d.groups, d.rows // 8)
    return (
        qweight,
        qzeros,
        _scales(d, d.groups, d.rows, stored=torch.float16, largest_code=16),
        d.dtype,
    )


def _gptq(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(32, "rows")
    qweight = _words(d, _columns(d) * d.bits // 32, d.rows)
    # Kernels disagree on whether the highest stored zero point wraps round, so it is left out.
    qzeros = pack_bits(d.integers(d.groups, d.rows, high=2**d.bits - 1), d.bits)
    places = d.uniform(_columns(d)).argsort()
    g_idx = (places if d.act_order else places.sort().values) // d.group_size
    scales = _scales(d, d.groups, d.rows, stored=torch.float16, largest_code=2**d.bits)
    return qweight, qzeros, scales, g_idx.int(), d.dtype, d.bits


def _mlx_affine(d: Draw) -> tuple[Any, ...]:
    weight = _words(d, d.rows, _columns(d) * d.bits // 32).view(torch.uint32)
    # As MLX's quantiser leaves them: of either sign, with a bias that brings zero into range.
    scales = d.uniform(d.rows, d.groups, low=1, high=2) * d.normal(d.rows, d.groups).sign() / 64
    biases = -scales * d.uniform(d.rows, d.groups, low=0.3, high=0.7) * 2**d.bits
    return weight, scales.to(d.dtype), biases.to(d.dtype), d.dtype, d.bits


def _sides(text: Any) -> tuple[int, int]:
    """Of an expert's matrices, which are what the releases quantise."""
    return text.moe.latent_width or text.width, text.moe.expert_width


def _at_real_sides(unit: int, name: str = "columns", step: int = 1) -> Kinds:
    """Each side as the rows, then as the columns, with one `unit` of the other."""
    other = {} if step == 1 else {"group_size": step}
    return released(
        *(lambda c, n=n: {"rows": _sides(c)[n], name: 32 // step} | other for n in (0, 1)),
        *(lambda c, n=n: {"rows": unit, name: _sides(c)[n] // step} | other for n in (0, 1)),
    )


_EXTREME = {"extreme": (False, *FLAG)}
_EXPONENTS = {"exponent_range": (0, 4, 30, 125, 127)}
_decoder = partial(Mechanism, each_element=True, differentiable=False, real=_at_real_sides(2))
_grouped_decoder = partial(_decoder, real=_at_real_sides(32, "groups", 32))

MECHANISMS = {
    "mxfp4": _decoder(
        golden=decode_mxfp4,
        build=_mxfp4,
        choices=_GROUPED | _EXPONENTS,
    ),
    "int4": _decoder(golden=decode_int4, build=_int4, choices=_GROUPED | _EXTREME),
    "fp8": _decoder(
        golden=decode_fp8,
        build=_fp8,
        choices={"rows": _BLOCK_SIDES, "columns": _BLOCK_SIDES, "block": ((128, 128),)} | _EXTREME,
    ),
    "mxfp8": _decoder(golden=decode_mxfp8, build=_mxfp8, choices=_GROUPED | _EXPONENTS),
    "nvfp4": _decoder(
        golden=decode_nvfp4,
        build=_nvfp4,
        choices=_GROUPED | {"columns": (16, 32, 48, 96, 256)} | _EXTREME,
    ),
    "int4_asymmetric": _grouped_decoder(
        golden=decode_int4_asymmetric, build=_int4_asymmetric, choices=_ANY_ROWS | _EXTREME
    ),
    "int8": _grouped_decoder(
        golden=decode_int8, build=_int8, choices=_ANY_ROWS | {"zero_point": FLAG} | _EXTREME
    ),
    "awq": _grouped_decoder(golden=decode_awq, build=_awq, choices=_PACKED_ROWS | _EXTREME),
    "gptq": _grouped_decoder(
        golden=decode_gptq,
        build=_gptq,
        choices=_PACKED_ROWS | {"bits": (4, 8, 2, 3), "act_order": FLAG} | _EXTREME,
    ),
    # Its bias can cancel its product, so a weight is judged beside the rest of its row.
    "mlx_affine": _grouped_decoder(
        golden=decode_mlx_affine,
        build=_mlx_affine,
        choices=_ANY_ROWS | {"bits": (4, 8, 2, 3, 5, 6)},
        each_element=False,
    ),
}
