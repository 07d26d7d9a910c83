"""Named kinds of input. Each fits any of the benchmark's models."""

import random

import torch
from torch import Tensor

from benchmarks.detection.harsh import SINK_TOKEN
from benchmarks.detection.models import FROM_SCRATCH, TRAINED
from benchmarks.detection.trained import PASSAGE, TOKENS
from kimi_ref.config import Config, VisionConfig
from kimi_ref.parity.dumps.traffic import Segment, link_rows, number_requests
from kimi_ref.parity.probes.combined import ordinary_ids
from kimi_ref.vision.geometry import token_counts

ORDINARY_TOKENS = 250  # the seeded models' special tokens come after these
KINDS = ("prompt", "short", "batch", "long-decode", "packed", "repeated", "flat-images")


def _media(vision: VisionConfig, flat: bool, generator: torch.Generator) -> dict[str, Tensor]:
    """Two stills and a clip. A flat item has one colour throughout."""
    grids = torch.tensor([[1, 4, 6], [1, 2, 2], [min(2, vision.max_frames), 2, 4]])
    items = []
    for patches in grids.prod(1).tolist():
        shape = (patches, 3, vision.patch_size, vision.patch_size)
        noise = torch.rand((1, 3, 1, 1) if flat else shape, generator=generator) * 2 - 1
        items.append(noise.expand(shape).bfloat16().float())
    return {"pixel_values": torch.cat(items), "grid_thws": grids}


def inputs_of(kind: str, config: Config, seed: int, model: str = "") -> dict[str, Tensor]:
    """`KINDS`, or "80-tokens", or "outputs": twelve requests whose last tokens are decoded."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    vision, inputs, trained = config.vision, {}, model in TRAINED
    if vision and (trained or kind in ("batch", "flat-images", "outputs")):
        inputs = _media(vision, kind == "flat-images", generator)
        if trained:
            return inputs
    batch, length, decoded = {
        "prompt": (1, draw.choice([33, 65, 150]), 0),
        "short": (draw.choice([1, 3]), draw.choice([1, 2, 5, 9]), 0),
        "batch": (2, 36 if trained else 72, 3),
        "long-decode": (1, 32, 16),
        "packed": (1, 80, 0),
        "repeated": (1, draw.choice([64, 256]), draw.choice([0, 3])),
        "flat-images": (1, 24, 0),
        "80-tokens": (1, 80, 3),
        "outputs": (12, 128, 20),
    }[kind]
    if trained:
        length = min(length, TOKENS)
        ids = torch.arange(length).repeat(batch, 1)
        if kind == "outputs":  # equal requests would be as good as one
            ids[:, 1:] = 1 + (ids[:, :-1] + 7 * torch.arange(batch)[:, None]) % (length - 1)
    elif model in FROM_SCRATCH:
        text = torch.tensor(list(f"{PASSAGE} ".encode()))
        starts = torch.randint(len(text), (batch, 1), generator=generator)
        ids = text[(starts + torch.arange(length)) % len(text)]
    else:
        ids = torch.randint(1, ORDINARY_TOKENS, (batch, length), generator=generator)
        ids[:, 0] = SINK_TOKEN
    if kind == "repeated":
        ids[:, draw.choice([0, 1]) :] = int(ids[0, draw.randrange(1, length)])
    if inputs:
        start = 2
        for count in token_counts(inputs["grid_thws"], vision):
            ids[0, start : start + count] = config.media_token_id
            start += count + 1
    if kind == "batch":  # the second request is padded on the left
        ids[1] = ids[1].roll(length // 3)
        inputs["attention_mask"] = (
            torch.arange(length) >= torch.tensor([[0], [length // 3]])
        ).long()
    if kind == "packed":
        inputs["cu_seqlens"] = torch.tensor([0, length - 13, length - 12, length])
    if decoded:
        inputs["step_lengths"] = torch.tensor([length - decoded] + [1] * decoded)
    return inputs | {"input_ids": ids}


def traffic_inputs(config: Config, seed: int = 0) -> dict[str, Tensor]:
    """Three requests as a serving engine would run them, on text alone.

    The first prompt is split over two passes, the second request takes a prefix from it, and both
    have drafts rejected. The third joins late.
    """
    ordinary, generator = ordinary_ids(config), torch.Generator().manual_seed(seed)
    draw = ordinary[torch.randint(len(ordinary), (3, 96), generator=generator)].tolist()
    draw[1][:16] = draw[0][:16]
    passes = [  # request, start, length
        [(0, 0, 40)],
        [(0, 40, 30), (1, 16, 9)],
        [(0, 70, 5), (1, 25, 4), (2, 0, 7)],
        [(1, 26, 1), (0, 73, 5), (2, 7, 1)],
        [(2, 8, 1), (0, 75, 1)],
    ]
    segments, ids = [], []
    for requests in passes:
        for request, start, length in requests:  # what is computed again is another token
            fresh = ordinary[torch.randint(len(ordinary), (length,), generator=generator)].tolist()
            draw[request][start : start + length] = fresh if start else draw[request][:length]
            ids += draw[request][start : start + length]
        segments.append([Segment(n, a, b, draw[n].copy()) for n, a, b in requests])
    return {
        "input_ids": torch.tensor([ids]),
        "previous_rows": torch.tensor(link_rows(segments, ids)),
        "request_ids": torch.tensor(number_requests(segments)),
        "step_lengths": torch.tensor([sum(s.length for s in found) for found in segments]),
    }
