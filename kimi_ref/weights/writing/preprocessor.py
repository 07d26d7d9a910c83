"""The `preprocessor_config.json` of a release, in Moonshot's keys, for a tower of any size."""

from typing import Any

from kimi_ref.config import VisionConfig

_K25 = {
    "in_patch_limit": 16384,
    "in_patch_limit_each_frame": 4096,
    "in_patch_limit_video": None,
    "patch_limit_on_one_side": 512,
    "sample_fps": 2.0,
    "max_num_frames_each_video": None,
    "fixed_output_tokens": None,
    "timestamp_mode": "hh:mm:ss.fff",
}
_K3 = _K25 | {
    "in_patch_limit": 65536,
    "in_patch_limit_each_frame": 16384,
    "in_patch_limit_video": 655360,
    "sample_fps": 8.0,
    "transparent_bg_fill_stage": "after_resize",
    "transparent_bg_config": {
        "pattern": "chessboard",
        "chessboard_square_size": 8,
        "chessboard_square_on_top_left": True,
        "chessboard_white_value": 255,
        "chessboard_gray_value": 180,
    },
}


def preprocessor_document(release: str, vision: VisionConfig) -> dict[str, Any]:
    """`kimi_ref.media` reads it back as that release's preprocessing."""
    rows, columns = vision.merge_size
    common = {"patch_size": vision.patch_size, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if release == "kimi-vl":
        limits = {"in_token_limit": 4096, "pad_input": True}
        return common | limits | {"merge_kernel_size": [rows, columns]}
    sizes = {
        "merge_kernel_size": rows if rows == columns else [rows, columns],
        "temporal_merge_kernel_size": min(4, vision.max_frames),
    }
    return {"media_proc_cfg": common | sizes | (_K25 if release == "kimi-k2.5" else _K3)}
