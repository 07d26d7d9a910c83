"""A source's preprocessing: its release's, overridden by its `preprocessor_config.json`."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from kimi_ref.config import VisionConfig
from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.media.config import RELEASED, Background, MediaConfig, VideoConfig
from kimi_ref.presets import Preset, find_preset
from kimi_ref.weights.config.fields import Fields
from kimi_ref.weights.loading.folder import Folder
from kimi_ref.weights.loading.loader import origin_of

MediaSource = str | os.PathLike[str] | Preset | nn.Module | MediaConfig
FILE = "preprocessor_config.json"
SOLID = {"white": 255, "black": 0, "gray": 128}
# Keys that would change the result, with the only value that any release gives them.
FIXED = {
    "fixed_output_tokens": None,
    "timestamp_mode": "hh:mm:ss.fff",
    "pad_input": True,
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "resample": 3,
    "rescale_factor": 1 / 255,
}


def media_config(source: MediaSource) -> MediaConfig:
    """How a release, a checkpoint or a loaded model prepares its media."""
    if isinstance(source, MediaConfig):
        return source
    release, vision, folder = _identify(source)
    if vision is None:
        raise InputError(f"{folder or release}: this model has no vision tower")
    config = replace(RELEASED[release], patch_size=vision.patch_size, merge_size=vision.merge_size)
    if folder is None or not os.path.lexists(folder / FILE):
        return config
    document = Fields(read_json(folder / FILE), f"{folder / FILE}: ")
    config = _override(config, document)
    if "media_proc_cfg" in document.values:
        config = _override(config, document.section("media_proc_cfg"))
    if config.video and config.video.chunk_frames > vision.max_frames:
        document.refuse("temporal_merge_kernel_size", f"the tower takes {vision.max_frames} frames")
    return config


def _identify(source: object) -> tuple[str, VisionConfig | None, Path | None]:
    if isinstance(source, nn.Module) and (origin := origin_of(source)):
        return origin.release, origin.weights.config.vision, origin.folder
    preset = find_preset(source) if isinstance(source, str) else source
    if isinstance(preset, Preset):
        return preset.release, preset.config.vision, None
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "source: expected a release's name, a checkpoint folder or what kimi_ref.load "
            f"returns, got {type(source).__name__}"
        )
    folder = Folder.find(source)
    return folder.release, folder.config.vision, folder.path


def _override(config: MediaConfig, f: Fields) -> MediaConfig:
    for key, value in FIXED.items():
        f.one_of(key, value, default=value)
    f.one_of("patch_size", config.patch_size, default=config.patch_size)
    rows, columns = config.merge_size
    merges = [[rows, columns], *([rows] if rows == columns else [])]
    for key in ("merge_kernel_size", "merge_size"):
        f.one_of(key, *merges, default=merges[0])

    patches, side = config.image_patches, config.side_patches
    for key in ("max_patches", "in_token_limit", "in_patch_limit"):  # transformers, Kimi-VL, later
        patches = f.count(key, patches, of="patches")
    if not f.is_null("size", None):
        side = f.section("size").count("max_height")
        f.section("size").one_of("max_width", side)
    config = replace(
        config,
        image_patches=patches,
        side_patches=f.count("patch_limit_on_one_side", side),
        mean=_per_channel(f, "image_mean", config.mean, above=-math.inf),
        std=_per_channel(f, "image_std", config.std, above=0.0),
        video=config.video and _video(config.video, f),
    )
    if "transparent_bg_config" in f.values:  # what it leaves out is Moonshot's default
        config = replace(config, background=_background(f), to_rgb="before_resize")
    if "transparent_bg_fill_stage" in f.values:
        stage = f.one_of("transparent_bg_fill_stage", "before_resize", "after_resize")
        config = replace(config, to_rgb=stage)
    return config


def _per_channel(f: Fields, key: str, default: Any, above: float) -> tuple[float, ...]:
    values = f.get(key, default)
    values = values if isinstance(values, list | tuple) else [values] * 3
    if len(values) != 3:
        f.refuse(key, f"expected one number for each of 3 channels, got {values!r}")
    return tuple(Fields({key: value}, f.where).number(key, above=above) for value in values)


def _video(video: VideoConfig, f: Fields) -> VideoConfig:
    def limit(key: str, default: int | None) -> int | None:
        return None if f.is_null(key, default) else f.count(key, default, of="tokens")

    frame_patches = limit("in_patch_limit_each_frame", video.frame_patches)
    return replace(
        video,
        frame_patches=frame_patches or f.count("in_patch_limit", of="patches"),
        sample_fps=f.number("sample_fps", video.sample_fps),
        chunk_frames=f.count("temporal_merge_kernel_size", video.chunk_frames),
        total_patches=limit("in_patch_limit_video", video.total_patches),
        max_frames=limit("max_num_frames_each_video", video.max_frames),
    )


def _background(top: Fields) -> Background | None:
    if top.is_null("transparent_bg_config"):
        return None
    f = top.section("transparent_bg_config")
    if (pattern := f.one_of("pattern", *SOLID, "chessboard", default="black")) in SOLID:
        return Background(SOLID[pattern], SOLID[pattern])
    levels = []
    for key, default in (("chessboard_white_value", 255), ("chessboard_gray_value", 200)):
        levels.append(f.count(key, default, least=0))
        if levels[-1] > 255:
            f.refuse(key, f"expected a level from 0 to 255, got {levels[-1]}")
    first, second = levels if f.flag("chessboard_square_on_top_left", True) else levels[::-1]
    return Background(first, second, f.count("chessboard_square_size", 16))
