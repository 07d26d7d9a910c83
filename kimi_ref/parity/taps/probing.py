"""Inputs that reach every mechanism of a model."""

import torch
from torch import Tensor

from kimi_ref.config import Config, VisionConfig
from kimi_ref.parity.taps.idle import KERNEL_CHUNK, yarn_reach
from kimi_ref.vision.geometry import token_counts

DECODE_STEPS = 3


def _grids(vision: VisionConfig) -> list[list[int]]:
    """One still that is stretched one way and shrunk the other, one small, and one clip."""
    a, b = vision.merge_size
    wider = min(vision.table_size[1] // b + 2, vision.max_side // b) * b
    return [[1, 2 * a, wider], [1, 3 * a, b], [min(3, vision.max_frames), a, 2 * b]]


def probing_inputs(config: Config, seed: int = 0) -> dict[str, Tensor]:
    """Two prompts, the second padded on the left, with media, then a few decode steps.

    They are long enough to cross KDA's chunks, to make the indexer drop keys and to let YaRN
    show. Placeholders are already repeated, as most engines want them.
    """
    text, generator = config.text, torch.Generator().manual_seed(seed)
    inputs: dict[str, Tensor] = {}
    counts: list[int] = []
    if vision := config.vision:
        inputs["grid_thws"] = grids = torch.tensor(_grids(vision))
        shape = (int(grids.prod(1).sum()), 3, vision.patch_size, vision.patch_size)
        inputs["pixel_values"] = torch.rand(shape, generator=generator) * 2 - 1
        counts = token_counts(grids, vision)
    length = max(
        KERNEL_CHUNK + 16,
        sum(counts) + 2 * len(counts) + 16,
        text.indexer.top_k * 9 // 8 + 16 if text.indexer else 0,
        min(yarn_reach(text), 4096) + 16,
    )
    special = (config.media_token_id, config.pad_token_id)
    ordinary = torch.tensor([n for n in range(text.vocab_size) if n not in special])
    ids = ordinary[torch.randint(len(ordinary), (2, length), generator=generator)]
    start = 2
    for count in counts:
        ids[0, start : start + count] = config.media_token_id or 0
        start += count + 2
    mask = torch.ones_like(ids)
    mask[1, : length // 3] = 0
    steps = torch.tensor([length - DECODE_STEPS] + [1] * DECODE_STEPS)
    return {"input_ids": ids, "attention_mask": mask, "step_lengths": steps} | inputs
