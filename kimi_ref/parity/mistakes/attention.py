"""Mistakes in MLA: its scale, layout, masks and gate."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.common.attention import Visible
from kimi_ref.common.precision import upcast
from kimi_ref.fast.attention import query_blocks
from kimi_ref.parity.mistakes.catalogue import Constant, Site, mistake
from kimi_ref.parity.mistakes.steps import StepMap, steps_of
from kimi_ref.parity.run.edits import (
    Call,
    change_arguments,
    change_use,
    intercept,
    replace_forward,
    watch_arguments,
)
from kimi_ref.text.layout import unpadded_layout
from kimi_ref.text.mla import MLA


def _has_rope_part(site: Site) -> bool:
    return site.module.config.rope_dim > 0


def _is_expanded(site: Site) -> bool:
    return not site.module.config.absorbed


def _scale_for_width(site: Site, width: int) -> None:
    c = site.module.config
    site.module.scale *= ((c.nope_dim + c.rope_dim) / width) ** 0.5


@mistake(
    MLA,
    "Scale the scores by (nope + rope)^-1/2: the rope part counts even where it is not rotated.",
    when=_has_rope_part,
)
def mla_scale_without_rope_dims(site: Site) -> None:
    _scale_for_width(site, site.module.config.nope_dim)


@mistake(MLA, "Keep the scale (nope + rope)^-1/2 in the absorbed form; it is not the latent's.")
def mla_scale_from_latent_width(site: Site) -> None:
    _scale_for_width(site, site.module.config.kv_rank + site.module.config.rope_dim)


@mistake(
    MLA,
    "Scale MLA's scores by {right}; the backend's scale is {value}.",
    constant=Constant(lambda site: site.module.scale, (0.8,), relative=True, bounds=(1 / 32, 32)),
)
def mla_softmax_scale(site: Site, value: float) -> None:
    site.module.scale = value


def _roll_heads(site: Site, by: int) -> Callable[[Tensor], Tensor]:
    return lambda x: x.unflatten(-1, (site.module.config.heads, -1)).roll(by, -1).flatten(-2)


@mistake(MLA, "Each query head is [nope part, rope part], in that order.", when=_has_rope_part)
def mla_query_rope_part_first(site: Site) -> None:
    c = site.module.config
    projection = site.module.q_proj if c.q_rank is None else site.module.q_b_proj
    change_use(projection, _roll_heads(site, -c.rope_dim))


@mistake(MLA, "Each head of kv_b_proj is [key, value], in that order.", when=_is_expanded)
def mla_value_before_key(site: Site) -> None:
    change_use(site.module.kv_b_proj, _roll_heads(site, -site.module.config.v_dim))


@mistake(MLA, "Split kv_b_proj's output by head first, then into key and value.", when=_is_expanded)
def mla_keys_then_values(site: Site) -> None:
    c = site.module.config

    def regroup(x: Tensor) -> Tensor:
        parts = x.split([c.heads * c.nope_dim, c.heads * c.v_dim], dim=-1)
        return torch.cat([part.unflatten(-1, (c.heads, -1)) for part in parts], -1).flatten(-2)

    change_use(site.module.kv_b_proj, regroup)


@mistake(MLA, "Count the shared key's channels in the scores, rotated or not.", when=_has_rope_part)
def mla_shared_key_dropped(site: Site) -> None:
    keep = -site.module.config.rope_dim
    change_arguments(site.module.core, q=lambda q: F.pad(q[..., :keep], (0, -keep)))


def _gated(site: Site) -> bool:
    return bool(site.module.config.output_gate)


@mistake(MLA, "Multiply the joined heads by sigmoid(g_proj x) before o_proj.", when=_gated)
def mla_gate_dropped(site: Site) -> None:
    replace_forward(site.module.gate, lambda x, gate: x)


@mistake(MLA, "MLA's output gate is a sigmoid, not SiLU.", when=_gated)
def mla_gate_silu(site: Site) -> None:
    replace_forward(site.module.gate, lambda x, gate: x * F.silu(gate))


class _Mask(NamedTuple):
    right: Tensor  # [B, t, S]
    query: Tensor  # [t, 1] the queries' places among the keys
    key: Tensor  # [S]
    layout: Any
    steps: StepMap

    def share(self, values: Tensor) -> Tensor:
        """Where a query and a key have the same of these values [..., S]."""
        return values[..., self.query] == values[..., None, :]


def _mask(site: Site, edit: Callable[[_Mask], Tensor]) -> None:
    """A query that would see nothing keeps its own mask."""
    arguments = watch_arguments(site.module)

    def core(call: Call) -> Any:
        steps = steps_of(layout := arguments.layout or unpadded_layout(call.k))
        key = torch.arange(len(steps.start), device=call.k.device)

        def edited(rows: slice) -> Tensor:
            query = key[-call.q.shape[1] :][rows, None]
            new = edit(_Mask(mask := call.visible(rows), query, key, layout, steps))
            return torch.where(new.any(-1, keepdim=True), new, mask)

        return call(visible=edited)

    intercept(site.module.core, core)


@mistake(MLA, "Mask later tokens: attention is not causal in the backend.", causal=False)
def mla_not_causal(site: Site) -> None:
    _mask(site, lambda m: m.right | (m.share(m.layout.sequences) & m.share(m.steps.start)))


@mistake(MLA, "Let a query see its own key: the causal mask is off by one.")
def mla_hides_own_key(site: Site) -> None:
    _mask(site, lambda m: m.right & (m.key != m.query))


@mistake(MLA, "Let a query see no further than its own key: the causal mask is off by one.")
def mla_sees_next_key(site: Site) -> None:
    _mask(site, lambda m: m.right | ((m.key == m.query + 1) & m.share(m.steps.passes)))


@mistake(MLA, "Mask the padding's keys.", needs="padding")
def mla_attends_to_padding(site: Site) -> None:
    _mask(site, lambda m: m.right | ((m.layout.sequences[:, None] < 0) & (m.key <= m.query)))


@mistake(MLA, "Mask the keys of other packed sequences.", needs="packing")
def mla_attends_across_sequences(site: Site) -> None:
    _mask(site, lambda m: m.right | ((m.key <= m.query) & m.share(m.steps.passes)))


@mistake(MLA, "Attend to the cached keys too, not only to the step's own.", needs="steps")
def mla_cache_ignored(site: Site) -> None:
    _mask(site, lambda m: m.right & m.share(m.steps.start))


@mistake(
    MLA,
    "Align the causal mask with the last key, not the first, when there is a cache.",
    needs="steps",
)
def mla_mask_ignores_cache_length(site: Site) -> None:
    _mask(site, lambda m: m.right & (m.steps.depth <= m.query - m.steps.start[m.query]))


@mistake(
    MLA,
    "Convert base-2 log-sum-exp values before merging the cached and the new keys' results.",
    needs="steps",
)
def mla_merge_with_base_2_logs(site: Site) -> None:
    arguments = watch_arguments(site.module)

    def core(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Visible) -> Tensor:
        start, blocks = steps_of(arguments.layout or unpadded_layout(k)).start, []
        for rows in query_blocks(q.shape[1], k.shape[0] * k.shape[1] * q.shape[2]):
            scores = upcast(q[:, rows].transpose(1, 2) @ k.permute(0, 2, 3, 1)) * scale
            scores = scores.masked_fill(~visible(rows)[:, None], -torch.inf)
            new = start == start[-q.shape[1] :][rows, None]
            own, old = (scores.masked_fill(m, -torch.inf).logsumexp(-1, True) for m in (~new, new))
            scores = scores + torch.where(new, own, old) * (1 / math.log(2) - 1)
            blocks.append((scores.softmax(-1).to(v.dtype) @ v.transpose(1, 2)).transpose(1, 2))
        return torch.cat(blocks, dim=1)

    replace_forward(site.module.core, core)
