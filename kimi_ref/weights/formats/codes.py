"""The arithmetic that formats share: packing bits, scaling groups, and rounding to levels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.weights.formats.base import BlockShape, Stored
from kimi_ref.weights.formats.memory import copy_as

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_BY_CODE = (*E2M1, *(-size for size in E2M1))  # the high bit is the sign
E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max
_READ_WORDS = 2**20


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack_bits(words: Tensor, bits: int) -> Tensor:
    """Each row is one stream of bits, lowest first: [rows, words] -> uint8 [rows, codes]"""
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if 8 % bits == 0:
        codes = [(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return torch.stack(codes, dim=-1).flatten(1)
    start = torch.arange(0, 8 * data.shape[1] - bits + 1, bits, device=data.device)
    pairs = data.int() + 256 * F.pad(data[:, 1:], (0, 1)).int()  # a code may span two bytes
    return ((pairs[:, start // 8] >> (start % 8).int()) & (2**bits - 1)).byte()


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_bits`, to int32 words. The last word is filled with zeros."""
    if 8 % bits:
        digits = [(codes >> place) & 1 for place in range(bits)]
        return pack_bits(torch.stack(digits, dim=-1).flatten(1), 1)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    padded = F.pad(codes.byte(), (0, -codes.shape[1] % (32 // bits))).contiguous()
    data = (padded.view(len(codes), -1, len(shifts)) << shifts).sum(-1, dtype=torch.uint8)
    return data.view(torch.int32)


def read_columns(stored: Stored, part: str, columns: slice) -> Tensor:
    """Some columns of a tensor, which is never in memory whole."""
    count, width = stored.headers[part].shape
    step = max(1, _READ_WORDS // width)
    runs = (slice(row, row + step) for row in range(0, count, step))
    return torch.cat([stored.read(part, run)[:, columns].clone() for run in runs])


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def finite(scale: Tensor) -> Tensor:
    if not scale.isfinite().all():
        raise InputError("a scale is not finite")
    return scale


def dequantise(
    levels: Tensor, scale: Tensor, zero: Tensor | None, dtype: torch.dtype, group: int | None = None
) -> Tensor:
    """(levels [out, in] - zero [out, groups]) * scale [out, groups]

    The groups are equal, unless `group` says that the last one is partial.
    """
    work, columns = working_dtype(dtype), levels.shape[1]
    if group and columns % group:
        levels = F.pad(levels, (0, -columns % group))
    groups = copy_as(levels, work).view(*scale.shape, -1)
    if zero is not None:
        groups -= zero.to(work)[..., None]
    groups *= finite(scale.to(work))[..., None]
    return groups.flatten(1)[:, :columns].to(dtype).contiguous()


def groups_of_columns(index: Tensor, groups: int) -> Tensor:
    """A `g_idx`, which names each column's group where those were formed in another order."""
    if index.min() < 0 or index.max() >= groups:
        raise InputError(f"g_idx names a group that is not among its {groups}")
    return index.long()


def split_blocks(weight: Tensor, block: BlockShape) -> Tensor:
    """[out, in] -> float64 [blocks down, height, blocks across, width], padded with zeros"""
    rows, columns = weight.shape
    height, width = block[0] or rows, block[1] or columns
    padded = F.pad(weight.double(), (0, -columns % width, 0, -rows % height))
    return padded.reshape(-1, height, padded.shape[1] // width, width)


def join_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    rows, columns = like.shape
    return blocks.flatten(2).flatten(0, 1)[:rows, :columns].contiguous()


def round_to_integers(
    weight: Tensor, bits: int, block: BlockShape, zero_point: bool, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Unsigned codes [out, in], and a scale and an unsigned zero point for each block."""
    blocks, half, top = split_blocks(weight, block), 2 ** (bits - 1), 2**bits - 1
    low, high = blocks.amin((1, 3), keepdim=True), blocks.amax((1, 3), keepdim=True)
    if zero_point:
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = ((high - low) / top).to(scale_dtype)
        zero = (-low / scale).nan_to_num(half).round().clamp(0, top)
    else:
        scale = torch.maximum(high / (half - 1), low / -half).to(scale_dtype)
        zero = torch.full_like(low, half)
    codes = ((blocks / scale).nan_to_num(0).round() + zero).clamp(0, top).byte()
    return join_blocks(codes, weight), scale[:, 0, :, 0], zero[:, 0, :, 0].byte()


def round_to_e2m1(groups: Tensor, scale: Tensor) -> Tensor:
    """groups [out, groups, size] over scale [out, groups] -> uint8 [out, in / 2]"""
    levels = torch.tensor(E2M1, dtype=torch.float64, device=groups.device)
    sizes = (groups.abs() / scale[..., None]).nan_to_num(0)
    codes = torch.bucketize(sizes, (levels[1:] + levels[:-1]) / 2) + 8 * groups.signbit()
    return (codes.flatten(-2)[:, 0::2] + 16 * codes.flatten(-2)[:, 1::2]).byte()


def e2m1_levels() -> Tensor:
    return torch.tensor(sorted(set(E2M1_BY_CODE)), dtype=torch.float64)


def require_whole_groups(columns: int, group: int) -> None:
    if columns % group:
        raise InputError(f"{columns} columns do not fill groups of {group}")
