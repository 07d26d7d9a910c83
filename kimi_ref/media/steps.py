"""The steps from one decoded picture to its patches. A level is a pixel value from 0 to 255."""

import numpy as np
from einops import rearrange
from PIL import Image

from kimi_ref.media.config import Background, MediaConfig, Size
from kimi_ref.media.plan import padded_size

PATCH_ORDER = "(h y) (w x) c -> (h w) c y x"


def has_alpha(image: Image.Image) -> bool:
    """Moonshot's test, under which an RGB image's colour key does not count."""
    keyed = "transparency" in image.info and image.mode != "RGB"
    return keyed or image.mode in ("RGBA", "LA", "PA")


def blend(image: Image.Image, background: Background) -> np.ndarray:
    """Unrounded float32 levels [H, W, 3] of an image laid over a background."""
    rgba = np.asarray(image.convert("RGBA"))
    rows, columns = (np.arange(side) // background.square % 2 for side in rgba.shape[:2])
    first, second = np.uint8(background.first), np.uint8(background.second)
    behind = np.where(rows[:, None] == columns, first, second)[..., None]
    alpha = rgba[..., 3:].astype(np.float32) / 255
    return alpha * rgba[..., :3] + (1 - alpha) * behind


def to_rgb(image: Image.Image, background: Background | None) -> Image.Image:
    if background is None or not has_alpha(image):
        return image.convert("RGB")
    return Image.fromarray(blend(image, background).astype(np.uint8))  # truncated, not rounded


def to_levels(
    image: Image.Image,
    resized: Size,
    config: MediaConfig,
    resample: Image.Resampling = Image.Resampling.BICUBIC,
) -> np.ndarray:
    """Resized and padded, as uint8 [H, W, 3].

    The mode at each step matters: Pillow resizes alpha premultiplied and palettes by nearest
    neighbour, and zero padding is white in CMYK and the first colour of a palette.
    """
    if config.to_rgb == "before_resize":
        image = to_rgb(image, config.background)
    image = image.resize(resized, resample)
    if config.to_rgb == "after_resize":
        image = to_rgb(image, config.background)
    image = image.crop((0, 0, *padded_size(resized, config)))
    return np.asarray(to_rgb(image, config.background))


def normalise(levels: np.ndarray, config: MediaConfig) -> np.ndarray:
    """[H, W, 3] -> float32 [H, W, 3]"""
    height, width, _ = levels.shape
    # Whole rows at a time, since NumPy is slow along an axis of 3.
    values = np.divide(levels.reshape(height, -1), 255, dtype=np.float32)
    values -= np.tile(config.mean, width)
    values *= 1 / np.tile(config.std, width)
    return values.reshape(levels.shape)


def to_patches(values: np.ndarray, config: MediaConfig) -> np.ndarray:
    """[H, W, 3] -> [patches, 3, P, P], row by row"""
    return rearrange(values, PATCH_ORDER, y=config.patch_size, x=config.patch_size)
