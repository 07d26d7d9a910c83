"""Mistakes on the way into the tower and out of it: patches, positions, time, merge, projector."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.fast.tables import resampling_taps, temporal_merge
from kimi_ref.parity.mistakes.catalogue import Site, mistake
from kimi_ref.parity.run.edits import (
    Change,
    change_arguments,
    change_input,
    change_output,
    replace_forward,
)
from kimi_ref.vision.geometry import Geometry
from kimi_ref.vision.patch_embed import PatchProjection, PositionEmbedding

MERGE = r"^vision_tower\.merge$"


def _mode(site: Site) -> str:
    assert site.config.vision
    return site.config.vision.interpolation


def has_clips(site: Site) -> bool:
    return bool(site.config.vision and site.config.vision.max_frames > 1)


@mistake(PatchProjection, "Flatten each patch as [channel, row, column], not channels last.")
def patch_channels_last(site: Site) -> None:
    change_input(site.module, lambda x: x.permute(0, 2, 3, 1).reshape(x.shape))


@mistake(PatchProjection, "Feed the channels as RGB, not BGR.")
def patch_channels_bgr(site: Site) -> None:
    change_input(site.module, lambda x: x.flip(1))


def _resample(site: Site, resize: Callable[[Tensor, tuple[int, int]], Tensor]) -> None:
    """`resize` takes the table as [1, D, H0, W0] and an item's (h, w)."""

    def each_item(table: Tensor, geometry: Geometry) -> Tensor:
        image = upcast(table).permute(2, 0, 1)[None]
        items = (resize(image, (h, w))[0].flatten(1).T.repeat(t, 1) for t, h, w in geometry.grids)
        return torch.cat(list(items)).to(table.dtype)

    replace_forward(site.module.resample, each_item)


@mistake(PositionEmbedding, "Resample the position table bilinearly in K3, bicubically before it.")
def position_table_other_filter(site: Site) -> None:
    other = "bilinear" if _mode(site) == "bicubic" else "bicubic"
    _resample(site, partial(F.interpolate, mode=other))


@mistake(PositionEmbedding, "Resample the position table with align_corners=False.")
def position_table_align_corners(site: Site) -> None:
    _resample(site, partial(F.interpolate, mode=_mode(site), align_corners=True))


@mistake(PositionEmbedding, "Resample the position table without antialiasing.")
def position_table_antialiased(site: Site) -> None:
    _resample(site, partial(F.interpolate, mode=_mode(site), antialias=True))


@mistake(PositionEmbedding, "Interpolate the position table; do not take the nearest entry.")
def position_table_nearest(site: Site) -> None:
    _resample(site, partial(F.interpolate, mode="nearest"))


@mistake(PositionEmbedding, "The position table's axes are [row, column]; they are swapped.")
def position_table_transposed(site: Site) -> None:
    _resample(site, lambda table, size: F.interpolate(table.mT, size, mode=_mode(site)))


@mistake(
    PositionEmbedding,
    "Clamp bicubic taps that fall off the table to its edge; do not drop them and renormalise.",
    when=lambda site: _mode(site) == "bicubic",
)
def position_table_edges_renormalised(site: Site) -> None:
    def matrix(old: int, new: int, like: Tensor) -> Tensor:
        index, weight = resampling_taps(old, new, "bicubic", like.dtype)
        first = ((torch.arange(new) + 0.5) * old / new - 0.5).floor()[:, None] - 1
        weight = weight * (index == first + torch.arange(4))
        weight = weight / weight.sum(1, keepdim=True)
        return weight.new_zeros(new, old).scatter_add(1, index, weight).to(like)

    def resize(table: Tensor, size: tuple[int, int]) -> Tensor:
        rows, columns = (matrix(*pair, table) for pair in zip(table.shape[2:], size, strict=True))
        return rows @ table @ columns.T

    _resample(site, resize)


@mistake(PositionEmbedding, "Add the resampled position table; it is missing.")
def position_table_dropped(site: Site) -> None:
    change_output(site.module.resample, torch.zeros_like)


@mistake(PositionEmbedding, "Add the time embedding only where an item has more than one frame.")
def time_embedding_on_stills(site: Site) -> None:
    change_arguments(site.module.time, time=lambda time: time.clamp(min=1))


@mistake(PositionEmbedding, "Add the time embedding to the frames of a clip.", when=has_clips)
def time_embedding_dropped(site: Site) -> None:
    change_arguments(site.module.time, time=torch.zeros_like)


@mistake(
    PositionEmbedding,
    "Lay the time embedding out as all the sines, then all the cosines.",
    when=has_clips,
)
def time_embedding_interleaved(site: Site) -> None:
    change_output(site.module.time, lambda x: x.unflatten(1, (2, -1)).mT.flatten(1))


@mistake(Op, "Join a block patch by patch, not channel by channel as pixel_unshuffle.", path=MERGE)
def merge_by_channel(site: Site) -> None:
    change_output(site.module, lambda x: x.mT.reshape(x.shape))


@mistake(Op, "Order the patches of a block row by row, not column by column.", path=MERGE)
def merge_column_major(site: Site) -> None:
    assert site.config.vision
    block = site.config.vision.merge_size
    change_output(site.module, lambda x: x.unflatten(1, block).transpose(1, 2).flatten(1, 2))


def _merge(site: Site, index: Change = torch.clone, weight: Change = torch.clone) -> None:
    """Merge by look-up tables that have been changed."""

    def merge(x: Tensor, geometry: Geometry) -> Tensor:
        return temporal_merge(x, index(geometry.merge_index), weight(geometry.merge_weight))

    replace_forward(site.module, merge)


@mistake(Op, "Group 2x2 blocks of the grid, not runs of four consecutive patches.", path=MERGE)
def merge_consecutive_patches(site: Site) -> None:
    _merge(site, index=lambda x: x.flatten(0, 1).sort(0).values.view_as(x))


@mistake(Op, "Average a clip's frames; do not sum them.", path=MERGE, when=has_clips)
def merge_sums_frames(site: Site) -> None:
    _merge(site, weight=torch.sign)


@mistake(Op, "Average all of a clip's frames, not only the first.", path=MERGE, when=has_clips)
def merge_keeps_first_frame(site: Site) -> None:
    _merge(site, index=lambda index: index[..., :1].expand_as(index))


@mistake(nn.GELU, "Use the exact (erf) GELU in the projector; only the tower's is the tanh form.")
def projector_gelu_tanh(site: Site) -> None:
    site.module.approximate = "tanh"


@mistake(nn.GELU, "Apply GELU between the projector's two linear maps.")
def projector_activation_dropped(site: Site) -> None:
    replace_forward(site.module, lambda x: x)


@mistake(nn.LayerNorm, "Normalise each patch before the four are joined.", path=r"\.pre_norm$")
def projector_norm_after_joining(site: Site) -> None:
    norm = site.module
    replace_forward(
        norm, lambda x: F.layer_norm(x, x.shape[1:], eps=norm.eps) * norm.weight + norm.bias
    )


@mistake(Op, "Fill the placeholders with the media's tokens in order.", path="^merge$")
def media_shifted_by_one(site: Site) -> None:
    change_arguments(site.module, features=lambda features: features.roll(1, 0))
