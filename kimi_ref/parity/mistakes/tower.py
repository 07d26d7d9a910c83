"""Mistakes in the tower's blocks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.precision import wide
from kimi_ref.fast.attention import blocked_attention
from kimi_ref.fast.tower import leaky_attention
from kimi_ref.parity.mistakes.catalogue import Constant, Site, mistake
from kimi_ref.parity.mistakes.patches import has_clips
from kimi_ref.parity.mistakes.rope import THETA_BOUNDS, THETAS, rotate_halves
from kimi_ref.parity.run.edits import (
    change_arguments,
    change_use,
    replace_forward,
    watch_arguments,
)
from kimi_ref.vision.encoder import Block
from kimi_ref.vision.geometry import Geometry
from kimi_ref.vision.rope2d import rope2d_angles


def _turn_halves(site: Site, arrange: Callable[[Tensor], Tensor]) -> None:
    def turn(x: Tensor, position: Tensor) -> Tensor:
        theta = site.module.rope.constants["theta"]
        angles = arrange(rope2d_angles(position, x.shape[-1], theta, wide(x.dtype)))
        return rotate_halves(x, angles.cos(), angles.sin())

    replace_forward(site.module.rope, turn)


@mistake(Block, "In 2D RoPE, even pairs turn with the column and odd pairs with the row.")
def rope2d_axes_swapped(site: Site) -> None:
    change_arguments(site.module.rope, position=lambda position: position.flip(1))


@mistake(Block, "In 2D RoPE, pair channel 2j with 2j+1, not with j + d/2.")
def rope2d_split_halves(site: Site) -> None:
    _turn_halves(site, lambda angles: angles)


@mistake(Block, "Turn adjacent pairs, alternating column and row, not a row and a column block.")
def rope2d_row_and_column_blocks(site: Site) -> None:
    _turn_halves(site, lambda angles: torch.cat([angles[:, 1::2], angles[:, 0::2]], dim=1))


@mistake(Block, "Apply 2D RoPE to the tower's queries and keys.")
def rope2d_dropped(site: Site) -> None:
    replace_forward(site.module.rope, lambda x, position: x)


@mistake(
    Block,
    "Use theta {right} in 2D RoPE; the backend's behaves like {value}.",
    constant=Constant(
        lambda site: site.module.rope.constants["theta"], (800000.0, *THETAS), bounds=THETA_BOUNDS
    ),
)
def rope2d_theta(site: Site, value: float) -> None:
    site.module.rope.constants["theta"] = value


@mistake(Block, "Split wqkv's output as [3, heads, d], not [heads, 3, d].")
def vision_qkv_by_head(site: Site) -> None:
    def regroup(x: Tensor) -> Tensor:
        return x.unflatten(1, (site.module.heads, 3, -1)).transpose(1, 2).flatten(1)

    change_use(site.module.wqkv, regroup)


@mistake(
    Block,
    "Scale the tower's scores by {right}, from its head width; the backend's is {value}.",
    constant=Constant(
        lambda site: site.module.core.constants["scale"],
        (1.5**0.5,),
        relative=True,
        bounds=(1 / 32, 32),
    ),
)
def vision_softmax_scale(site: Site, value: float) -> None:
    site.module.core.constants["scale"] = value


def _segments(site: Site, segment: Callable[[Geometry], Tensor]) -> None:
    arguments = watch_arguments(site.module)
    change_arguments(site.module.core, item=lambda _: segment(arguments.geometry))


@mistake(Block, "Mask attention so that a patch sees only its own image or clip.")
def vision_attends_across_items(site: Site) -> None:
    _segments(site, lambda geometry: torch.zeros_like(geometry.item))


@mistake(
    Block,
    "Hide other items' patches with -inf; adding a boolean mask to the scores hides nothing "
    "(--set attend_across_items=true matches it).",
    when=lambda site: site.config.vision and not site.config.vision.attend_across_items,
)
def vision_mask_added_to_scores(site: Site) -> None:
    site.module.core.fn = leaky_attention


@mistake(Block, "Cut attention at each item's own boundary, not into equal segments.")
def vision_equal_segments(site: Site) -> None:
    def equal(geometry: Geometry) -> Tensor:
        item = geometry.item
        return torch.arange(len(item), device=item.device) * (item.max() + 1) // len(item)

    _segments(site, equal)


@mistake(Block, "Let a patch attend to every frame of its clip.", when=has_clips)
def vision_attends_within_frames(site: Site) -> None:
    _segments(site, lambda geometry: geometry.item * (geometry.time.max() + 1) + geometry.time)


@mistake(Block, "The tower's attention is not causal.")
def vision_causal(site: Site) -> None:
    def causal(q: Tensor, k: Tensor, v: Tensor, item: Tensor) -> Tensor:
        order = torch.arange(len(item), device=item.device)

        def visible(rows: slice) -> Tensor:
            return ((item[rows, None] == item) & (order[rows, None] >= order))[None]

        scale = site.module.core.constants["scale"]
        return blocked_attention(q[None], k[None], v[None], scale, visible)[0]

    replace_forward(site.module.core, causal)


@mistake(Block, "Use the tanh form of GELU in the tower; only the projector's is exact.")
def vision_gelu_exact(site: Site) -> None:
    replace_forward(site.module.mlp.activation, F.gelu)


@mistake(Block, "Use the tanh form of GELU in the tower, not CLIP's x * sigmoid(1.702 x).")
def vision_quick_gelu(site: Site) -> None:
    replace_forward(site.module.mlp.activation, lambda x: x * (1.702 * x).sigmoid())
