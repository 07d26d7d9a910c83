"""Probes: named inputs, each of which reaches something that ports have got wrong."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

import torch
from PIL import Image
from torch import Tensor

from kimi_ref.config import Config, VisionConfig
from kimi_ref.errors import InputError
from kimi_ref.media import MediaConfig, media_config, preprocess
from kimi_ref.media.plan import plan_item
from kimi_ref.parity.probes.combined import ordinary_ids, revealing_length, wide_grid
from kimi_ref.parity.probes.idle import KERNEL_CHUNK, SPLIT_LENGTH, rotates
from kimi_ref.vision.geometry import checked_grids, token_counts
from kimi_ref.weights.config.write import context_length, release_like
from kimi_ref.weights.loading.trained import SINK_TOKEN

Frames = list[Image.Image]  # of one item: one for an image, several for a clip


@dataclass(frozen=True)
class Probe:
    name: str
    about: str  # what a port must do to run it
    inputs: dict[str, Tensor]
    items: list[Frames] = field(default_factory=list)  # the pictures behind `pixel_values`


class Drawing:
    """Seeded ids and pictures."""

    def __init__(self, config: Config, seed: int) -> None:
        self.generator, self.ordinary = torch.Generator().manual_seed(seed), ordinary_ids(config)
        self.first = SINK_TOKEN if SINK_TOKEN in self.ordinary else int(self.ordinary[0])

    def tokens(self, count: int) -> Tensor:
        others = self.ordinary[self.ordinary != self.first]
        return others[torch.randint(len(others), (count,), generator=self.generator)]

    def prompt(self, length: int) -> Tensor:
        """[length]. Like a real one, it starts with the token that holds massive values."""
        return torch.cat([torch.tensor([self.first]), self.tokens(length - 1)])

    def picture(self, width: int, height: int) -> Image.Image:
        """Waves under noise, so that no two patches, rows or colours are alike."""
        y, x = torch.arange(height)[:, None, None], torch.arange(width)[:, None]
        down, across, phase = torch.rand(3, 3, generator=self.generator)
        waves = torch.sin((down * y + across * x) / 6 + 6 * phase)
        noise = torch.rand(height, width, 3, generator=self.generator) * 2 - 1
        return Image.fromarray((127.5 + 80 * waves + 47 * noise).byte().numpy())

    def transparent(self, width: int, height: int) -> Image.Image:
        """Its alpha is clear in places, opaque in others, and all between."""
        picture, waves = self.picture(width, height), self.picture(width, height).getchannel(0)
        picture.putalpha(waves.point(lambda level: min(255, max(0, 2 * level - 128))))
        return picture


def _one_sequence(config: Config, draw: Drawing) -> Iterator[Probe]:
    def probe(name: str, about: str, ids: Tensor, *steps: int) -> Probe:
        stepped = {"step_lengths": torch.tensor(steps)} if steps else {}
        return Probe(name, about, {"input_ids": ids[None]} | stepped)

    yield probe("plain", "one prompt; start here", draw.prompt(KERNEL_CHUNK + 16))
    yield probe("one-token", "a prompt of one token", draw.tokens(1))
    yield probe(
        "decode",
        "a prefill, then single tokens through the cache",
        draw.prompt(25),
        *(21, 1, 1, 1, 1),
    )
    # Later steps that are shorter than the convolution, and that cross a kernel's chunk.
    steps = (1, 2, 26, KERNEL_CHUNK + 3, 1, 4)
    yield probe(
        "chunked-prefill",
        "a prompt fed through the cache in pieces of several tokens",
        draw.prompt(sum(steps)),
        *steps,
    )
    yield probe(
        "long",
        "a prompt long enough for several chunks, for YaRN and for dropping keys",
        draw.prompt(max(2 * KERNEL_CHUNK + 3, revealing_length(config.text))),
    )
    yield probe(
        "repeated-token",
        "one token again and again, which makes all keys parallel",
        draw.tokens(1).repeat(2 * KERNEL_CHUNK + 16),
    )


def _far_positions(draw: Drawing, context: int) -> Probe:
    count = min(KERNEL_CHUNK, context)
    positions = torch.arange(count) * (context - 1) // max(count - 1, 1)
    return Probe(
        "far-positions",
        "one prompt at given positions, which are spread over the whole context",
        {"input_ids": draw.prompt(count)[None], "position_ids": positions[None]},
    )


def _decoding(probe: Probe, name: str, about: str, steps: int) -> Probe:
    """A probe whose last tokens come one at a time."""
    lengths = torch.tensor([probe.inputs["input_ids"].shape[1] - steps] + [1] * steps)
    return replace(probe, name=name, about=about, inputs=probe.inputs | {"step_lengths": lengths})


def _padded(config: Config, prompts: list[Tensor], left: bool) -> dict[str, Tensor]:
    ids = torch.full((len(prompts), max(map(len, prompts))), config.pad_token_id or 0)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        columns = slice(-len(prompt), None) if left else slice(len(prompt))
        ids[row, columns], mask[row, columns] = prompt, 1
    return {"input_ids": ids, "attention_mask": mask}


def _packed(draw: Drawing, lengths: list[int]) -> dict[str, Tensor]:
    return {
        "input_ids": torch.cat([draw.prompt(length) for length in lengths if length])[None],
        "cu_seqlens": torch.tensor(list(accumulate(lengths, initial=0))),
    }


def _several_sequences(config: Config, draw: Drawing) -> Iterator[Probe]:
    def padded(lengths: list[int], left: bool) -> dict[str, Tensor]:
        return _padded(config, list(map(draw.prompt, lengths)), left)

    batch = torch.stack([draw.prompt(14) for _ in range(3)])
    steps = {"step_lengths": torch.tensor([12, 1, 1])}
    yield Probe("batch", "three prompts, then two decode steps", {"input_ids": batch} | steps)
    yield Probe(
        "left-padding",
        "a batch padded on the left, then two decode steps",
        padded([14, 4, 9], left=True) | steps,
    )
    yield Probe("right-padding", "a batch padded on the right", padded([9, 14, 2], left=False))
    yield Probe(
        "packed",
        "four sequences in one row, split at `cu_seqlens`",
        _packed(draw, [19, 1, KERNEL_CHUNK + 3, 2]),
    )


def _items(
    vision: VisionConfig, media: MediaConfig, draw: Drawing
) -> Iterator[tuple[str, str, list[Frames]]]:
    across, down = media.token_size
    _, rows, columns = wide_grid(vision)
    yield "image", "one image", [[draw.picture(3 * across, 2 * down)]]
    wide = draw.picture(columns * media.patch_size, rows * media.patch_size)
    ragged = draw.picture(across - 1, 3 * down - 5)
    yield (
        "images",
        "an image wider than the position table, and one that is padded",
        [[wide], [ragged]],
    )
    if media.video and (frames := min(3, vision.max_frames, media.video.chunk_frames)) > 1:
        clip = [draw.picture(2 * across, down) for _ in range(frames)]
        yield (
            "clip",
            f"a clip of {frames} frames, then an image",
            [clip, [draw.picture(across, down)]],
        )


def _too_large(media: MediaConfig) -> tuple[int, int]:
    """The size of a picture that must shrink, and then has as few patches as can be."""
    if media.long_side == "shrink":
        width, height = media.side_patches * media.patch_size, media.token_size[1]
    else:
        width = height = math.isqrt(media.image_patches) * media.patch_size
    return width * 9 // 8 + 2 * media.patch_size, height


def _both_forms(
    config: Config, media: MediaConfig, draw: Drawing, name: str, about: str, items: list[Frames]
) -> Iterator[Probe]:
    """Moonshot's K2.5 and K3 expand a placeholder, and engines do not."""
    assert config.vision
    placeholder = torch.tensor([config.media_token_id or 0])
    pixels = preprocess([tuple(clip) if clip[1:] else clip[0] for clip in items], media)
    opening, texts = draw.prompt(3), [draw.tokens(4) for _ in items]
    for suffix, each, counts in [
        ("", "item", [1] * len(items)),
        ("-expanded", "media token", token_counts(pixels["grid_thws"], config.vision)),
    ]:
        pieces = [torch.cat([placeholder.repeat(n), x]) for n, x in zip(counts, texts, strict=True)]
        inputs = {"input_ids": torch.cat([opening, *pieces])[None]}
        inputs |= {key: value.clone() for key, value in pixels.items()}
        yield Probe(name + suffix, f"{about}, with one placeholder for each {each}", inputs, items)


def _harder_media(config: Config, media: MediaConfig, draw: Drawing) -> Iterator[Probe]:
    both_forms, (across, down) = partial(_both_forms, config, media, draw), media.token_size
    about = "one image with alpha, which has as many patches as `image` in another shape"
    yield from both_forms("transparent", about, [[draw.transparent(2 * across, 3 * down)]])
    pair = [[draw.picture(3 * across, 2 * down)], [draw.picture(2 * across, 3 * down)]]
    yield from both_forms("turned-images", "two images of one size, one wide and one tall", pair)

    about = "a batch padded on the left that has an image in its second row, then two decode steps"
    text = draw.prompt(19)
    for probe in both_forms("padded-media", about, [[draw.picture(2 * across, 2 * down)]]):
        padded = _padded(config, [text, probe.inputs["input_ids"][0]], left=True)
        yield _decoding(replace(probe, inputs=probe.inputs | padded), probe.name, probe.about, 2)

    assert config.vision
    size = _too_large(media)
    with suppress(InputError):  # a processor may make more than its tower takes
        item = plan_item("resized", size, media.image_patches, media)
        checked_grids(torch.tensor([item.grid]), config.vision)
        about = "one image with alpha that is too large, and must be resized"
        yield from both_forms("resized", about, [[draw.transparent(*size)]])


def _harder_text(config: Config, draw: Drawing, context: int) -> Iterator[Probe]:
    def prompt(length: int) -> dict[str, Tensor]:
        return {"input_ids": draw.prompt(length)[None]}

    text = config.text
    yield Probe(
        "empty-sequence",
        "three sequences in one row, of which the second has no token",
        _packed(draw, [12, 0, 12]),
    )
    if text.indexer and text.sparse_layers:
        about = "a prefill long enough for dropping keys, then single tokens through the cache"
        long = Probe("", "", prompt(text.indexer.top_k * 3 // 2 + KERNEL_CHUNK))
        yield _decoding(long, "long-decode", about, 8)
    if rotates(text) and context > 3:
        about = "a prompt at far positions, then single tokens through the cache at the last ones"
        far = _far_positions(draw, context - 2)
        last = {"input_ids": draw.tokens(2), "position_ids": torch.arange(context - 2, context)}
        inputs = {name: torch.cat([x, last[name][None]], 1) for name, x in far.inputs.items()}
        yield _decoding(replace(far, inputs=inputs), "far-decode", about, 2)
    if context > (length := SPLIT_LENGTH + KERNEL_CHUNK + 3):
        about = "a prompt long enough to be split among chips, or prefilled in an engine's pieces"
        yield Probe("very-long", about, prompt(length))


def draw_probes(
    config: Config, seed: int = 0, context: int | None = None, media: MediaConfig | None = None
) -> list[Probe]:
    """`context` and `media` are the checkpoint's own, where they differ from its release's."""
    if not 0 <= seed < 2**63:
        raise InputError(f"seed: expected a number that is not negative, got {seed}")
    # New probes are drawn last, so that a seed keeps the inputs that people have run.
    draw, context = Drawing(config, seed), context or context_length(config.text)
    found = [*_one_sequence(config, draw), *_several_sequences(config, draw)]
    if rotates(config.text):
        found.append(_far_positions(draw, context))
    if config.vision:
        media = media or media_config(replace(release_like(config), config=config))
        for name, about, items in _items(config.vision, media, draw):
            found += _both_forms(config, media, draw, name, about, items)
        found += _harder_media(config, media, draw)
    return [*found, *_harder_text(config, draw, context)]


def probes(config: Config, seed: int = 0) -> dict[str, dict[str, Tensor]]:
    """Name -> inputs for `trace`, from one plain prompt to packing, far positions and clips.

    Each probe with media comes twice: with one placeholder for each item, as Moonshot's K2.5 and
    K3 want, and as NAME-expanded with one for each media token, as engines want.
    """
    if not isinstance(config, Config):
        raise InputError(f"config: expected a model's `.config`, got {type(config).__name__}")
    return {probe.name: probe.inputs for probe in draw_probes(config, seed)}
