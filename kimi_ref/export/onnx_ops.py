"""Sigmoid and softplus from other ONNX operators, so that small results keep their digits.

However small the result, ONNX Runtime's Sigmoid is off by up to 1e-7, OpenVINO's SoftPlus by 2e-6.
KDA's log decay is such a result, and its state adds the error up from token to token.
"""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18 as op


def _number(value: float) -> Any:
    return op.Constant(value_float=value)


def sigmoid(x: Any) -> Any:
    return op.Reciprocal(op.Add(op.Exp(op.Neg(x)), _number(1.0)))


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """relu(x) + log1p(u), with u = exp(-|x|). ONNX has no log1p: it is 2 atanh(u / (2 + u))."""
    assert beta == 1
    u = op.Exp(op.Neg(op.Abs(x)))
    s = op.Div(u, op.Add(u, _number(2.0)))
    square, series = op.Mul(s, s), _number(2 / 15)  # s <= 1/3, so later terms are below 2e-9
    for odd in range(13, 0, -2):
        series = op.Add(op.Mul(series, square), _number(2 / odd))
    return op.Add(op.Relu(x), op.Mul(s, series))


TRANSLATIONS: dict[Callable, Any] = {
    torch.ops.aten.sigmoid.default: sigmoid,
    torch.ops.aten.softplus.default: softplus,
}
