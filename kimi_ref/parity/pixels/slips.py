"""Known slips in preprocessing, each a change to the recipe that makes an item's patches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image, ImageOps

from kimi_ref.media.config import RELEASED, Background, MediaConfig, Size
from kimi_ref.media.footage import Footage, decoding
from kimi_ref.media.pipeline import pictures
from kimi_ref.media.plan import Item, padded_size, plan_chunks, plan_items
from kimi_ref.media.steps import blend, has_alpha, normalise, to_levels, to_patches, to_rgb

Levels = np.ndarray  # [H, W, 3], from 0 to 255
Grid = tuple[int, ...]
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Resized(NamedTuple):
    items: list[Item]
    item: Item  # the chosen one
    frames: list[Levels]


@dataclass(frozen=True)
class Recipe:
    """By default, what `preprocess` does."""

    config: MediaConfig
    upright: bool = False
    plan: Callable[[Footage, MediaConfig], list[Item]] = plan_items
    resize: Callable[[Image.Image, Size, MediaConfig], Levels] = to_levels
    pad: Callable[[Levels, MediaConfig], Levels] | None = None
    reversed_channels: bool = False
    cut: Callable[[np.ndarray, MediaConfig], np.ndarray] = to_patches
    transposed_grid: bool = False

    def first_half(self) -> "Recipe":
        """Only what bears on `resized`, so that recipes can share its result."""
        config = replace(self.config, mean=(), std=())
        return Recipe(config, self.upright, self.plan, self.resize)

    def resized(self, footage: Footage, number: int) -> Resized:
        footage = _upright(footage) if self.upright else footage
        items = self.plan(footage, self.config)
        item = items[min(number, len(items) - 1)]
        with decoding(footage.name):
            frames = [
                self.resize(x, item.resized, self.config) for _, x in pictures(footage, [item])
            ]
        return Resized(items, item, frames)

    def finish(self, resized: Resized) -> tuple[list[Grid], np.ndarray]:
        """The grids of all the footage's items, and the patches of the chosen one."""
        (items, item, frames), config = resized, self.config
        if self.pad:
            frames = [self.pad(x[: item.resized[1], : item.resized[0]], config) for x in frames]
        frames = [x[..., ::-1] for x in frames] if self.reversed_channels else frames
        sides = [side // config.patch_size for side in frames[0].shape[:2]]
        grids = [(i.grid[0], *(sides if i.resized == item.resized else i.grid[1:])) for i in items]
        grids = [(t, w, h) for t, h, w in grids] if self.transposed_grid else grids
        return grids, np.concat([self.cut(normalise(x, config), config) for x in frames])


class Slip(NamedTuple):
    name: str  # several may share one, as variants
    stage: str  # a backend makes at most one slip in each
    fix: str
    changes: dict[str, Any]  # to the recipe, or to its config
    exact: bool = True  # otherwise another library may round it differently

    def apply(self, recipe: Recipe) -> Recipe:
        settings = {key: v for key, v in self.changes.items() if hasattr(recipe.config, key)}
        steps = {key: v for key, v in self.changes.items() if key not in settings}
        return replace(recipe, config=replace(recipe.config, **settings), **steps)


def _upright(footage: Footage) -> Footage:
    def read(frames: Any) -> Iterator[Image.Image]:
        for image in footage.read(frames):
            with decoding(footage.name):
                ImageOps.exif_transpose(image, in_place=True)
            yield image

    return replace(footage, read=read, size=next(read([0])).size)


def _padded(levels: Levels, config: MediaConfig, centred: bool = False, **how: Any) -> Levels:
    height, width = levels.shape[:2]
    right, below = np.subtract(padded_size((width, height), config), (width, height))
    left, above = (right // 2, below // 2) if centred else (0, 0)
    return np.pad(levels, ((above, below - above), (left, right - left), (0, 0)), **how)


def _padded_with_mean(levels: Levels, config: MediaConfig) -> Levels:
    mean = 255 * np.array(config.mean, np.float32)
    return _padded(levels - mean, config) + mean


def _cropped(levels: Levels, config: MediaConfig, centred: bool) -> Levels:
    below, right = np.mod(levels.shape[:2], config.token_size[::-1])
    if below == len(levels) or right == levels.shape[1]:
        return _padded(levels, config)
    top, left = (round(below / 2), round(right / 2)) if centred else (0, 0)
    return levels[top : len(levels) - below + top, left : levels.shape[1] - right + left]


def _stretched(image: Image.Image, size: Size, config: MediaConfig) -> Levels:
    return to_levels(image, padded_size(size, config), config)


def _blend_rounded(image: Image.Image, size: Size, config: MediaConfig) -> Levels:
    if config.background is None or not has_alpha(image):
        return to_levels(image, size, config)
    return _padded(blend(image.resize(size), config.background).round(), config)


def _by_torch(
    image: Image.Image, size: Size, config: MediaConfig, *, held: str, **how: Any
) -> Levels:
    """`held` is what the arithmetic gives: "uint8", "float", or a float that is "rounded"."""
    x = torch.from_numpy(np.array(to_rgb(image, config.background))).permute(2, 0, 1)[None]
    if image.size != size:
        x = F.interpolate(x if held == "uint8" else x.float(), size[::-1], **how)
    x = x.round().clamp(0, 255) if held == "rounded" else x
    return _padded(x[0].permute(1, 2, 0).numpy(), config)


def _in_order(values: np.ndarray, config: MediaConfig, pattern: str) -> np.ndarray:
    (a, b), side = config.merge_size, config.patch_size
    patches = rearrange(values, f"(h a y) (w b x) c -> {pattern}", a=a, b=b, y=side, x=side)
    return patches.reshape(-1, 3, side, side)


def _sampled(footage: Footage, config: MediaConfig, how: str) -> list[Item]:
    if footage.frames is None or config.video is None or how == "first":
        return plan_items(replace(footage, frames=None), config)
    frames, rate = footage.frames, config.video.sample_fps
    count = frames if how == "all" else int(frames * rate / (footage.fps or rate))
    count = min(max(1, count), frames)
    return plan_chunks(footage, [n * frames // count for n in range(count)], config)


def _alpha_slips(config: MediaConfig) -> Iterator[Slip]:
    stages = ["before_resize", "after_resize", "after_padding"]
    fix = f"Convert to RGB {config.to_rgb.replace('_', ' ')}: the mode changes what Pillow does."
    for n, stage in enumerate(stages):  # first, so that they win where there is no alpha
        name = "rgb-too-early" if n < stages.index(config.to_rgb) else "rgb-too-late"
        yield Slip(name, "alpha", fix, {"to_rgb": stage})
    fix = "Discard alpha without blending: convert to RGB."
    if config.background:
        fix = "Blend alpha over the release's own background in float32, and truncate."
    yield Slip("alpha-blend-rounded", "resize", fix, {"resize": _blend_rounded})
    for name, background in [
        ("alpha-discarded", None),
        ("alpha-on-white", Background(255, 255)),
        ("alpha-on-black", Background(0, 0)),
        ("alpha-on-grey", Background(128, 128)),
        ("alpha-on-chessboard", RELEASED["kimi-k3"].background),
        ("alpha-on-default-chessboard", Background(255, 200)),
        ("alpha-on-inverted-chessboard", Background(180, 255, 8)),
    ]:
        for stage in stages[:2] if background != config.background else ():
            changes = {"background": background, "to_rgb": stage}
            yield Slip(name, "alpha", fix, changes, exact=background is None)


def _resize_slips(config: MediaConfig) -> Iterator[Slip]:
    fix = "Resize the 8-bit image with Pillow's bicubic filter, which antialiases and rounds."
    for name in ("nearest", "bilinear", "box", "lanczos"):
        resize = partial(to_levels, resample=Image.Resampling[name.upper()])
        yield Slip(f"resize-{name}", "resize", fix, {"resize": resize}, exact=False)
    for name, mode, antialias, helds in [
        ("resize-without-antialiasing", "bicubic", False, ("float", "rounded")),
        ("resize-bilinear-without-antialiasing", "bilinear", False, ("rounded",)),
        ("resize-in-floats", "bicubic", True, ("float", "rounded")),
        ("resize-by-torchvision", "bicubic", True, ("uint8",)),
    ]:
        for held in helds:
            by_torch = partial(_by_torch, held=held, mode=mode, antialias=antialias)
            yield Slip(name, "resize", fix, {"resize": by_torch}, exact=False)
    fix = f"Shrink an image to {config.image_patches:,} patches, not to another release's budget."
    for budget in sorted({released.image_patches for released in RELEASED.values()}):
        yield Slip("patch-budget", "budget", fix, {"image_patches": budget})


def _padding_slips() -> Iterator[Slip]:
    fix = "Pad the right and the bottom with level 0, before normalising, up to whole tokens."
    pads: list[tuple[str, Any]] = [
        ("padding-after-normalising", _padded_with_mean),
        ("padding-white", partial(_padded, constant_values=255)),
        ("padding-repeats-edge", partial(_padded, mode="edge")),
        ("padding-centred", partial(_padded, centred=True)),
        *(("cropped-not-padded", partial(_cropped, centred=how)) for how in (True, False)),
    ]
    yield from (Slip(name, "pad", fix, {"pad": pad}) for name, pad in pads)
    yield Slip("stretched-not-padded", "resize", fix, {"resize": _stretched}, exact=False)


def _value_slips(config: MediaConfig) -> Iterator[Slip]:
    yield Slip("channels-bgr", "channels", "Order the channels RGB.", {"reversed_channels": True})
    fix = f"Divide by 255, subtract {list(config.mean)} and divide by {list(config.std)}."
    for name, mean, std in [
        ("normalised-as-clip", *CLIP),
        ("normalised-as-imagenet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ("not-normalised", (0.0,) * 3, (1.0,) * 3),
        ("not-normalised", (0.0,) * 3, (1 / 255,) * 3),
        ("not-divided-by-255", np.divide(config.mean, 255), np.divide(config.std, 255)),
        ("divided-by-256", np.multiply(config.mean, 256 / 255), np.multiply(config.std, 256 / 255)),
    ]:
        yield Slip(name, "normalise", fix, {"mean": tuple(mean), "std": tuple(std)})


def _order_slips() -> Iterator[Slip]:
    fix = "Order patches row by row, with no 2x2 grouping, and each as [channel, y, x]."
    for name, pattern in [
        ("patches-in-merge-blocks", "h w a b c y x"),
        ("patches-by-column", "w b h a c y x"),
        ("patches-channels-last", "h a w b y x c"),
        ("patches-transposed", "h a w b c x y"),
        ("patches-not-cut", "c h a y w b x"),
    ]:
        yield Slip(name, "order", fix, {"cut": partial(_in_order, pattern=pattern)})
    fix = "Give each grid as frames, rows, columns."
    yield Slip("grid-width-first", "grid", fix, {"transposed_grid": True})


def slips(config: MediaConfig, true_colour: bool) -> list[Slip]:
    """An image that is RGB already gives no chance of a slip in its conversion."""
    sampling = "Sample frames evenly from the first to the last, rounding their count and places."
    return [
        Slip("exif-applied", "exif", "Ignore the EXIF orientation.", {"upright": True}),
        *(() if true_colour else _alpha_slips(config)),
        *_resize_slips(config),
        *_padding_slips(),
        *_value_slips(config),
        *_order_slips(),
        *(
            Slip(name, "frames", sampling, {"plan": partial(_sampled, how=how)})
            for name, how in [
                ("frames-floored", "floor"),
                ("frames-not-sampled", "all"),
                ("first-frame-only", "first"),
            ]
        ),
    ]
