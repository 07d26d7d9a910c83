"""Running the golden model one unit at a time, and starting it in the middle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.config import Config
from kimi_ref.model import Kimi
from kimi_ref.parity.taps.following import following
from kimi_ref.parity.taps.inputs import Case
from kimi_ref.parity.taps.table import Unit, units_of
from kimi_ref.text.layout import Layout
from kimi_ref.vision.geometry import Geometry, plan_geometry


class State(NamedTuple):
    """What one unit hands the next: patches, then media features, then the residual stream."""

    x: Tensor | None = None
    blocks: tuple[Tensor, ...] = ()

    def to(self, like: Tensor) -> "State":
        x = None if self.x is None else self.x.to(like)
        return State(x, tuple(block.to(like) for block in self.blocks))


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Engines often leave TF32 switched on for the whole process."""
    if device.type != "cuda":
        yield
        return
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def boundary_taps(config: Config, layer: int) -> list[str]:
    """The layers whose outputs are the finished blocks, after the first, that `layer` reads."""
    if not (size := config.text.block_size):
        return []
    layers = [unit for unit in units_of(config) if unit.kind == "layer"]
    return [layers[n - 1].paths[0] for n in range(size, layer, size)]


class UnitRunner:
    def __init__(self, case: Case) -> None:
        self.case = case
        self._geometries: dict[torch.dtype, Geometry] = {}

    def geometry(self, model: Kimi) -> Geometry:
        if (dtype := wide(model.dtype)) not in self._geometries:
            assert model.config.vision
            grids = self.case.inputs["grid_thws"].to(model.device)
            self._geometries[dtype] = plan_geometry(grids, model.config.vision, dtype)
        return self._geometries[dtype]

    def run(
        self,
        model: Kimi,
        unit: Unit,
        state: State,
        logit_positions: Tensor | None = None,
        steps: list[slice] | None = None,
    ) -> State:
        """With `steps`, a layer takes its tokens in those pieces, through its cache."""
        inputs, layout = self.case.inputs, self.case.layout
        x, blocks = state.to(model.like)
        if unit.kind == "patch_embed":
            pixels = inputs["pixel_values"].to(model.like)
            return State(model.vision_tower.patch_embed(pixels, self.geometry(model)))
        if unit.kind == "block":
            return State(model.get_submodule(unit.paths[0])(x, self.geometry(model)))
        if unit.kind == "projector":
            tower, geometry = model.vision_tower, self.geometry(model)
            x = tower.encoder.final_layernorm(x)
            return State(
                model.projector(tower.merge(x, geometry.merge_index, geometry.merge_weight))
            )
        assert layout
        if unit.kind == "embedding":
            given = inputs.get("inputs_embeds")
            x = model.embed(inputs["input_ids"], self.case.prompt, x) if given is None else given
            return State(x.to(model.like).masked_fill(~layout.real[..., None], 0))
        assert x is not None
        if unit.kind == "head":
            x = model.decoder.finish(x, blocks)
            if logit_positions is not None:
                x = x[torch.arange(len(x), device=x.device)[:, None], logit_positions]
            model.head(x)
            return State()
        layer, cache, pieces = model.get_submodule(unit.paths[0]), None, []
        if self.case.forest:
            with following(layer, self.case.forest):
                return State(*layer(x, blocks, layout)[:2])
        if not steps or len(steps) == 1:
            return State(*layer(x, blocks, layout)[:2])
        for rows in steps:
            so_far = Layout(layout.positions[:, rows], layout.sequences[:, : rows.stop])
            out, stack, cache = layer(x[:, rows], tuple(b[:, rows] for b in blocks), so_far, cache)
            pieces.append((out, *stack))
        x, *stack = (torch.cat(piece, dim=1) for piece in zip(*pieces, strict=True))
        return State(x, tuple(stack))


def state_taps(
    config: Config, index: int, holds: Callable[[str], bool], own: bool
) -> list[str] | None:
    """The taps that give the state before a unit, if all are held: x, then the later blocks.

    With `own`, a block's or layer's own `.input` will do for x. A model with attention
    residuals also needs its first block, which is the embedding.
    """
    units = units_of(config)
    unit, before = units[index], units[index - 1].output if index else None
    own_input = f"{unit.paths[0]}.input" if own and unit.kind in ("block", "layer") else None
    x = next((name for name in (before, own_input) if name and holds(name)), None)
    layer = {"layer": unit.number, "head": config.text.layers}.get(unit.kind, 0)
    boundaries = boundary_taps(config, layer)
    return [x, *boundaries] if x and all(map(holds, boundaries)) else None


def reads_embedding(config: Config, unit: Unit) -> bool:
    """Whether the embedding is among the finished blocks that a unit is handed."""
    after_first = unit.kind == "head" or (unit.kind == "layer" and unit.number > 0)
    return bool(config.text.block_size) and after_first
