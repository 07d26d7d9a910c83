import hashlib
import json
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kimi_ref
from kimi_ref import InputError, preprocess
from kimi_ref.media import count_tokens, describe, media_config
from tests.media.pictures import VISION_RELEASES, levels_of, noise, picture_of


@pytest.mark.parametrize("release", ["kimi-k2.5", "kimi-k3"])
def test_every_recorded_picture_gives_moonshots_levels(recordings, release):
    expected = json.loads((recordings / "images/expected.json").read_text())
    assert len(expected) == 13
    for name, by_release in expected.items():
        media = preprocess([recordings / "images" / name], release)
        levels = levels_of(media["pixel_values"])
        assert by_release[release] == {
            "grid_thw": media["grid_thws"][0].tolist(),
            "levels_sha256": hashlib.sha256(levels.tobytes()).hexdigest(),
            "level_sum": int(levels.sum(dtype=np.int64)),
        }, name


@pytest.mark.parametrize(
    "release, size, resized, tokens",
    [
        *((release, (1, 1), (1, 1), 1) for release in VISION_RELEASES),
        *((release, (640, 480), (640, 480), 414) for release in VISION_RELEASES),
        ("kimi-vl", (1920, 1080), (1196, 672), 1032),
        ("kimi-vl", (4000, 3000), (1036, 777), 1036),
        ("kimi-k2.5", (1920, 1080), (1920, 1080), 2691),
        ("kimi-k2.5", (4000, 3000), (2073, 1554), 4200),
        ("kimi-k2.5", (10000, 100), (7168, 71), 768),
        ("kimi-k3", (1920, 1080), (1920, 1080), 2691),
        ("kimi-k3", (4000, 3000), (4000, 3000), 15444),
        ("kimi-k3", (10000, 100), (7168, 71), 768),
        ("kimi-k3.1", (4000, 3000), (4000, 3000), 15444),
    ],
)
def test_sizes_and_token_counts(release, size, resized, tokens):
    (item,) = describe([Image.new("1", size)], release)
    assert (item.size, item.resized, item.tokens) == (size, resized, tokens)
    assert count_tokens(size, release) == tokens


def test_kimi_vl_refuses_a_side_of_512_patches():
    assert count_tokens((510 * 14, 14), "kimi-vl") == 255
    for size in [(10000, 100), (510 * 14 + 1, 14), (13, 100000)]:
        with pytest.raises(InputError, match="allows 511"):
            count_tokens(size, "kimi-vl")


@pytest.mark.parametrize("release", VISION_RELEASES)
def test_token_count_equals_the_rows_that_the_tower_returns(release):
    model = kimi_ref.load(f"{release}-tiny")
    config = replace(media_config(model), image_patches=24)  # small enough that most sizes shrink

    @given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 200)), min_size=1, max_size=2))
    def holds(sizes):
        rows = model.encode_media(**preprocess([noise(*size) for size in sizes], config))
        assert len(rows) == sum(count_tokens(size, config) for size in sizes)

    holds()


def test_values_and_patch_order():
    image = noise(30, 15)
    media = preprocess([image, image], "kimi-k2.5")
    assert media["grid_thws"].tolist() == [[1, 2, 4]] * 2
    padded = np.zeros((28, 56, 3))
    padded[:15, :30] = image
    for n, patch in enumerate(media["pixel_values"]):
        top, left = n % 8 // 4 * 14, n % 4 * 14
        expected = (np.float32(padded[top : top + 14, left : left + 14] / 255) - 0.5) * 2
        assert torch.equal(patch, torch.from_numpy(expected).permute(2, 0, 1))


@pytest.mark.parametrize("release", VISION_RELEASES)
@pytest.mark.parametrize(
    "mode", ["1", "L", "LA", "P", "PA", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV", "I", "I;16", "F"]
)
def test_an_opaque_image_in_any_mode_equals_its_rgb(release, mode):
    image = noise(28, 56).convert("L" if mode == "I;16" else "RGB")
    image = (image.convert("P") if mode == "PA" else image).convert(mode)
    assert np.array_equal(picture_of(preprocess([image], release)), image.convert("RGB"))
    long = preprocess([image.resize((7500, 10) if release != "kimi-vl" else (3000, 280))], release)
    assert long["grid_thws"][0, 2] == (512 if release != "kimi-vl" else 210)


def test_kimi_vl_pads_before_it_converts():
    palette = Image.new("P", (5, 5), 1)
    palette.putpalette([9, 8, 7, 1, 2, 3])
    for image, padding in [(Image.new("CMYK", (5, 5)), [255] * 3), (palette, [9, 8, 7])]:
        assert picture_of(preprocess([image], "kimi-vl"))[-1, -1].tolist() == padding
        assert picture_of(preprocess([image], "kimi-k3"))[-1, -1].tolist() == [0, 0, 0]


def test_paths_and_open_images_agree_and_are_left_alone(recordings):
    path = recordings / "images/palette-transparent.gif"
    with Image.open(path) as image:
        results = [preprocess(items, "kimi-k3") for items in ([image], [str(path)], path)]
        assert image.mode == "P"
    assert all(torch.equal(r["pixel_values"], results[0]["pixel_values"]) for r in results)


@pytest.mark.parametrize("name", ["photo.mpo", "pages.tiff"])
def test_previews_and_pages_do_not_make_a_video(tmp_path, name):
    noise(28, 28).save(tmp_path / name, save_all=True, append_images=[noise(28, 28, 1)])
    (item,) = describe([tmp_path / name], "kimi-k3")
    assert item.grid == (1, 2, 2) and item.timestamp is None


def _claiming(png, width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda png: png[: len(png) // 2], "truncated"),
        (lambda png: b"", "not an image"),
        (lambda png: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda png: _claiming(png, 10**5, 10**5), "exceeds limit"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, cause):
    noise(60, 60).save(path := tmp_path / "cat.png")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"cat.png: .*{cause}"):
        preprocess([path], "kimi-k3")


@pytest.mark.parametrize(
    "items, source, cause",
    [
        ([], "kimi-k3", "at least one"),
        (["absent.png"], "kimi-k3", "absent.png: No such file"),
        ([np.zeros((4, 4, 3))], "kimi-k3", r"items\[0\]: expected a path or a Pillow image"),
        ([Image.new("RGB", (0, 4))], "kimi-k3", "is empty"),
        ([Image.new("1", (3584, 3584))] * 33, "kimi-k3", "patches is over the limit"),
        ([noise(4, 4)], "kimi-k2", "no vision tower"),
        ([noise(4, 4)], "kimi-k9", "kimi-k9: "),
        ([noise(4, 4)], torch.nn.Linear(1, 1), "source: expected"),
    ],
)
def test_bad_arguments(items, source, cause):
    with pytest.raises(InputError, match=cause):
        preprocess(items, source)


@pytest.mark.parametrize("size", [(0, 4), (4.5, 4), (4,), 4, (10**400, 4)])
def test_bad_sizes(size):
    with pytest.raises(InputError, match="size: "):
        count_tokens(size, "kimi-k3")


@pytest.mark.parity
def test_kimi_vl_agrees_with_mlx_vlms_processor():
    from mlx_vlm.models.kimi_vl.processing_kimi_vl import KimiVLImageProcessor

    theirs = KimiVLImageProcessor(pad_input=True, image_mean=(0.5,) * 3, image_std=(0.5,) * 3)
    images = [noise(75, 40), noise(1300, 900)]
    found, media = theirs.preprocess(images), preprocess(images, "kimi-vl")
    assert np.array_equal(found["image_grid_hws"], media["grid_thws"][:, 1:])
    assert np.array_equal(
        levels_of(torch.tensor(np.array(found["pixel_values"]))), levels_of(media["pixel_values"])
    )
