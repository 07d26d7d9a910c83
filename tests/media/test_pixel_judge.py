"""The backends here are written as a port would write them, apart from the known mistakes."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image, ImageOps

import kimi_ref
from kimi_ref import InputError, preprocess
from kimi_ref.media import Video, describe
from kimi_ref.parity.pixels.judge import judge_pixels
from tests.media.pictures import checkpoint, noise


@pytest.fixture(scope="module")
def models(recordings, tmp_path_factory):
    """With a budget of 16 patches, so that small pictures shrink."""
    settings = json.dumps({"media_proc_cfg": {"in_patch_limit": 16}})
    return {
        name: kimi_ref.load(checkpoint(recordings / name, tmp_path_factory.mktemp("m"), settings))
        for name in ("kimi-k2.5", "kimi-k3")
    }


def photo(channels=3, seed=0):
    return noise(25, 18, seed, channels).resize((131, 75), Image.Resampling.NEAREST)


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.info["exif"] = exif.tobytes()
    return image


def on(image, colour):
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)


def by_torch(**how):
    def resize(image, size):
        x = torch.tensor(np.array(image)).permute(2, 0, 1)[None].float()
        return F.interpolate(x, size[::-1], **how)[0].permute(1, 2, 0)

    return resize


def port(
    model,
    image,
    load=lambda image: image,
    resize=lambda image, size: image.resize(size, Image.Resampling.BICUBIC),
    fill=0.0,
    scale=lambda x: x / 127.5 - 1,
    order="h a w b c y x",
):
    image = load(image).convert("RGB")
    x = torch.tensor(np.asarray(resize(image, describe([image], model)[0].resized))).float()
    x = F.pad(x, (0, 0, 0, -x.shape[1] % 28, 0, -x.shape[0] % 28), value=fill)
    patches = rearrange(scale(x), f"(h a y) (w b x) c -> {order}", a=2, b=2, y=14, x=14)
    return patches.reshape(-1, 3, 14, 14), torch.tensor([[1, x.shape[0] // 14, x.shape[1] // 14]])


def names(result):
    return {explanation.name for explanation in result.diagnosis}


CLIP = torch.tensor([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])
MISTAKES = {
    "exif-applied": {"load": ImageOps.exif_transpose},
    "alpha-on-white": {"load": lambda image: on(image, "white")},
    "alpha-on-black": {"load": lambda image: on(image, "black")},
    "resize-bilinear": {"resize": by_torch(mode="bilinear", antialias=True)},
    "resize-lanczos": {"resize": lambda image, size: image.resize(size, Image.Resampling.LANCZOS)},
    "resize-without-antialiasing": {"resize": by_torch(mode="bicubic")},
    "resize-in-floats": {"resize": by_torch(mode="bicubic", antialias=True)},
    "stretched-not-padded": {"resize": lambda image, _: image.resize((84, 56))},
    "cropped-not-padded": {"resize": lambda image, size: image.resize(size).crop((0, 0, 56, 28))},
    "padding-after-normalising": {"fill": 127.5},
    "padding-white": {"fill": 255.0},
    "channels-bgr": {"scale": lambda x: x.flip(-1) / 127.5 - 1},
    "normalised-as-clip": {"scale": lambda x: (x / 255 - CLIP[0]) / CLIP[1]},
    "not-normalised": {"scale": lambda x: x / 255},
    "not-divided-by-255": {"scale": lambda x: (x - 0.5) / 0.5},
    "divided-by-256": {"scale": lambda x: x / 128 - 1},
    "patches-in-merge-blocks": {"order": "h w a b c y x"},
    "patches-channels-last": {"order": "h a w b y x c"},
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_fails_and_is_named(models, mistake):
    model, image = models["kimi-k2.5"], turned(photo(4))
    pixels, grids = port(model, image, **MISTAKES[mistake])
    result = judge_pixels(model, [image], pixels, grids)
    assert not result.ok and names(result) == {mistake}
    assert (result.tap == "grid_thws") == (mistake in ("exif-applied", "cropped-not-padded"))


def test_mistakes_made_together_are_all_named(models):
    model, image = models["kimi-k2.5"], turned(photo(4))
    load = lambda image: on(ImageOps.exif_transpose(image), "white")  # noqa: E731
    pixels, grids = port(model, image, load, by_torch(mode="bicubic"))
    assert names(judge_pixels(model, [image], pixels.bfloat16(), grids)) == {
        "exif-applied",
        "alpha-on-white",
        "resize-without-antialiasing",
    }


def test_k3_needs_its_chessboard_and_the_files_own_mode(models):
    model, palette = models["kimi-k3"], photo().convert("P")
    for image, mistake in [(photo(4), "alpha-discarded"), (palette, "rgb-too-early")]:
        assert judge_pixels(model, [image], **preprocess([image], model)).ok
        assert names(judge_pixels(model, [image], *port(model, image))) == {mistake}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "scale",
    [
        lambda x, dtype: (x / 127.5 - 1).to(dtype),
        lambda x, dtype: (x.to(dtype) / 255 - 0.5) / 0.5,
        lambda x, dtype: (x.to(dtype) - 127.5) / 127.5,
        lambda x, dtype: x.to(dtype) * (2 / 255) - 1,
    ],
)
def test_honest_arithmetic_passes_and_two_levels_in_one_value_do_not(models, dtype, scale):
    model, image = models["kimi-k2.5"], noise(50, 40)
    pixels, grids = port(model, image, scale=lambda x: scale(x, dtype))
    for stored in (pixels, pixels.double().flatten(1)):
        result = judge_pixels(model, [image], stored, grids[:, 1:])
        assert result.ok and result.budget < 1 / 255
    pixels[3, 1, 2, 2] += 2 / 127.5
    result = judge_pixels(model, [image], pixels, grids)
    assert not result.ok and "1 of 9,408 values differ, all in the green" in result.message


@pytest.mark.parametrize(
    "mistake, message",
    [
        ({"fill": 77.0}, "all in the padding, by up to 77 "),
        ({"fill": math.nan}, "not finite"),
        ({"load": ImageOps.mirror}, "values differ"),
        ({"scale": lambda x: (x / 255) ** 1.02 * 2 - 1}, "values differ"),
    ],
)
def test_an_unknown_mistake_is_described_and_not_misnamed(models, mistake, message):
    model = models["kimi-k2.5"]
    result = judge_pixels(model, [photo()], *port(model, photo(), **mistake))
    assert not result.ok and not result.diagnosis and message in result.message


def test_items_are_judged_in_order_and_counted(models):
    model, images = models["kimi-k3"], [photo(), photo(seed=1), photo(seed=2)]
    media = preprocess([images[0], images[2], images[1]], model)
    result = judge_pixels(model, images, **media)
    assert names(result) == {"items-out-of-order"} and result.message.startswith("items[1]")
    with pytest.raises(InputError, match="there are 2, but grid_thws has 3"):
        judge_pixels(model, images[:2], **media)


@pytest.mark.parametrize(
    "kept, mistake",
    [
        ([0, 2, 4, 5, 7, 9], None),
        ([0, 1, 3, 5, 6, 8], "frames-floored"),
        (range(10), "frames-not-sampled"),
    ],
)
def test_the_sampling_of_a_video(models, kept, mistake):
    model, frames = models["kimi-k2.5"], [noise(28, 28, n) for n in range(10)]
    media = preprocess([[frames[n] for n in kept], photo()], model)
    result = judge_pixels(model, [Video(frames, fps=10 / 3), photo()], **media)
    assert result.ok == (mistake is None) and names(result) == {mistake} - {None}


def test_diff_reports_the_mistake_first(models, tmp_path):
    model = models["kimi-k2.5"]
    photo().save(tmp_path / "cat.png")
    pixels, grids = port(model, photo(), fill=127.5)
    dump = kimi_ref.trace(model, "mm_projector", pixel_values=pixels, grid_thws=grids)
    report = kimi_ref.diff(model, dump, images=[tmp_path / "cat.png"])
    assert (report.first_failure, report.diagnosis) == (
        "pixel_values",
        ["padding-after-normalising"],
    )
