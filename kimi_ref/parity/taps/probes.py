"""Probes: named inputs, each of which reaches something that ports have got wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from PIL import Image
from torch import Tensor

from kimi_ref.config import Config, VisionConfig
from kimi_ref.errors import InputError
from kimi_ref.media import MediaConfig, media_config, preprocess
from kimi_ref.parity.taps.idle import KERNEL_CHUNK, rotates
from kimi_ref.parity.taps.probing import ordinary_ids, revealing_length, wide_grid
from kimi_ref.vision.geometry import token_counts
from kimi_ref.weights.config.write import context_length, release_like
from kimi_ref.weights.loading.trained import SINK_TOKEN

Frames = list[Image.Image]  # of one item: one for an image, several for a clip


@dataclass(frozen=True)
class Probe:
    name: str
    about: str  # what a port must do to run it
    inputs: dict[str, Tensor]
    items: list[Frames] = field(default_factory=list)  # the pictures behind `pixel_values`


class _Drawing:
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


def _one_sequence(config: Config, draw: _Drawing) -> Iterator[Probe]:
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


def _far_positions(draw: _Drawing, context: int) -> Probe:
    count = min(KERNEL_CHUNK, context)
    positions = torch.arange(count) * (context - 1) // max(count - 1, 1)
    return Probe(
        "far-positions",
        "one prompt at given positions, which are spread over the whole context",
        {"input_ids": draw.prompt(count)[None], "position_ids": positions[None]},
    )


def _several_sequences(config: Config, draw: _Drawing) -> Iterator[Probe]:
    def padded(lengths: list[int], left: bool) -> dict[str, Tensor]:
        ids = torch.full((len(lengths), max(lengths)), config.pad_token_id or 0)
        mask = torch.zeros_like(ids)
        for row, length in enumerate(lengths):
            columns = slice(-length, None) if left else slice(length)
            ids[row, columns], mask[row, columns] = draw.prompt(length), 1
        return {"input_ids": ids, "attention_mask": mask}

    batch = torch.stack([draw.prompt(14) for _ in range(3)])
    steps = {"step_lengths": torch.tensor([12, 1, 1])}
    yield Probe("batch", "three prompts, then two decode steps", {"input_ids": batch} | steps)
    yield Probe(
        "left-padding",
        "a batch padded on the left, then two decode steps",
        padded([14, 4, 9], left=True) | steps,
    )
    yield Probe("right-padding", "a batch padded on the right", padded([9, 14, 2], left=False))
    lengths = [19, 1, KERNEL_CHUNK + 3, 2]
    yield Probe(
        "packed",
        "four sequences in one row, split at `cu_seqlens`",
        {
            "input_ids": torch.cat([draw.prompt(length) for length in lengths])[None],
            "cu_seqlens": torch.tensor(list(accumulate(lengths, initial=0))),
        },
    )


def _items(
    vision: VisionConfig, media: MediaConfig, draw: _Drawing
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


def _with_media(config: Config, media: MediaConfig, draw: _Drawing) -> Iterator[Probe]:
    """Each in both forms: Moonshot's K2.5 and K3 expand a placeholder, and engines do not."""
    assert config.vision
    placeholder = torch.tensor([config.media_token_id or 0])
    for name, about, items in _items(config.vision, media, draw):
        pixels = preprocess([tuple(clip) if clip[1:] else clip[0] for clip in items], media)
        opening, texts = draw.prompt(3), [draw.tokens(4) for _ in items]
        forms = [
            (name, "with one placeholder for each item", [1] * len(items)),
            (
                f"{name}-expanded",
                "with one placeholder for each media token",
                token_counts(pixels["grid_thws"], config.vision),
            ),
        ]
        for form, how, counts in forms:
            pieces = [
                torch.cat([placeholder.repeat(n), text])
                for n, text in zip(counts, texts, strict=True)
            ]
            inputs = {"input_ids": torch.cat([opening, *pieces])[None]}
            inputs |= {key: value.clone() for key, value in pixels.items()}
            yield Probe(form, f"{about}, {how}", inputs, items)


def draw_probes(
    config: Config, seed: int = 0, context: int | None = None, media: MediaConfig | None = None
) -> list[Probe]:
    """`context` and `media` are the checkpoint's own, where they differ from its release's."""
    if not 0 <= seed < 2**63:
        raise InputError(f"seed: expected a number that is not negative, got {seed}")
    draw = _Drawing(config, seed)
    found = [*_one_sequence(config, draw), *_several_sequences(config, draw)]
    if rotates(config.text):
        found.append(_far_positions(draw, context or context_length(config.text)))
    if config.vision:
        media = media or media_config(replace(release_like(config), config=config))
        found += _with_media(config, media, draw)
    return found


def probes(config: Config, seed: int = 0) -> dict[str, dict[str, Tensor]]:
    """Name -> inputs for `trace`, from one plain prompt to packing, far positions and clips.

    Together they leave no mechanism of the model idle. Each probe with media comes twice: with
    one placeholder for each item, as Moonshot's K2.5 and K3 want, and as NAME-expanded with one
    for each media token, as engines want.
    """
    if not isinstance(config, Config):
        raise InputError(f"config: expected a model's `.config`, got {type(config).__name__}")
    return {probe.name: probe.inputs for probe in draw_probes(config, seed)}
