"""Round-to-nearest encoders for the formats that `formats.py` decodes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.weights.formats.decoders import E2M1, Blocking

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def encode_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] -> packed uint8 [out, in / 2], scale uint8 [out, in / 32]"""
    groups = weight.double().unflatten(-1, (-1, Blocking.group))
    power = (groups.abs().amax(-1) / E2M1[-1]).log2().ceil().clamp(-127, 127)
    levels = torch.tensor(E2M1, dtype=torch.float64, device=weight.device)
    codes = torch.bucketize(groups.abs() / power.exp2()[..., None], (levels[1:] + levels[:-1]) / 2)
    codes = (codes + 8 * groups.signbit()).flatten(-2)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), (power + 127).byte()


def encode_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] -> packed int32 [out, in / 8], scale bfloat16 [out, in / 32]"""
    groups = weight.double().unflatten(-1, (-1, Blocking.group))
    scale = torch.maximum(groups.amax(-1) / 7, groups.amin(-1) / -8).bfloat16()
    levels = (groups / scale[..., None]).nan_to_num(0).round().clamp(-8, 7).long() + 8
    shifts = torch.arange(0, 32, 4, device=weight.device)
    return (levels.view(len(weight), -1, 8) << shifts).sum(-1).int(), scale


def encode_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] -> e4m3 [out, in], and a float32 scale for each block"""
    (rows, columns), (high, wide) = weight.shape, Blocking.block
    padded = F.pad(weight.double(), (0, -columns % wide, 0, -rows % high))
    blocks = padded.view(-1, high, padded.shape[1] // wide, wide)
    scale = (blocks.abs().amax((1, 3), keepdim=True) / _FP8_MAX).float()
    codes = (blocks / scale).nan_to_num(0).clamp(-_FP8_MAX, _FP8_MAX).view_as(padded)
    return codes[:rows, :columns].to(torch.float8_e4m3fn), scale[:, 0, :, 0]


def encode(kind: str, weight: Tensor) -> dict[str, Tensor]:
    """The stored tensors by what follows the weight's name, but for INT4's `_shape`."""
    if kind == "fp8":
        return dict(zip(("", "_scale_inv"), encode_fp8(weight), strict=True))
    encoder = encode_mxfp4 if kind == "mxfp4" else encode_int4
    return dict(zip(("_packed", "_scale"), encoder(weight), strict=True))
