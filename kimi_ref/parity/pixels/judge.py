"""Judges a backend's `pixel_values` and grids against the original files, and names the mistake."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.media.config import MediaConfig
from kimi_ref.media.pipeline import Plans, frame_patches, plan_all
from kimi_ref.media.plan import Item
from kimi_ref.media.settings import media_config
from kimi_ref.media.visuals import Visual
from kimi_ref.model import Kimi
from kimi_ref.parity.dtypes import NARROWEST_FIRST
from kimi_ref.parity.pixels.mistakes import PatchGrid, PixelMistake, Preprocessor, pixel_mistakes
from kimi_ref.parity.report import Explanation
from kimi_ref.parity.run.case import plan_case

LEVEL = 1 / 255
MARGIN = 1.5  # over the honest error, which keeps bfloat16's budget under one level
SLACK = 3 * LEVEL  # in diagnosis alone: another library's rounding, sharpened by the filter
MOST_MISTAKES = 3
BEAM = 2  # how many partial explanations are followed up
PROGRESS = 0.9  # one is followed up only if it leaves less than this share of the error


class PixelResult(NamedTuple):
    """The error is the worst value's, as a share of the range from black to white."""

    ok: bool
    tap: str  # "pixel_values" or "grid_thws"
    error: float
    budget: float
    diagnosis: tuple[Explanation, ...] = ()
    message: str = ""


class Trial(NamedTuple):
    mistakes: tuple[PixelMistake, ...]
    worst: float
    mean: float


def _errors(values: Tensor, golden: Tensor, config: MediaConfig) -> Tensor:
    scale = torch.tensor(config.std).view(3, 1, 1)
    return (values.float() - golden).abs_().mul_(scale).nan_to_num_(math.inf, math.inf)


def _budget(values: Tensor, config: MediaConfig) -> float:
    """What normalising costs when every step is rounded to the backend's precision."""
    dtype = next(
        t for t in NARROWEST_FIRST if (values.to(t) == values).logical_or(values.isnan()).all()
    )
    dtype = dtype if dtype.itemsize < 8 else torch.float32  # the release's own
    levels = torch.arange(256, dtype=torch.float64) / 255
    mean, std = (torch.tensor(x, dtype=torch.float64)[:, None] for x in (config.mean, config.std))
    rounded = (levels.to(dtype) - mean.to(dtype)) / std.to(dtype)
    honest = float((rounded * std - (levels - mean)).abs().max())
    return MARGIN * honest + 4 * torch.finfo(torch.float32).eps


class DumpedItems(NamedTuple):
    """The backend's items from some point on."""

    grids: list[PatchGrid]
    patches: tuple[Tensor, ...]
    budget: float
    last: bool  # no later image or video can own the items that follow

    def holds(self, grids: Sequence[PatchGrid]) -> bool:
        return (self.grids if self.last else self.grids[: len(grids)]) == grids


def _diagnose(
    visual: Visual, number: int, given: DumpedItems, config: MediaConfig
) -> list[PixelMistake]:
    """The fewest mistakes that together reproduce an item. Found by beam search."""
    resized = lru_cache(BEAM + 1)(lambda preprocessor: preprocessor.resized(visual, number))
    golden_grids, golden = Preprocessor(config).finish(
        resized(Preprocessor(config).up_to_resizing())
    )

    def attempt(*chosen: PixelMistake) -> Trial | None:
        preprocessor = reduce(
            lambda preprocessor, mistake: mistake.apply(preprocessor), chosen, Preprocessor(config)
        )
        try:
            grids, patches = preprocessor.finish(resized(preprocessor.up_to_resizing()))
        except InputError:  # no backend could have made this mistake on this file
            return None
        if chosen and grids == golden_grids and (patches == golden).all():
            return None
        if not given.holds(grids) or number >= len(grids):
            return Trial(chosen, math.inf, math.inf)
        errors = _errors(given.patches[number], torch.from_numpy(patches), preprocessor.config)
        return Trial(chosen, float(errors.max()), float(errors.mean()))

    unexplained = attempt()
    assert unexplained
    beam, near = [unexplained], min(LEVEL, unexplained.mean / 4)
    candidates = pixel_mistakes(config, true_colour=next(visual.read([0])).mode == "RGB")
    for size in range(1, MOST_MISTAKES + 1):
        trials = [
            trial
            for best in beam
            for mistake in candidates
            if all(mistake.step != s.step for s in best.mistakes)
            and (trial := attempt(*best.mistakes, mistake))
        ]
        candidates = [trial.mistakes[0] for trial in trials] if size == 1 else candidates
        trials.sort(key=lambda trial: trial.mean)
        for trial in trials:
            rounded = trial.mean < near and not all(mistake.exact for mistake in trial.mistakes)
            if trial.worst <= given.budget + SLACK * rounded:
                return list(trial.mistakes)
        beam = [trial for trial in trials if trial.mean < PROGRESS * beam[0].mean][:BEAM]
    return []


def _pattern(errors: Tensor, item: Item, budget: float) -> str:
    (frames, rows, columns), side = item.grid, errors.shape[-1]
    over = (errors > budget).view(frames, rows, columns, 3, side, side)
    picture = over.permute(0, 3, 1, 4, 2, 5).reshape(frames, 3, rows * side, columns * side)
    where = ""
    if not picture[..., : item.resized[1], : item.resized[0]].any():
        where = ", all in the padding"
    elif len(channels := picture.any((0, 2, 3)).nonzero()) == 1:
        where = f", all in the {('red', 'green', 'blue')[int(channels)]} channel"
    worst = float(errors.max())
    size = f"by up to {worst / LEVEL:.3g} of 255 levels" if worst < math.inf else "some not finite"
    if worst < 4 * LEVEL:
        size += ", as another decoder or resizer would give"
    return f"{int(over.sum()):,} of {over.numel():,} values differ{where}, {size}"


def _label(item: Item) -> str:
    return f"{item.name} at {item.timestamp}" if item.timestamp else item.name


def _compare(
    visual: Visual, items: list[Item], given: DumpedItems, config: MediaConfig
) -> tuple[int, PixelResult]:
    """An image's or video's first wrong item, if there is one, and the result up to it."""
    if not given.holds(expected := [item.grid for item in items]):
        found = given.grids if given.last else given.grids[: len(items)]
        message = f"{visual.name}: expected grids {expected[:8]}, got {found[:8]}"
        return 0, PixelResult(False, "grid_thws", math.inf, 0.0, (), message)
    largest, frames = 0.0, frame_patches(visual, items, config)
    for number, item in enumerate(items):
        golden = torch.cat([next(frames) for _ in item.frames])
        errors = _errors(given.patches[number], golden, config)
        if (largest := max(largest, float(errors.max()))) > given.budget:
            message = f"{_label(item)}: {_pattern(errors, item, given.budget)}"
            return number, PixelResult(False, "pixel_values", largest, given.budget, (), message)
    return 0, PixelResult(True, "pixel_values", largest, given.budget)


def _misplaced(later: Plans, given: DumpedItems, config: MediaConfig) -> tuple[Explanation, ...]:
    for visual, items in later:
        if _compare(visual, items, given._replace(last=False), config)[1].ok:
            fix = f"Keep the items in prompt order: {visual.name} comes too early."
            return (Explanation(name="items-out-of-order", fix=fix),)
    return ()


def judge_pixels(model: Kimi, images: Any, pixel_values: Tensor, grid_thws: Tensor) -> PixelResult:
    """`images` are what `preprocess` takes. The first item that is wrong is diagnosed."""
    config = media_config(model)
    plans = plan_all(images, config)
    case = plan_case(model, {"pixel_values": pixel_values, "grid_thws": grid_thws})
    values, grids = case.inputs["pixel_values"].detach().cpu(), list(map(tuple, case.grids))
    values = values.float() if values.dtype.itemsize == 1 else values
    if len(plans) != len(grids) and all(visual.frames is None for visual, _ in plans):
        raise InputError(f"images: there are {len(plans)}, but grid_thws has {len(grids)} items")
    patches, budget = values.split([math.prod(grid) for grid in grids]), _budget(values, config)

    largest, start = 0.0, 0
    for n, (visual, items) in enumerate(plans, 1):
        given = DumpedItems(grids[start:], patches[start:], budget, last=n == len(plans))
        number, result = _compare(visual, items, given, config)
        if not result.ok:
            diagnosis = _misplaced(plans[n:], given, config) or tuple(
                Explanation(name=mistake.name, fix=mistake.fix)
                for mistake in _diagnose(visual, number, given, config)
            )
            return result._replace(diagnosis=diagnosis)
        largest, start = max(largest, result.error), start + len(items)
    return PixelResult(True, "pixel_values", largest, budget)
