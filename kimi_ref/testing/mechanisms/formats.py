"""Inputs for the dequantisers. Scales differ widely, so each weight is judged on its own."""

from functools import partial
from typing import Any

import torch

from kimi_ref.testing.mechanisms.base import Draw, Mechanism
from kimi_ref.weights.formats import decode_fp8, decode_int4, decode_mxfp4

_GROUPED = {"rows": (1, 2, 3, 8, 17), "columns": (32, 64, 96, 160, 256)}
_BLOCK_SIDES = (1, 2, 5, 127, 128, 129, 192, 256, 257)


def _mxfp4(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(32, "columns")
    reach = min(d.exponent_range, 12 if d.dtype == torch.float16 else 125)  # or it overflows
    scale = d.integers(d.rows, d.columns // 32, low=127 - reach, high=128 + reach)
    return d.integers(d.rows, d.columns // 2, high=256).byte(), scale.byte(), d.dtype


def _int4(d: Draw) -> tuple[Any, ...]:
    d.require_multiple(32, "columns")
    packed = d.integers(d.rows, d.columns // 8, low=-(2**31), high=2**31).int()
    scale = 2 ** d.uniform(d.rows, d.columns // 32, low=-10, high=2)
    return packed, scale.bfloat16(), d.dtype


def _fp8(d: Draw) -> tuple[Any, ...]:
    codes = d.integers(d.rows, d.columns, high=127) + 128 * d.integers(d.rows, d.columns, high=2)
    blocks = -(-d.rows // d.block[0]), -(-d.columns // d.block[1])
    scale = 2 ** d.uniform(*blocks, low=-10, high=2)
    return codes.byte().view(torch.float8_e4m3fn), scale.float(), d.dtype, d.block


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
}
