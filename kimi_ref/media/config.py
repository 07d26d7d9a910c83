"""The settings of preprocessing, and each release's values."""

from dataclasses import dataclass, replace
from typing import Literal

Size = tuple[int, int]  # width and height, in pixels


@dataclass(frozen=True)
class Background:
    """Grey squares behind transparent pixels. The two levels are equal in a solid background."""

    first: int  # the top left square
    second: int
    square: int = 16


@dataclass(frozen=True, kw_only=True)
class VideoConfig:
    frame_patches: int
    sample_fps: float
    chunk_frames: int = 4
    total_patches: int | None = None
    max_frames: int | None = None
    # Moonshot's K2.5 code shrinks frames to meet `total_patches` and ignores `max_frames`.
    # SGLang's K3 code samples fewer frames to meet both.
    rule: Literal["moonshot", "sglang"] = "moonshot"


@dataclass(frozen=True, kw_only=True)
class MediaConfig:
    image_patches: int  # the target of resizing, which padding may exceed
    side_patches: int = 512
    long_side: Literal["shrink", "refuse"] = "shrink"
    patch_size: int = 14
    merge_size: tuple[int, int] = (2, 2)  # rows and columns
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    to_rgb: Literal["before_resize", "after_resize", "after_padding"] = "before_resize"
    background: Background | None = None  # None: alpha is discarded
    video: VideoConfig | None = None

    @property
    def token_size(self) -> Size:
        return self.patch_size * self.merge_size[1], self.patch_size * self.merge_size[0]


_K25 = MediaConfig(image_patches=16384, video=VideoConfig(frame_patches=4096, sample_fps=2.0))
_K3 = replace(
    _K25,
    image_patches=65536,
    to_rgb="after_resize",
    background=Background(255, 180, square=8),
    video=VideoConfig(frame_patches=16384, sample_fps=8.0, total_patches=655360, rule="sglang"),
)
RELEASED = {
    "kimi-vl": MediaConfig(image_patches=4096, long_side="refuse", to_rgb="after_padding"),
    "kimi-k2.5": _K25,
    "kimi-k3": _K3,
    "kimi-k3.1": _K3,
}
