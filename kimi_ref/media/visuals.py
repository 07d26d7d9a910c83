"""Whatever the user gave, as an image or a video whose frames are decoded only when asked for."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from PIL import Image, UnidentifiedImageError

from kimi_ref.errors import InputError
from kimi_ref.files import refuse_lfs_pointer
from kimi_ref.limits import check_limit
from kimi_ref.media.config import Size

Picture = str | os.PathLike[str] | Image.Image
# The further frames of other formats are pages, layers or a camera's previews.
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "FLI")


@dataclass(frozen=True)
class Video:
    """Frames in order, or an animated file, to be sampled from `fps` frames a second.

    Without `fps`, a file plays at its own average rate, and separate frames are all kept.
    """

    frames: Iterable[Picture] | Picture
    fps: float | None = None


@dataclass(frozen=True)
class Visual:
    """One image or one video, of which only the header has been read."""

    name: str
    size: Size
    read: Callable[[Sequence[int]], Iterator[Image.Image]]  # these frames, in rising order
    frames: int | None = None  # None for an image
    fps: float | None = None  # None if the frames are already sampled


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Pillow's decoders raise many kinds of error, and its warnings are not for our users."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        refuse_lfs_pointer(Path(name))
        raise InputError(f"{name}: not an image or an animation that Pillow reads") from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"cannot be decoded: {error}"
        raise InputError(f"{name}: {cause}") from error


@contextmanager
def _opened(picture: Picture, name: str) -> Iterator[Image.Image]:
    with decoding(name):
        if not isinstance(picture, Image.Image):
            with Image.open(picture) as image:
                yield image
            return
        frame = picture.tell()
        try:
            yield picture
        finally:
            if picture.tell() != frame:
                picture.seek(frame)


def _name(picture: object, place: str) -> str:
    if isinstance(picture, str | os.PathLike):
        return os.fspath(picture)
    if not isinstance(picture, Image.Image):
        raise InputError(
            f"{place}: expected a path or a Pillow image, got {type(picture).__name__}"
        )
    return place


def _is_animated(image: Any) -> bool:
    return getattr(image, "format", None) in ANIMATED_FORMATS and image.is_animated


def _size(picture: Picture, name: str) -> Size:
    with _opened(picture, name) as image:
        if not min(image.size):
            raise InputError(f"{name}: is empty")
        return image.size


def _read_pictures(
    named: list[tuple[Picture, str]], frames: Sequence[int]
) -> Iterator[Image.Image]:
    for frame in frames:
        with _opened(*named[frame]) as image:
            decoded = image.copy()
        yield decoded


def _read_animation(
    picture: Picture, name: str, first: int, frames: Sequence[int]
) -> Iterator[Image.Image]:
    with _opened(picture, name) as image:
        for frame in frames:
            image.seek(first + frame)
            yield image.copy()


def _animation(picture: Picture, name: str, fps: float | None) -> Visual:
    with _opened(picture, name) as image:
        first = int(bool(image.info.get("default_image")))  # an APNG's poster is not played
        size, frames = image.size, getattr(image, "n_frames", 1) - first
    check_limit(name, frames * math.prod(size), "unpacked bytes in one tensor")
    read = partial(_read_animation, picture, name, first)
    if fps is None and frames > 1:
        milliseconds = sum(frame.info.get("duration", 0) for frame in read(range(frames)))
        if not milliseconds > 0:
            raise InputError(f"{name}: its frames have no duration; give Video(file, fps=...)")
        fps = 1000 * frames / milliseconds
    return Visual(name, size, read, frames, fps)


def _frames(pictures: Iterable[Picture], place: str, fps: float | None) -> Visual:
    named: list[tuple[Picture, str]] = []
    stored = isinstance(pictures, Sequence)
    for n, picture in enumerate(pictures):
        name = _name(picture, f"{place}[{n}]")
        if isinstance(picture, Image.Image) and not stored:  # an iterator may reuse its image
            with decoding(name):
                picture = picture.copy()
        elif named and picture is named[-1][0] and _is_animated(picture):
            raise InputError(f"{name}: the same open animation again; copy each frame")
        named.append((picture, name))
    if not named:
        raise InputError(f"{place}: a video with no frames")
    size = _size(*named[0])
    for picture, name in named[1:]:
        if (other := _size(picture, name)) != size:
            raise InputError(f"{name}: is {other}, but the video's first frame is {size}")
    return Visual(place, size, partial(_read_pictures, named), len(named), fps)


def _visual(item: Any, place: str) -> Visual:
    if isinstance(item, list | tuple):
        item = Video(item)
    if not isinstance(item, Video):
        name = _name(item, place)
        with _opened(item, name) as image:
            animated = _is_animated(image)
        if animated:
            return _animation(item, name, None)
        return Visual(name, _size(item, name), partial(_read_pictures, [(item, name)]))
    if item.fps is not None and not (isinstance(item.fps, Real) and 1e-6 < item.fps < 1e6):
        raise InputError(f"{place}: fps must be a positive number, got {item.fps!r}")
    fps = item.fps and float(item.fps)
    if isinstance(item.frames, Iterable) and not isinstance(item.frames, str):
        return _frames(item.frames, place, fps)
    return _animation(item.frames, _name(item.frames, place), fps)


def open_visuals(items: Any) -> list[Visual]:
    single = isinstance(items, str | bytes) or not isinstance(items, Iterable)
    visuals = [_visual(item, f"items[{n}]") for n, item in enumerate([items] if single else items)]
    if not visuals:
        raise InputError("items: give at least one image or video")
    return visuals
