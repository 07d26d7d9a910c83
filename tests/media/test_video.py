from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageSequence

from kimi_ref import InputError, preprocess
from kimi_ref.media import Video, describe, media_config
from tests.media.pictures import levels_of, noise


def greys(count):
    """Frame n has level 10 n."""
    return [Image.new("L", (28, 28), 10 * n) for n in range(count)]


def frames_in(media):
    return (levels_of(media["pixel_values"])[::4, 0, 0, 0] // 10).tolist()


def with_video(release, **changes):
    config = media_config(release)
    return replace(config, video=replace(config.video, **changes))


@pytest.mark.parametrize(
    "release, count, fps, chunks, times",
    [
        ("kimi-k2.5", 1, 30, [[0]], ["00.000"]),
        ("kimi-k2.5", 5, 4, [[0, 4]], ["00.000"]),  # 2.5 samples round to 2
        ("kimi-k2.5", 6, 4, [[0, 2, 5]], ["00.000"]),  # and frame 2.5 to 2
        ("kimi-k2.5", 5, 1, [[0, 1, 2, 3], [4]], ["00.000", "04.000"]),
        ("kimi-k2.5", 24, 7, [[0, 4, 8, 12], [15, 19, 23]], ["00.000", "02.142"]),
        ("kimi-k3", 16, 24, [[0, 4, 8, 11], [15]], ["00.000", "00.625"]),
    ],
)
def test_sampling_and_chunks(release, count, fps, chunks, times):
    video = Video(greys(count), fps)
    items, media = describe([video], release), preprocess([video], release)
    assert [list(item.frames) for item in items] == chunks
    assert [item.timestamp for item in items] == [f"00:00:{time}" for time in times]
    assert media["grid_thws"].tolist() == [[len(chunk), 2, 2] for chunk in chunks]
    assert frames_in(media) == [n for chunk in chunks for n in chunk]
    assert [item.tokens for item in items] == [1] * len(chunks)


@pytest.mark.parametrize("release, time", [("kimi-k2.5", "01.199"), ("kimi-k3", "01.200")])
def test_each_release_rounds_milliseconds_its_own_way(release, time):
    config = with_video(release, sample_fps=10, chunk_frames=1)
    assert describe(Video(greys(13), 10), config)[-1].timestamp == f"00:00:{time}"
    assert describe(Video(greys(2), 1 / 3723.5), config)[-1].timestamp.startswith("01:02:03.")


def test_frames_have_their_own_budget_and_the_whole_video_another():
    video = Video([Image.new("1", (1920, 1080))] * 100, 1)
    assert describe(video, "kimi-k2.5")[0].resized == (1196, 672)
    items = describe(video, "kimi-k3")
    assert items[0].resized == (1920, 1080)
    assert sum(item.grid[0] for item in items) == 655360 // (138 * 78)

    short = Video(video.frames[:5], 1)
    items = describe(short, with_video("kimi-k2.5", total_patches=4096, max_frames=2))
    assert [(item.grid[0], item.resized) for item in items] == [(4, (598, 336)), (1, (1196, 672))]
    assert describe(short, with_video("kimi-k3", max_frames=2))[0].frames == (0, 4)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animated_file_plays_at_its_average_rate(tmp_path, suffix):
    first, *rest = greys(10)
    path, durations = tmp_path / f"clip.{suffix}", [100, 400] * 5
    first.save(path, save_all=True, append_images=rest, duration=durations, lossless=True)
    with Image.open(path) as opened:
        opened.seek(3)
        for item in (path, opened, Video(path)):
            assert frames_in(preprocess([item], "kimi-k2.5")) == [0, 2, 4, 7, 9]
        assert opened.tell() == 3
        assert frames_in(preprocess(Video(ImageSequence.Iterator(opened), 10), "kimi-k2.5")) == [
            0,
            9,
        ]
        with pytest.raises(InputError, match="copy each frame"):
            preprocess([list(ImageSequence.Iterator(opened))], "kimi-k2.5")
    assert frames_in(preprocess(Video(path, fps=10), "kimi-k2.5")) == [0, 9]


def test_an_apngs_poster_is_not_a_frame(tmp_path):
    poster, *frames = greys(3)
    options = {"save_all": True, "append_images": frames, "default_image": True, "duration": 500}
    poster.save(tmp_path / "clip.png", **options)
    assert frames_in(preprocess(tmp_path / "clip.png", "kimi-k3")) == [1, 2]


def test_frames_with_no_rate_are_all_kept_in_order_among_stills(tmp_path):
    paths = [tmp_path / f"{n}.png" for n in range(5)]
    for n, path in enumerate(paths):
        noise(30, 20, n).save(path)
    media = preprocess([paths[0], paths, paths[4]], "kimi-k2.5")
    assert media["grid_thws"][:, 0].tolist() == [1, 4, 1, 1]
    stills = preprocess([paths[0], *paths, paths[4]], "kimi-k2.5")
    assert torch.equal(media["pixel_values"], stills["pixel_values"])


def test_an_animation_with_no_durations_needs_a_rate(tmp_path):
    first, *rest = greys(3)
    first.save(path := tmp_path / "clip.gif", save_all=True, append_images=rest)
    with pytest.raises(InputError, match=r"clip.gif: .*fps="):
        preprocess(path, "kimi-k3")
    assert frames_in(preprocess(Video(path, 8), "kimi-k3")) == [0, 1, 2]


@pytest.mark.parametrize(
    "video, release, cause",
    [
        (greys(2), "kimi-vl", "only stills"),
        ([], "kimi-k3", "no frames"),
        ([noise(4, 4), noise(4, 5)], "kimi-k3", r"items\[0\]\[1\]: is \(4, 5\)"),
        *((Video(greys(2), fps), "kimi-k3", "fps must be") for fps in (0, -1, float("nan"), "2")),
    ],
)
def test_bad_videos(video, release, cause):
    with pytest.raises(InputError, match=cause):
        preprocess([video], release)
