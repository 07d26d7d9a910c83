"""`preprocess`, and the sizes and token counts of its result without decoding a picture."""

import math
from collections.abc import Iterable, Iterator
from numbers import Integral

import torch
from PIL import Image
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit
from kimi_ref.media.config import MediaConfig, Size
from kimi_ref.media.plan import Item, plan_item, plan_items
from kimi_ref.media.settings import MediaSource, media_config
from kimi_ref.media.steps import has_alpha, normalise, to_levels, to_patches
from kimi_ref.media.visuals import Picture, Video, Visual, decoding, open_visuals

Items = Iterable[Picture | Video | list[Picture] | tuple[Picture, ...]] | Picture | Video
Plans = list[tuple[Visual, list[Item]]]


def pictures(visual: Visual, items: list[Item]) -> Iterator[tuple[Item, Image.Image]]:
    """Each frame that the items use, decoded."""
    wanted = [(item, frame) for item in items for frame in item.frames]
    for (item, _), image in zip(wanted, visual.read([n for _, n in wanted]), strict=True):
        if visual.frames is not None:  # video is true colour, however a file packs its frames
            with decoding(visual.name):
                image = image.convert("RGBA" if has_alpha(image) else "RGB")
        yield item, image


def frame_patches(visual: Visual, items: list[Item], config: MediaConfig) -> Iterator[Tensor]:
    for item, image in pictures(visual, items):
        with decoding(visual.name):
            levels = to_levels(image, item.resized, config)
        yield torch.from_numpy(to_patches(normalise(levels, config), config))


def plan_all(items: Items, config: MediaConfig) -> Plans:
    plans = [(visual, plan_items(visual, config)) for visual in open_visuals(items)]
    patches = sum(math.prod(item.grid) for _, planned in plans for item in planned)
    check_limit("items", patches, "patches")
    return plans


def preprocess(items: Items, source: MediaSource) -> dict[str, Tensor]:
    """Turn images and videos into `pixel_values` [patches, 3, 14, 14] and `grid_thws` [items, 3].

    Args:
        items: in prompt order. An image is a path or a Pillow image. A video is an animated
            file, a list of frames or a `kimi_ref.media.Video`, and gives one item per chunk.
        source: a release or preset, a checkpoint folder, a repo id, or a loaded model.
    """
    config = media_config(source)
    plans = plan_all(items, config)
    grids = torch.tensor([item.grid for _, planned in plans for item in planned])
    shape = (int(grids.prod(1).sum()), 3, config.patch_size, config.patch_size)
    pixel_values, end = torch.empty(shape, dtype=torch.float32), 0
    for visual, planned in plans:
        for patches in frame_patches(visual, planned, config):
            pixel_values[end : end + len(patches)] = patches
            end += len(patches)
    return {"pixel_values": pixel_values, "grid_thws": grids}


def describe(items: Items, source: MediaSource) -> list[Item]:
    """What a prompt needs to know of each item: its size, its tokens and a chunk's timestamp."""
    return [item for _, planned in plan_all(items, media_config(source)) for item in planned]


def count_tokens(size: Size, source: MediaSource) -> int:
    """How many tokens an image of `size`, (width, height) in pixels, becomes."""
    sides = size if isinstance(size, tuple | list) else ()
    if len(sides) != 2 or not all(isinstance(n, Integral) and 0 < n < 2**31 for n in sides):
        raise InputError(f"size: expected a positive whole (width, height), got {size!r}")
    config = media_config(source)
    return plan_item("size", (int(size[0]), int(size[1])), config.image_patches, config).tokens
