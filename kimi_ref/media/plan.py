"""Everything that follows from sizes alone: the resize, the grid, and a video's chunks."""

import math
from dataclasses import dataclass

import numpy as np

from kimi_ref.errors import InputError
from kimi_ref.media.config import MediaConfig, Size, VideoConfig
from kimi_ref.media.visuals import Visual


@dataclass(frozen=True, kw_only=True)
class Item:
    """An image, or a chunk of a video: one row of `grid_thws`, and one placeholder."""

    name: str
    size: Size  # the original's, which K3's prompt states
    resized: Size  # before padding
    grid: tuple[int, int, int]  # frames, rows and columns of patches
    tokens: int
    frames: tuple[int, ...] = (0,)
    timestamp: str | None = None  # of a chunk's first frame


def resized_size(size: Size, budget: int, config: MediaConfig) -> Size:
    """Shrink to about `budget` patches, keeping the proportions. Nothing grows."""
    (width, height), patch = size, config.patch_size
    if config.long_side == "refuse":
        patches = (width // patch) * (height // patch)
        scale = math.sqrt(budget / patches) if patches > budget else 1.0
    else:
        patches, longest = max(1, width // patch) * max(1, height // patch), config.side_patches
        scale = min(1.0, math.sqrt(budget / patches), longest * patch / max(size))
    return max(1, int(width * scale)), max(1, int(height * scale))


def padded_size(size: Size, config: MediaConfig) -> Size:
    (width, height), (across, down) = size, config.token_size
    return width + -width % across, height + -height % down


def plan_item(
    name: str,
    size: Size,
    budget: int,
    config: MediaConfig,
    frames: tuple[int, ...] = (0,),
    timestamp: str | None = None,
) -> Item:
    resized = resized_size(size, budget, config)
    columns, rows = (side // config.patch_size for side in padded_size(resized, config))
    most = config.side_patches - (config.long_side == "refuse")
    if max(rows, columns) > most:
        raise InputError(
            f"{name}: {size[0]}x{size[1]} pixels make a side of {max(rows, columns)} patches, "
            f"and this processor allows {most}"
        )
    return Item(
        name=name,
        size=size,
        resized=resized,
        grid=(len(frames), rows, columns),
        tokens=rows * columns // math.prod(config.merge_size),
        frames=frames,
        timestamp=timestamp,
    )


def sample_frames(visual: Visual, config: MediaConfig) -> list[int]:
    """Evenly spaced from the first frame to the last. Both roundings are half to even."""
    video, frames = config.video, visual.frames
    assert video and frames
    fps = visual.fps or video.sample_fps
    count = round(frames * min(video.sample_fps, fps) / fps)
    if video.rule == "sglang":
        resized = resized_size(visual.size, video.frame_patches, config)
        patches = math.prod(math.ceil(side / config.patch_size) for side in resized)
        count = min(count, video.max_frames or count)
        count = min(count, video.total_patches // patches) if video.total_patches else count
    return np.linspace(0, frames - 1, max(1, count)).round().astype(int).tolist()


def timestamp(frame: int, fps: float, video: VideoConfig) -> str:
    if video.rule == "sglang":
        seconds, milliseconds = divmod(round(frame * 10**6 / fps) // 1000, 1000)
    else:
        seconds, milliseconds = int(frame / fps), int(frame / fps % 1 * 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{milliseconds:03}"


def plan_chunks(visual: Visual, samples: list[int], config: MediaConfig) -> list[Item]:
    video, items = config.video, []
    assert video
    for start in range(0, len(samples), video.chunk_frames):
        frames, budget = (
            tuple(samples[start : start + video.chunk_frames]),
            video.frame_patches,
        )
        if video.rule == "moonshot" and video.total_patches:
            budget = min(budget, round(video.total_patches / len(frames)))
        time = timestamp(frames[0], visual.fps or video.sample_fps, video)
        items.append(plan_item(visual.name, visual.size, budget, config, frames, time))
    return items


def plan_items(visual: Visual, config: MediaConfig) -> list[Item]:
    if visual.frames is None:
        return [plan_item(visual.name, visual.size, config.image_patches, config)]
    if config.video is None:
        raise InputError(
            f"{visual.name}: is a video, and this release takes only stills; "
            "for an animation's first frame, give Image.open(file).copy()"
        )
    return plan_chunks(visual, sample_frames(visual, config), config)
