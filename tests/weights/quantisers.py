"""Honest quantisers, each a function from a matrix to its decoded values."""

from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.weights.formats import E2M1


def rounded(x, bits, dims, clip=1.0):
    top = 2 ** (bits - 1) - 1
    scale = clip * x.abs().amax(dims, keepdim=True) / top
    return (x / scale).nan_to_num(0).round().clamp(-top, top) * scale


def in_groups(x, bits, group=32, clip=1.0):
    return rounded(x.unflatten(1, (-1, group)), bits, 2, clip).flatten(1)


class Codes(NamedTuple):
    """(codes - zeros) * scales * overall, so that a test can break any one of them."""

    codes: Tensor  # [rows, groups, group]
    scales: Tensor  # [rows, groups, 1]
    zeros: Tensor | float = 0.0
    overall: Tensor | float = 1.0

    def decoded(self, **changes):
        codes, scales, zeros, overall = self._replace(**changes)
        return ((codes - zeros) * scales * overall).flatten(1)


def asymmetric(x, bits=4, group=32):
    groups = x.unflatten(1, (-1, group))
    low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
    scales = ((high - low) / (2**bits - 1)).clamp(min=1e-30)
    zeros = (-low / scales).round()
    return Codes((groups / scales + zeros).round().clamp(0, 2**bits - 1), scales, zeros)


def nvfp4(x):
    groups, overall = x.unflatten(1, (-1, 16)), x.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2, True) / 6 / overall).to(torch.float8_e4m3fn).to(x.dtype)
    levels = torch.tensor(E2M1, dtype=x.dtype)
    sizes = (groups / scales / overall).nan_to_num(0).abs()
    codes = levels[torch.bucketize(sizes, (levels[1:] + levels[:-1]) / 2)] * groups.sign()
    return Codes(codes, scales, overall=overall)


def gptq(x, inputs, bits=4, group=32, damping=0.01):
    """Rounds column by column, and has the later columns make up for each one's error."""
    hessian = inputs.T @ inputs
    hessian += damping * hessian.diag().mean() * torch.eye(len(hessian))
    inverse = torch.linalg.cholesky(torch.linalg.inv(hessian), upper=True)
    x = x.T.clone()
    for start in range(0, len(x), group):
        end, errors = start + group, []
        _, scales, zeros, _ = asymmetric(x[start:end].T, bits, group)
        scales, zeros = scales.flatten(), zeros.flatten()
        for n in range(start, end):
            level = ((x[n] / scales + zeros).round().clamp(0, 2**bits - 1) - zeros) * scales
            errors.append((x[n] - level) / inverse[n, n])
            x[n + 1 : end] -= inverse[n, n + 1 : end, None] * errors[-1]
            x[n] = level
        x[end:] -= inverse[start:end, end:].T @ torch.stack(errors)
    return x.T.contiguous()
