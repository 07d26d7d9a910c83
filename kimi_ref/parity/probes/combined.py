"""One set of inputs that reaches most mechanisms of a model at once. `named.py` reaches all."""

import torch
from torch import Tensor

from kimi_ref.config import Config, TextConfig, VisionConfig
from kimi_ref.parity.probes.idle import KERNEL_CHUNK, yarn_reach
from kimi_ref.vision.geometry import token_counts

DECODE_STEPS = 3


def ordinary_ids(config: Config) -> Tensor:
    """Every token id but the media placeholder and the pad."""
    special = (config.media_token_id, config.pad_token_id)
    return torch.tensor([n for n in range(config.text.vocab_size) if n not in special])


def revealing_length(text: TextConfig) -> int:
    """Enough tokens to cross KDA's chunks, to make the indexer drop keys and to let YaRN show."""
    dropping = text.indexer.top_k * 9 // 8 if text.indexer else 0
    return max(KERNEL_CHUNK, dropping, min(yarn_reach(text), 4096)) + 16


def wide_grid(vision: VisionConfig) -> list[int]:
    """A still for which the position table is stretched one way and shrunk the other."""
    a, b = vision.merge_size
    return [1, 2 * a, min(vision.table_size[1] // b + 2, vision.max_side // b) * b]


def _grids(vision: VisionConfig) -> list[list[int]]:
    """One wide still, one small, and one clip."""
    a, b = vision.merge_size
    return [wide_grid(vision), [1, 3 * a, b], [min(3, vision.max_frames), a, 2 * b]]


def probing_inputs(config: Config, seed: int = 0) -> dict[str, Tensor]:
    """Two prompts, the second padded on the left, with media, then a few decode steps.

    Placeholders are already repeated, as most engines want them.
    """
    text, generator = config.text, torch.Generator().manual_seed(seed)
    inputs: dict[str, Tensor] = {}
    counts: list[int] = []
    if vision := config.vision:
        inputs["grid_thws"] = grids = torch.tensor(_grids(vision))
        shape = (int(grids.prod(1).sum()), 3, vision.patch_size, vision.patch_size)
        inputs["pixel_values"] = torch.rand(shape, generator=generator) * 2 - 1
        counts = token_counts(grids, vision)
    length = max(revealing_length(text), sum(counts) + 2 * len(counts) + 16)
    ordinary = ordinary_ids(config)
    ids = ordinary[torch.randint(len(ordinary), (2, length), generator=generator)]
    start = 2
    for count in counts:
        ids[0, start : start + count] = config.media_token_id or 0
        start += count + 2
    mask = torch.ones_like(ids)
    mask[1, : length // 3] = 0
    steps = torch.tensor([length - DECODE_STEPS] + [1] * DECODE_STEPS)
    return {"input_ids": ids, "attention_mask": mask, "step_lengths": steps} | inputs
