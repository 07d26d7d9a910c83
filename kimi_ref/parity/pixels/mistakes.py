"""Known mistakes in preprocessing, each a change to one step of it."""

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
from kimi_ref.media.pipeline import pictures
from kimi_ref.media.plan import Item, padded_size, plan_chunks, plan_items
from kimi_ref.media.steps import blend, has_alpha, normalise, to_levels, to_patches, to_rgb
from kimi_ref.media.visuals import Visual, decoding

Levels = np.ndarray  # [H, W, 3], from 0 to 255
PatchGrid = tuple[int, ...]
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Resized(NamedTuple):
    items: list[Item]
    item: Item  # the chosen one
    frames: list[Levels]


@dataclass(frozen=True)
class Preprocessor:
    """The steps of `preprocess`, each of which a mistake can replace."""

    config: MediaConfig
    upright: bool = False
    plan: Callable[[Visual, MediaConfig], list[Item]] = plan_items
    resize: Callable[[Image.Image, Size, MediaConfig], Levels] = to_levels
    pad: Callable[[Levels, MediaConfig], Levels] | None = None
    reversed_channels: bool = False
    cut: Callable[[np.ndarray, MediaConfig], np.ndarray] = to_patches
    transposed_grid: bool = False

    def up_to_resizing(self) -> "Preprocessor":
        """Only what bears on `resized`, so that preprocessors can share its result."""
        config = replace(self.config, mean=(), std=())
        return Preprocessor(config, self.upright, self.plan, self.resize)

    def resized(self, visual: Visual, number: int) -> Resized:
        visual = _upright(visual) if self.upright else visual
        items = self.plan(visual, self.config)
        item = items[min(number, len(items) - 1)]
        with decoding(visual.name):
            frames = [
                self.resize(x, item.resized, self.config) for _, x in pictures(visual, [item])
            ]
        return Resized(items, item, frames)

    def finish(self, resized: Resized) -> tuple[list[PatchGrid], np.ndarray]:
        """The grids of all its items, and the patches of the chosen one."""
        (items, item, frames), config = resized, self.config
        if self.pad:
            frames = [self.pad(x[: item.resized[1], : item.resized[0]], config) for x in frames]
        frames = [x[..., ::-1] for x in frames] if self.reversed_channels else frames
        sides = [side // config.patch_size for side in frames[0].shape[:2]]
        grids = [(i.grid[0], *(sides if i.resized == item.resized else i.grid[1:])) for i in items]
        grids = [(t, w, h) for t, h, w in grids] if self.transposed_grid else grids
        return grids, np.concat([self.cut(normalise(x, config), config) for x in frames])


class PixelMistake(NamedTuple):
    name: str  # several may share one, as variants
    step: str  # a backend makes at most one mistake in each
    fix: str
    changes: dict[str, Any]  # to the preprocessor, or to its config
    exact: bool = True  # otherwise another library may round it differently

    def apply(self, preprocessor: Preprocessor) -> Preprocessor:
        settings = {key: v for key, v in self.changes.items() if hasattr(preprocessor.config, key)}
        steps = {key: v for key, v in self.changes.items() if key not in settings}
        return replace(preprocessor, config=replace(preprocessor.config, **settings), **steps)


def _upright(visual: Visual) -> Visual:
    def read(frames: Any) -> Iterator[Image.Image]:
        for image in visual.read(frames):
            with decoding(visual.name):
                ImageOps.exif_transpose(image, in_place=True)
            yield image

    return replace(visual, read=read, size=next(read([0])).size)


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


def _sampled(visual: Visual, config: MediaConfig, how: str) -> list[Item]:
    if visual.frames is None or config.video is None or how == "first":
        return plan_items(replace(visual, frames=None), config)
    frames, rate = visual.frames, config.video.sample_fps
    count = frames if how == "all" else int(frames * rate / (visual.fps or rate))
    count = min(max(1, count), frames)
    return plan_chunks(visual, [n * frames // count for n in range(count)], config)


def _alpha_mistakes(config: MediaConfig) -> Iterator[PixelMistake]:
    stages = ["before_resize", "after_resize", "after_padding"]
    fix = f"Convert to RGB {config.to_rgb.replace('_', ' ')}: the mode changes what Pillow does."
    for n, stage in enumerate(stages):  # first, so that they win where there is no alpha
        name = "rgb-too-early" if n < stages.index(config.to_rgb) else "rgb-too-late"
        yield PixelMistake(name, "alpha", fix, {"to_rgb": stage})
    fix = "Discard alpha without blending: convert to RGB."
    if config.background:
        fix = "Blend alpha over the release's own background in float32, and truncate."
    yield PixelMistake("alpha-blend-rounded", "resize", fix, {"resize": _blend_rounded})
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
            yield PixelMistake(name, "alpha", fix, changes, exact=background is None)


def _resize_mistakes(config: MediaConfig) -> Iterator[PixelMistake]:
    fix = "Resize the 8-bit image with Pillow's bicubic filter, which antialiases and rounds."
    for name in ("nearest", "bilinear", "box", "lanczos"):
        resize = partial(to_levels, resample=Image.Resampling[name.upper()])
        yield PixelMistake(f"resize-{name}", "resize", fix, {"resize": resize}, exact=False)
    for name, mode, antialias, helds in [
        ("resize-without-antialiasing", "bicubic", False, ("float", "rounded")),
        ("resize-bilinear-without-antialiasing", "bilinear", False, ("rounded",)),
        ("resize-in-floats", "bicubic", True, ("float", "rounded")),
        ("resize-by-torchvision", "bicubic", True, ("uint8",)),
    ]:
        for held in helds:
            by_torch = partial(_by_torch, held=held, mode=mode, antialias=antialias)
            yield PixelMistake(name, "resize", fix, {"resize": by_torch}, exact=False)
    fix = f"Shrink an image to {config.image_patches:,} patches, not to another release's budget."
    for budget in sorted({released.image_patches for released in RELEASED.values()}):
        yield PixelMistake("patch-budget", "budget", fix, {"image_patches": budget})


def _padding_mistakes() -> Iterator[PixelMistake]:
    fix = "Pad the right and the bottom with level 0, before normalising, up to whole tokens."
    pads: list[tuple[str, Any]] = [
        ("padding-after-normalising", _padded_with_mean),
        ("padding-white", partial(_padded, constant_values=255)),
        ("padding-repeats-edge", partial(_padded, mode="edge")),
        ("padding-centred", partial(_padded, centred=True)),
        *(("cropped-not-padded", partial(_cropped, centred=how)) for how in (True, False)),
    ]
    yield from (PixelMistake(name, "pad", fix, {"pad": pad}) for name, pad in pads)
    yield PixelMistake("stretched-not-padded", "resize", fix, {"resize": _stretched}, exact=False)


def _value_mistakes(config: MediaConfig) -> Iterator[PixelMistake]:
    yield PixelMistake(
        "channels-bgr", "channels", "Order the channels RGB.", {"reversed_channels": True}
    )
    fix = f"Divide by 255, subtract {list(config.mean)} and divide by {list(config.std)}."
    for name, mean, std in [
        ("normalised-as-clip", *CLIP),
        ("normalised-as-imagenet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ("not-normalised", (0.0,) * 3, (1.0,) * 3),
        ("not-normalised", (0.0,) * 3, (1 / 255,) * 3),
        ("not-divided-by-255", np.divide(config.mean, 255), np.divide(config.std, 255)),
        ("divided-by-256", np.multiply(config.mean, 256 / 255), np.multiply(config.std, 256 / 255)),
    ]:
        yield PixelMistake(name, "normalise", fix, {"mean": tuple(mean), "std": tuple(std)})


def _order_mistakes() -> Iterator[PixelMistake]:
    fix = "Order patches row by row, with no 2x2 grouping, and each as [channel, y, x]."
    for name, pattern in [
        ("patches-in-merge-blocks", "h w a b c y x"),
        ("patches-by-column", "w b h a c y x"),
        ("patches-channels-last", "h a w b y x c"),
        ("patches-transposed", "h a w b c x y"),
        ("patches-not-cut", "c h a y w b x"),
    ]:
        yield PixelMistake(name, "order", fix, {"cut": partial(_in_order, pattern=pattern)})
    fix = "Give each grid as frames, rows, columns."
    yield PixelMistake("grid-width-first", "grid", fix, {"transposed_grid": True})


def pixel_mistakes(config: MediaConfig, true_colour: bool) -> list[PixelMistake]:
    """Those that could apply: an image that is already RGB cannot be converted wrongly."""
    sampling = "Sample frames evenly from the first to the last, rounding their count and places."
    return [
        PixelMistake("exif-applied", "exif", "Ignore the EXIF orientation.", {"upright": True}),
        *(() if true_colour else _alpha_mistakes(config)),
        *_resize_mistakes(config),
        *_padding_mistakes(),
        *_value_mistakes(config),
        *_order_mistakes(),
        *(
            PixelMistake(name, "frames", sampling, {"plan": partial(_sampled, how=how)})
            for name, how in [
                ("frames-floored", "floor"),
                ("frames-not-sampled", "all"),
                ("first-frame-only", "first"),
            ]
        ),
    ]
