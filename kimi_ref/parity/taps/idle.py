"""The mechanisms that a run's inputs leave idle, so that no verdict on it can cover them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kimi_ref.config import Config, TextConfig
from kimi_ref.parity.taps.inputs import Case
from kimi_ref.text.rope import rope_frequencies

KERNEL_CHUNK = 64  # the chunk of fla's KDA kernels, and of most ports


def yarn_reach(config: TextConfig) -> int:
    """The distance over which YaRN changes some pair's angle by half a radian; 0 without YaRN."""
    if not (rope := config.mla.rope) or not rope.yarn or not config.mla.rope_dim:
        return 0
    scaled, plain = (
        rope_frequencies(config.mla.rope_dim, r) for r in (rope, replace(rope, yarn=None))
    )
    shift = float((plain - scaled).abs().max())
    return math.ceil(0.5 / shift) if shift else 0


def _idle_vision(config: Config, case: Case) -> Iterator[str]:
    if not (vision := config.vision):
        return
    if not case.grids:
        yield "the vision tower (no media)"
        return
    if all((h, w) == vision.table_size for _, h, w in case.grids):
        yield "position-table resampling (only the table's own grid)"
    if all(h == w for _, h, w in case.grids):
        yield "rows against columns (only square grids)"
    if vision.max_frames > 1 and all(t == 1 for t, _, _ in case.grids):
        yield "time embedding and frame pooling (no clip)"
    if len({t * h * w for t, h, w in case.grids}) == 1:
        yield "item boundaries (no two items of different sizes)"


def _idle_text(text: TextConfig, case: Case) -> Iterator[str]:
    if not (layout := case.layout):
        return
    numbers = range(int(layout.sequences.max()) + 1)
    longest = max(int((layout.sequences == n).sum(1).max()) for n in numbers)
    if longest == 1:
        yield "attention between tokens (one token)"
    if text.kda_layers and longest <= KERNEL_CHUNK:
        yield f"KDA's state across chunks (no more than {KERNEL_CHUNK} tokens)"
    if text.indexer and longest <= text.indexer.top_k:
        yield f"key selection (no more than {text.indexer.top_k} tokens)"
    if int(layout.positions.max()) < (reach := yarn_reach(text)):
        yield f"YaRN's frequencies (no more than {reach} positions)"
    if len(case.steps) == 1:
        yield "the cache (no decode steps)"
    if len(layout.real) == 1 and len(numbers) == 1:
        yield "batching (one sequence)"
    if layout.real.all() and layout.cu_seqlens is None:
        yield "padding and packing"


def idle_mechanisms(
    config: Config, case: Case, only: str | None, experts_reached: Sequence[float]
) -> tuple[str, ...]:
    """`only` is the half that was judged; `experts_reached` is the share that each router chose."""
    idle = [] if only == "text" else list(_idle_vision(config, case))
    idle += [] if only == "vision" else _idle_text(config.text, case)
    if experts_reached and (share := 1 - sum(experts_reached) / len(experts_reached)) > 0.1:
        idle.append(f"{share:.0%} of the experts (never chosen)")
    return tuple(idle)
