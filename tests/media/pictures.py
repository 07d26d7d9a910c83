import shutil

import numpy as np
from einops import rearrange
from PIL import Image

VISION_RELEASES = ["kimi-vl", "kimi-k2.5", "kimi-k3", "kimi-k3.1"]


def noise(width, height, seed=0, channels=3):
    rng = np.random.default_rng(seed)
    return Image.fromarray(rng.integers(0, 256, (height, width, channels), dtype=np.uint8))


def levels_of(pixel_values):
    return ((pixel_values + 1) * 127.5).round().byte().numpy()


def picture_of(media):
    """The padded picture [H, W, 3] that a single image's patches make."""
    rows = int(media["grid_thws"][0, 1])
    return rearrange(levels_of(media["pixel_values"]), "(h w) c y x -> (h y) (w x) c", h=rows)


def checkpoint(recording, folder, settings):
    """A recording's checkpoint, with `settings` as the text of its preprocessor_config.json."""
    shutil.copytree(recording / "checkpoint", folder, dirs_exist_ok=True)
    (folder / "preprocessor_config.json").write_text(settings, encoding="utf-8", newline="")
    return folder
