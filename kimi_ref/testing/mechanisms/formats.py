"""Inputs for the dequantisers. Scales differ widely, so each weight is judged on its own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kimi_ref.testing.mechanisms.base import FLAG, Draw, Mechanism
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


def _scales(d: Draw, *shape: int) -> Tensor:
    return 2 ** d.uniform(*shape, low=-10, high=2)


def _e4m3(d: Draw, *shape: int) -> Tensor:
    """Every code but NaN's."""
    codes = d.integers(*shape, high=127) + 128 * d.integers(*shape, high=2)
    return codes.byte().view(torch.float8_e4m3fn)


def _columns(d: Draw) -> int:
    d.require_multiple(32, "group_size")
    return d.groups * d.group_size


def _mxfp4(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(32, "columns")
    reach = min(d.exponent_range, 12 if d.dtype == torch.float16 else 125)  # or it overflows
    scale = d.integers(d.rows, d.columns // 32, low=127 - reach, high=128 + reach)
    return d.integers(d.rows, d.columns // 2, high=256).byte(), scale.byte(), d.dtype


def _int4(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(32, "columns")
    packed = _words(d, d.rows, d.columns // 8)
    return packed, _scales(d, d.rows, d.columns // 32).bfloat16(), d.dtype


def _fp8(d: Draw) -> tuple[Any, ...]:
    blocks = -(-d.rows // d.block[0]), -(-d.columns // d.block[1])
    return _e4m3(d, d.rows, d.columns), _scales(d, *blocks).float(), d.dtype, d.block


def _mxfp8(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(32, "columns")
    scale = d.integers(d.rows, d.columns // 32, low=122, high=134)  # float16 holds every product
    return _e4m3(d, d.rows, d.columns), scale.byte(), d.dtype


def _nvfp4(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(16, "columns")
    packed = d.integers(d.rows, d.columns // 2, high=256).byte()
    scale = d.integers(d.rows, d.columns // 16, low=1, high=127).byte().view(torch.float8_e4m3fn)
    return packed, scale, (2 ** d.uniform(low=-4, high=2)).float(), d.dtype


def _int4_asymmetric(d: Draw) -> tuple[Any, ...]:
    packed, zero = _words(d, d.rows, _columns(d) // 8), _words(d, -(-d.rows // 8), d.groups)
    return packed, _scales(d, d.rows, d.groups).bfloat16(), zero, d.dtype


def _int8(d: Draw) -> tuple[Any, ...]:
    weight = d.integers(d.rows, _columns(d), low=-128, high=128).char()
    zero = d.integers(d.rows, d.groups, low=-128, high=128).char() if d.zero_point else None
    return weight, _scales(d, d.rows, d.groups).bfloat16(), zero, d.dtype


def _awq(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(8, "rows")
    qweight, qzeros = _words(d, _columns(d), d.rows // 8), _words(d, d.groups, d.rows // 8)
    return qweight, qzeros, _scales(d, d.groups, d.rows).half(), d.dtype


def _gptq(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(32, "rows")
    qweight = _words(d, _columns(d) * d.bits // 32, d.rows)
    # Kernels disagree on whether the highest stored zero point wraps round, so it is left out.
    qzeros = pack_bits(d.integers(d.groups, d.rows, high=2**d.bits - 1), d.bits)
    places = d.uniform(_columns(d)).argsort()
    g_idx = (places if d.act_order else places.sort().values) // d.group_size
    return qweight, qzeros, _scales(d, d.groups, d.rows).half(), g_idx.int(), d.dtype, d.bits


def _mlx_affine(d: Draw) -> tuple[Any, ...]:
    weight = _words(d, d.rows, _columns(d) * d.bits // 32).view(torch.uint32)
    # As MLX's quantiser leaves them: of either sign, with a bias that brings zero into range.
    scales = d.uniform(d.rows, d.groups, low=1, high=2) * d.normal(d.rows, d.groups).sign() / 64
    biases = -scales * d.uniform(d.rows, d.groups, low=0.3, high=0.7) * 2**d.bits
    return weight, scales.to(d.dtype), biases.to(d.dtype), d.dtype, d.bits


_decoder = partial(Mechanism, each_element=True, differentiable=False)

MECHANISMS = {
    "mxfp4": _decoder(
        golden=decode_mxfp4,
        build=_mxfp4,
        choices={**_GROUPED, "exponent_range": (0, 4, 30, 125)},
    ),
    "int4": _decoder(golden=decode_int4, build=_int4, choices=_GROUPED),
    "fp8": _decoder(
        golden=decode_fp8,
        build=_fp8,
        choices={"rows": _BLOCK_SIDES, "columns": _BLOCK_SIDES, "block": ((128, 128),)},
    ),
    "mxfp8": _decoder(golden=decode_mxfp8, build=_mxfp8, choices=_GROUPED),
    "nvfp4": _decoder(
        golden=decode_nvfp4, build=_nvfp4, choices=_GROUPED | {"columns": (16, 32, 48, 96, 256)}
    ),
    "int4_asymmetric": _decoder(
        golden=decode_int4_asymmetric, build=_int4_asymmetric, choices=_ANY_ROWS
    ),
    "int8": _decoder(golden=decode_int8, build=_int8, choices=_ANY_ROWS | {"zero_point": FLAG}),
    "awq": _decoder(golden=decode_awq, build=_awq, choices=_PACKED_ROWS),
    "gptq": _decoder(
        golden=decode_gptq,
        build=_gptq,
        choices=_PACKED_ROWS | {"bits": (4, 8, 2, 3), "act_order": FLAG},
    ),
    # Its bias can cancel its product, so a weight is judged beside the rest of its row.
    "mlx_affine": _decoder(
        golden=decode_mlx_affine,
        build=_mlx_affine,
        choices=_ANY_ROWS | {"bits": (4, 8, 2, 3, 5, 6)},
        each_element=False,
    ),
}
