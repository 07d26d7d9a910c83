"""The shape of one run, and the seeded inputs that have it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import inf, prod

import torch
from torch import Tensor

from kimi_ref.backends.base import Capabilities
from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit
from kimi_ref.parity.probes.combined import ordinary_ids
from kimi_ref.parity.probes.idle import rotates
from kimi_ref.vision.geometry import token_counts
from kimi_ref.weights.config.write import context_length

Grid = tuple[int, int, int]


@dataclass(frozen=True, kw_only=True)
class Shape:
    tokens: int = 1  # of text in the prompt, besides the media; 0 for a tower on its own
    grids: tuple[Grid, ...] = ()  # each item's (t, h, w); they are spread over the rows
    batch: int = 1
    padding: int = 0  # of the last row's `tokens`, how many are padding
    pad_right: bool = False
    stray_pad: bool = False  # an unmasked pad id beside media; never drawn, as no prompt has one
    steps: tuple[int, ...] = ()  # the tokens of each step after the prefill
    seed: int = 0  # of the ids and pixels
    stride: int = 1  # how many positions apart neighbouring tokens are
    packed: bool = False  # the rows without their padding, joined into one by `cu_seqlens`
    repeated: bool = False  # every text token is the same

    def __post_init__(self) -> None:
        object.__setattr__(self, "grids", tuple(map(tuple, self.grids)))
        object.__setattr__(self, "steps", tuple(self.steps))
        counts = (self.batch, self.tokens or len(self.grids), self.stride, *self.steps)
        if min(counts) < 1 or not 0 <= self.padding < max(self.tokens, 1):
            raise InputError(f"{self!r}: sizes must be positive, and padding less than tokens")
        if self.packed and self.steps:
            raise InputError(f"{self!r}: packed sequences cannot be run in steps")
        check_limit("tokens", self.batch * (self.tokens + sum(self.steps)), "tokens")
        check_limit("grids", self.patches, "patches")

    def __str__(self) -> str:
        parts = [f"{self.tokens} token{'s' * (self.tokens > 1)}"] if self.tokens else []
        if self.grids:
            listed = " + ".join("x".join(map(str, grid)) for grid in self.grids)
            parts.append(f"grid{'s' * (len(self.grids) > 1)} {listed}")
        if self.batch > 1:
            parts.append(f"batch {self.batch}")
        if self.packed:
            parts.append("packed" + f", the last shorter by {self.padding}" * bool(self.padding))
        elif self.padding:
            parts.append(f"{self.padding} padded on the {'right' if self.pad_right else 'left'}")
        if self.repeated:
            parts.append("all the same")
        if self.stride > 1:
            parts.append(f"{self.stride:,} positions apart")
        if self.stray_pad:
            parts.append("an unmasked pad id")
        if self.steps:
            parts.append(f"then {' + '.join(map(str, self.steps))} through the cache")
        return ", ".join(parts)

    @property
    def patches(self) -> int:
        return sum(map(prod, self.grids))

    def _media_by_row(self, config: Config) -> list[list[int]]:
        rows: list[list[int]] = [[] for _ in range(self.batch)]
        if self.grids:
            if config.vision is None:
                raise InputError("grids: this model has no vision tower")
            for n, count in enumerate(token_counts(torch.tensor(self.grids), config.vision)):
                rows[n * self.batch // len(self.grids)].append(count)
        return rows

    def length(self, config: Config) -> int:
        """Of a row, with its media and its later steps."""
        return self.tokens + max(map(sum, self._media_by_row(config))) + sum(self.steps)

    def inputs(self, config: Config) -> dict[str, Tensor]:
        """A trace's inputs, with one placeholder for each media token."""
        generator = torch.Generator().manual_seed(self.seed)
        inputs = self._text(config, generator) if self.tokens else {}
        if self.grids and (vision := config.vision):
            size = (self.patches, 3, vision.patch_size, vision.patch_size)
            # 8-bit levels, as real pictures have: some backends take no others.
            inputs["pixel_values"] = torch.randint(256, size, generator=generator) / 127.5 - 1
            inputs["grid_thws"] = torch.tensor(self.grids)
        return inputs

    def _text(self, config: Config, generator: torch.Generator) -> dict[str, Tensor]:
        ordinary, length = ordinary_ids(config), self.length(config)
        # Drawn column by column, so that a shorter prompt is the start of a longer one.
        drawn = torch.randint(len(ordinary), (length, self.batch), generator=generator)
        if self.repeated:
            drawn = drawn[:1].expand_as(drawn)
        ids, prompt = ordinary[drawn].T.contiguous(), length - sum(self.steps)
        mask = torch.ones_like(ids)
        first = prompt - self.padding if self.pad_right else 0
        mask[-1, first : first + self.padding] = 0
        for row, counts in enumerate(self._media_by_row(config)):
            free = mask[row, :prompt].nonzero()[:, 0]
            for n, count in enumerate(counts):
                gap = int(len(free) - sum(counts[n:]) > 1)  # text before it, if any is to spare
                ids[row, free[gap : gap + count]] = config.media_token_id or 0
                free = free[gap + count :]
        if self.stray_pad and config.pad_token_id is not None:
            text = (mask[0] == 1) & (ids[0] != config.media_token_id)
            ids[0, text.nonzero()[0]] = config.pad_token_id
        inputs = {"input_ids": ids.masked_fill(mask == 0, config.pad_token_id or 0)}
        if self.stride > 1:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0) * self.stride
        if self.packed:
            inputs = {name: value[mask == 1][None] for name, value in inputs.items()}
            inputs["cu_seqlens"] = torch.tensor([0, *accumulate(mask.sum(1).tolist())])
        elif self.padding:
            inputs["attention_mask"] = mask
        if self.steps:
            inputs["step_lengths"] = torch.tensor([prompt, *self.steps])
        return inputs

    def within(self, able: Capabilities, config: Config) -> "Shape":
        """The nearest shape that a backend claims to take."""
        grids = self.grids if able.images and config.vision else ()
        grids = grids if able.clips else tuple((1, h, w) for _, h, w in grids)
        while sum(map(prod, grids)) > (able.max_patches or self.patches):
            grids = grids[:-1]
        if not able.text:
            assert config.vision
            return Shape(tokens=0, grids=grids or ((1, *config.vision.merge_size),), seed=self.seed)
        steps = self.steps if able.chunks else (1,) * len(self.steps)
        fits = self.batch * replace(self, grids=grids).length(config) <= (able.max_tokens or inf)
        packed = self.packed and able.packing and self.batch > 1 and fits
        batch = self.batch if able.batches or packed else 1
        steps = steps if able.steps and not packed else ()
        least = Shape(grids=grids, batch=batch, steps=steps, seed=self.seed)
        room = able.max_tokens or self.tokens + least.length(config)
        while least.length(config) > room:
            shorter = {"grids": least.grids[:-1]} if least.grids else {"steps": least.steps[:-1]}
            least = replace(least, **shorter)
        tokens = max(1, min(self.tokens, room - least.length(config) + 1))
        padding = min(self.padding, tokens - 1) if (able.padding or packed) and batch > 1 else 0
        # Decoding after padding on the right would leave a hole, which no engine is asked to take.
        pad_right = self.pad_right and padding > 0 and not (least.steps or packed)
        stray = self.stray_pad and bool(least.grids) and config.pad_token_id is not None
        shape = replace(least, tokens=tokens, padding=padding, pad_right=pad_right, stray_pad=stray)
        gaps = shape.length(config) - 1
        widest = (context_length(config.text) - 1) // gaps if gaps else 1
        stride = max(1, min(self.stride, widest)) if able.positions and rotates(config.text) else 1
        return replace(shape, stride=stride, packed=packed, repeated=self.repeated and tokens > 1)


def training_labels(config: Config, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As for fine-tuning: none for media, for padding, or for a sequence's first quarter.
    Inputs that leave no label get no labels, and so no backward pass."""
    if (ids := inputs.get("input_ids")) is None:
        return {}
    real = inputs.get("attention_mask", torch.ones_like(ids)).flatten() != 0
    bounds = inputs.get("cu_seqlens", torch.arange(len(ids) + 1) * ids.shape[1]).tolist()
    labels = ids.flatten().masked_fill(~real, -100)
    labels[labels == config.media_token_id] = -100
    for start, end in pairwise(bounds):
        tokens = real[start:end].nonzero()[:, 0] + start
        labels[tokens[: 1 + len(tokens) // 4]] = -100
    return {"labels": labels.view_as(ids)} if (labels >= 0).any() else {}
