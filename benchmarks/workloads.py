"""Inputs and backends that several benchmarks share."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kimi_ref
from kimi_ref.common.attention import Visible
from kimi_ref.common.op import Op
from kimi_ref.config import Config
from kimi_ref.fast.attention import blocked_attention, fused_attention
from kimi_ref.model import Kimi
from kimi_ref.parity.report import Report
from kimi_ref.presets import get_preset
from kimi_ref.text.kda import chunked_kda
from kimi_ref.vision.encoder import item_attention
from kimi_ref.weights.loading.loader import ModelSource
from kimi_ref.weights.writing.shrink import shrink

FOUR_LINEAR_LAYERS = shrink(get_preset("kimi-linear"), layers=4, experts=16, vocab=2048)


def image(patches: int) -> dict[str, Tensor]:
    """Seeded noise on the squarest grid of that many patches."""
    height = max(n for n in range(2, math.isqrt(patches) + 1, 2) if patches % (2 * n) == 0)
    pixels = torch.rand(patches, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    grid = torch.tensor([[1, height, patches // height]])
    return {"pixel_values": pixels.mul_(2).sub_(1), "grid_thws": grid}


def prompt(config: Config, tokens: int, patches: int = 0) -> dict[str, Tensor]:
    """Seeded text tokens, after an image if there are patches."""
    ordinary = config.media_token_id or config.text.vocab_size
    ids = torch.randint(ordinary, (1, tokens), generator=torch.Generator().manual_seed(0))
    if not patches:
        return {"input_ids": ids}
    return {"input_ids": F.pad(ids, (1, 0), value=config.media_token_id), **image(patches)}


def fused_mla(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Visible) -> Tensor:
    return fused_attention(q, k, v, scale, visible(slice(None)))


def fused_vision(q: Tensor, k: Tensor, v: Tensor, item: Tensor, scale: float) -> Tensor:
    return fused_attention(q[None], k[None], v[None], scale, (item[:, None] == item)[None])[0]


def reordered(source: ModelSource, **options: Any) -> Kimi:
    """An honest bfloat16 backend whose arithmetic is not the judge's.

    Its MLA is absorbed, its attention fused, and its KDA takes chunks of another size.
    """
    model = kimi_ref.load(source, torch.bfloat16, absorbed_mla=True, **options)
    others: dict[Any, Any] = {
        blocked_attention: fused_mla,
        item_attention: fused_vision,
        chunked_kda: partial(chunked_kda, chunk_size=8),
    }
    for module in model.modules():
        if isinstance(module, Op):
            module.fn = others.get(module.fn, module.fn)
    return model


def passing_report(model: Kimi, dump: Any) -> Report:
    if (report := kimi_ref.diff(model, dump)).verdict != "pass":
        raise SystemExit(f"an honest run did not pass:\n{report}")
    return report
