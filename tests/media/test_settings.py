import json
from dataclasses import replace

import pytest
import torch
from PIL import Image

import kimi_ref
from kimi_ref import InputError, preprocess
from kimi_ref.media import count_tokens, media_config
from tests.media.pictures import checkpoint, picture_of


@pytest.fixture
def k3_with(recordings, tmp_path):
    def make(**settings):
        text = json.dumps({"media_proc_cfg": settings})
        return checkpoint(recordings / "kimi-k3", tmp_path, text)

    return make


def test_the_released_file_equals_the_preset_however_it_was_saved(recordings, released, tmp_path):
    text = (released / "Kimi-K2.5.preprocessor_config.json").read_text()
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
        folder = checkpoint(recordings / "kimi-k2.5", tmp_path, saved)
        assert media_config(folder) == media_config("kimi-k2.5") == media_config("kimi-k2.6")


def test_a_checkpoint_without_the_file_has_its_releases_values(recordings):
    assert media_config(recordings / "kimi-k3/checkpoint") == media_config("kimi-k3-tiny")


def test_the_file_overrides_only_what_it_holds(k3_with):
    folder = k3_with(in_patch_limit=16, image_mean=[0, 0.5, 1], image_std=0.25, sample_fps=1)
    k3 = media_config("kimi-k3")
    changes = {"image_patches": 16, "mean": (0, 0.5, 1), "std": (0.25,) * 3}
    for source in (folder, str(folder), kimi_ref.load(folder)):
        assert media_config(source) == replace(k3, **changes, video=replace(k3.video, sample_fps=1))
    assert count_tokens((560, 560), folder) == 4
    white = preprocess(Image.new("RGB", (28, 28), "white"), folder)["pixel_values"]
    assert torch.equal(white[0, :, 0, 0], torch.tensor([4.0, 2.0, 0.0]))


@pytest.mark.parametrize(
    "flat",
    [
        {"in_token_limit": 16, "merge_kernel_size": [2, 2], "pad_input": True},
        {"max_patches": 16, "merge_size": 2, "size": {"max_height": 512, "max_width": 512}},
    ],
    ids=["kimi-vl", "transformers"],
)
def test_flat_files(recordings, tmp_path, flat):
    folder = checkpoint(recordings / "kimi-k2.5", tmp_path, json.dumps(flat))
    assert media_config(folder) == replace(media_config("kimi-k2.5"), image_patches=16)


@pytest.mark.parametrize(
    "background, levels",
    [
        (None, [7, 7, 7]),
        ({}, [0, 0, 0]),
        ({"pattern": "gray"}, [128, 128, 128]),
        ({"pattern": "chessboard"}, [255, 255, 200]),
        ({"pattern": "chessboard", "chessboard_square_on_top_left": False}, [200, 200, 255]),
        (
            {"pattern": "chessboard", "chessboard_square_size": 8, "chessboard_gray_value": 9},
            [255, 9, 255],
        ),
    ],
)
def test_backgrounds(k3_with, background, levels):
    clear = Image.new("RGBA", (28, 28), (7, 7, 7, 0))
    picture = picture_of(preprocess(clear, k3_with(transparent_bg_config=background)))
    assert picture[0, [0, 8, 16], 0].tolist() == levels


def test_a_background_laid_before_the_resize_shrinks_with_the_image(k3_with):
    clear = Image.new("RGBA", (112, 112))
    for stage, first_grey in [("before_resize", 4), ("after_resize", 8)]:
        folder = k3_with(in_patch_limit=16, transparent_bg_fill_stage=stage)
        assert (picture_of(preprocess(clear, folder))[0, :, 0] < 217).argmax() == first_grey


@pytest.mark.parametrize(
    "key, value",
    [
        ("in_patch_limit", 0),
        ("in_patch_limit", "many"),
        ("in_patch_limit", 10**12),
        ("patch_size", 16),
        ("merge_kernel_size", 3),
        ("temporal_merge_kernel_size", 5),
        ("image_std", [0.5, 0.5, 0]),
        ("image_mean", [0.5]),
        ("sample_fps", None),
        ("fixed_output_tokens", 64),
        ("pad_input", False),
        ("transparent_bg_fill_stage", "never"),
        ("transparent_bg_config", {"pattern": "tartan"}),
        ("transparent_bg_config", {"pattern": "chessboard", "chessboard_gray_value": 256}),
    ],
)
def test_a_bad_setting_is_named_with_its_file(k3_with, key, value):
    with pytest.raises(InputError, match=f"preprocessor_config.json: .*{key}"):
        media_config(k3_with(**{key: value}))
