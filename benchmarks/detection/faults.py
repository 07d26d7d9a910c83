"""Faults that the catalogue of mistakes does not list. Most touch only a part of one module."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.detection.engines import widened
from kimi_ref.model import Kimi
from kimi_ref.parity.run.edits import (
    change_arguments,
    change_input,
    change_output,
    change_use,
    intercept,
)
from kimi_ref.text.kda import KDA
from kimi_ref.text.layout import Layout
from kimi_ref.text.mla import MLA
from kimi_ref.text.mlp import GatedMLP
from kimi_ref.text.moe import MoE

Change = Callable[[Tensor], Tensor]
Rows = Callable[[Layout], Tensor]  # -> [B, T], true on the rows that a fault touches


@dataclass
class Site:
    """Where one fault is planted, and how large it is."""

    module: Any
    layer: Any  # the decoder layer around the module, if any
    gain: float  # 1 would be no fault
    draw: random.Random

    def on_rows(self, rows: Rows, change: Change) -> Change:
        """`change`, kept to some rows of the step that the layer is working on."""
        layouts: list[Layout] = []
        change_arguments(self.layer, layout=lambda layout: layouts.append(layout) or layout)
        return lambda x: torch.where(rows(layouts[-1])[..., None], change(x), x)

    def scale(self, x: Tensor) -> Tensor:
        return (widened(x) * self.gain).to(x.dtype)

    def scale_part(self, parts: int, axis: int = -1) -> Change:
        """Scales one of that many equal slices of an axis."""
        return _on_part(self.scale, self.draw.randrange(parts), parts, axis)


@dataclass(frozen=True)
class Fault:
    place: str  # a key of what `places` returns
    plant: Callable[[Site], None]
    sized: bool = True  # whether it depends on the gain
    shows_at: str | None = None  # the sibling module whose tap it first changes, if not its own


def places(model: Kimi) -> dict[str, list[str]]:
    """The paths of the modules of each kind."""
    modules = dict(model.named_modules())

    def ending(*endings: str, kind: type = nn.Module) -> list[str]:
        return [n for n, m in modules.items() if n.endswith(endings) and isinstance(m, kind)]

    return {
        "mla": ending("self_attn", kind=MLA),
        "kda": ending("self_attn", kind=KDA),
        "attention": ending("self_attn"),
        "moe": ending("mlp", "block_sparse_moe", kind=MoE),
        "dense": ending("mlp", kind=GatedMLP),
        "norm": ending("input_layernorm", "post_attention_layernorm"),
        "layer": [name for name, module in modules.items() if module in model.decoder.layers],
        "head": ending("lm_head"),
        "tower attention": ending(".wo"),
        "tower mlp": ending(".mlp", kind=nn.Sequential),
        "patches": ending("patch_embed"),
        "projector": ending("projector"),
    }


def _on_part(change: Change, part: int, parts: int, axis: int = -1) -> Change:
    def changed(x: Tensor) -> Tensor:
        pieces = x.tensor_split(parts, axis)
        return torch.cat([change(p) if n == part else p for n, p in enumerate(pieces)], axis)

    return changed


def _edit_weight(module: nn.Module, name: str, change: Change) -> None:
    setattr(module, name, nn.Parameter(change(getattr(module, name)), requires_grad=False))


def decode_steps(layout: Layout) -> Tensor:
    return layout.real & (layout.positions.shape[1] == 1)


def last_request(layout: Layout) -> Tensor:
    return torch.cat([layout.real[:-1] & False, layout.real[-1:]])


def band(layout: Layout) -> Tensor:
    return layout.positions // 8 == 2


def one_token(layout: Layout) -> Tensor:
    return last_request(layout) & (layout.positions == 17)


def rows_gain(rows: Rows, site: Site) -> None:
    change_output(site.module, site.on_rows(rows, site.scale))


def channel_block(site: Site) -> None:
    change_output(site.module, site.scale_part(8))


def one_head(site: Site) -> None:
    change_input(site.module.o_proj, site.scale_part(site.module.config.heads))


def heads_swapped(site: Site) -> None:
    heads = site.module.config.heads
    order = [1, 0, *range(2, heads)]
    change_input(
        site.module.o_proj, lambda x: x.unflatten(-1, (heads, -1))[..., order, :].flatten(-2)
    )


def rank_left_out(last_matrix: str, site: Site) -> None:
    """The all-reduce misses the last of eight ranks."""
    change_input(site.module.get_submodule(last_matrix), _on_part(torch.zeros_like, 7, 8))


def weight_tile(matrix: str, site: Site) -> None:
    """One tile has a wrong block scale."""
    tile = _on_part(site.scale_part(2), site.draw.randrange(2), 2, axis=-2)
    _edit_weight(site.module.get_submodule(matrix), "weight", tile)


def softmax_scale(site: Site) -> None:
    change_arguments(site.module.core, scale=lambda scale: scale * site.gain)


def one_heads_scores(site: Site) -> None:
    change_arguments(site.module.core, q=site.scale_part(site.module.config.heads, axis=2))


def hide_keys(hidden: Callable[[Tensor], Tensor], site: Site) -> None:
    """`hidden` is given, for each visible key, how many visible keys lie at or after it."""

    def narrowed(visible: Callable[[slice], Tensor], rows: slice) -> Tensor:
        mask = visible(rows)
        kept = mask & ~hidden(mask.flip(-1).cumsum(-1).flip(-1))
        return torch.where(kept.any(-1, keepdim=True), kept, mask)

    change_arguments(site.module.core, visible=lambda visible: partial(narrowed, visible))


def stale_page(site: Site) -> None:
    """When decoding, the cache's third page of eight tokens holds what the second does."""

    def stale(past: Tensor | None) -> Tensor | None:
        return None if past is None else torch.cat([past[:, :16], past[:, 8:16], past[:, 24:]], 1)

    change_arguments(site.module.store_latent, past=stale)


def cached_gain(store: str, site: Site) -> None:
    """What is read from the cache has a wrong scale."""
    change_arguments(getattr(site.module, store), past=lambda x: x if x is None else site.scale(x))


def one_heads_argument(name: str, site: Site) -> None:
    change_arguments(site.module.core, **{name: site.scale_part(site.module.config.heads, axis=2)})


def _change_state(site: Site, change: Change) -> None:
    change_arguments(site.module.core, state=lambda x: x if x is None else change(x))


def state_gain(site: Site) -> None:
    _change_state(site, site.scale)


def one_heads_state_lost(site: Site) -> None:
    _change_state(site, _on_part(torch.zeros_like, 1, site.module.config.heads, axis=1))


def states_swapped(site: Site) -> None:
    _change_state(site, lambda state: state.flip(0))


def stale_state(site: Site) -> None:
    """Decode steps never write their state back, so each reads the prefill's."""
    seen: list[Tensor] = []
    _change_state(site, lambda state: seen.append(state) or seen[0])


def conv_block(site: Site) -> None:
    _edit_weight(site.module.v_conv1d, "weight", site.scale_part(8, axis=0))


def _an_expert(site: Site) -> tuple[int, int]:
    """Which one, and of how many. The router's bias favours it, so that some token uses it."""
    bias = site.module.gate.e_score_correction_bias
    return site.draw.choice(bias.topk(len(bias) // 2).indices.tolist()), len(bias)


def _change_weights(site: Site, factor: Callable[[Tensor], Tensor]) -> None:
    """Multiply the experts' weights by a function of the choices, unseen by the router's taps."""
    intercept(site.module.experts, lambda call: call(weights=call.weights * factor(call.chosen)))


def one_expert(site: Site) -> None:
    expert, _ = _an_expert(site)
    _change_weights(site, lambda chosen: torch.where(chosen == expert, site.gain, 1.0))


def one_ranks_experts(site: Site) -> None:
    _change_weights(site, lambda chosen: torch.where(chosen % 4 == 1, site.gain, 1.0))


def expert_overflows(site: Site) -> None:
    """One expert drops the tokens past its capacity."""
    expert, _ = _an_expert(site)
    _change_weights(
        site,
        lambda chosen: (chosen != expert) | ((chosen == expert).sum(1).cumsum(0) <= 8)[:, None],
    )


def expert_nibbles(site: Site) -> None:
    """In one expert, the two weights of each byte change places."""
    swap = _on_part(lambda w: w.unflatten(-1, (-1, 2)).flip(-1).flatten(-2), *_an_expert(site), 0)
    _edit_weight(site.module.experts, "up_proj", swap)


def expert_tile(site: Site) -> None:
    _edit_weight(
        site.module.experts, "down_proj", _on_part(site.scale_part(2), *_an_expert(site), 0)
    )


def expert_aliased(site: Site) -> None:
    """One expert's tokens go to its neighbour."""
    expert, count = _an_expert(site)
    change_arguments(
        site.module.experts, chosen=lambda x: x.masked_fill(x == expert, (expert + 1) % count)
    )


def misroute(rank: int | None, every: int, site: Site) -> None:
    """Every nth token swaps its last expert for the one `rank` places lower, or the worst."""

    def change(_: nn.Module, args: tuple[Tensor, ...], chosen: Tensor) -> Tensor:
        ranking = args[0].scatter(-1, chosen, -torch.inf).argsort(-1, descending=True)
        others = ranking.shape[1] - chosen.shape[1]
        wrong = chosen.clone()
        wrong[every - 1 :: every, -1] = ranking[every - 1 :: every, (rank or others) - 1]
        return wrong

    site.module.gate.choose.register_forward_hook(change)


def add_changed(
    branch: Callable[[Site], nn.Module], change: Callable[[Site], Change], site: Site
) -> None:
    """The branch's own tap is right, but what is added to the stream is not."""
    changed = change(site)
    change_use(branch(site), changed)


def _lost(site: Site) -> Change:
    return torch.zeros_like


def _scaled_when_decoding(site: Site) -> Change:
    return site.on_rows(decode_steps, site.scale)


def _scaled_block(site: Site) -> Change:
    return site.scale_part(8)


def tower_head(site: Site) -> None:
    # The toys have 2 heads and SigLIP 16, so this is an eighth of a toy's head.
    change_input(site.module, site.scale_part(16))


def first_rows(site: Site) -> None:
    """Four patches or media tokens, all of the first item."""
    change_output(site.module, lambda x: torch.cat([site.scale(x[:4]), x[4:]]))


def last_row_stale(site: Site) -> None:
    change_output(site.module, lambda x: torch.cat([x[:-1], x[-2:-1]]))


def _either(place: str) -> dict[str, Fault]:
    """The faults that any branch of the decoder can have."""
    rows = {"decode-steps": decode_steps, "one-request": last_request, "band": band}
    faults = {name: partial(rows_gain, select) for name, select in rows.items()}
    faults |= {"one-token": partial(rows_gain, one_token), "channel-block": channel_block}
    return {f"{place}-{name}": Fault(place, plant) for name, plant in faults.items()}


_own_add = partial(add_changed, lambda site: site.module)
_mlp_add = partial(add_changed, lambda site: site.layer.feed_forward)
_NEXT_NORM = "post_attention_layernorm"

FAULTS: dict[str, Fault] = {
    **_either("mla"),
    "mla-one-head": Fault("mla", one_head),
    "mla-one-heads-scores": Fault("mla", one_heads_scores),
    "mla-heads-swapped": Fault("mla", heads_swapped, sized=False),
    "mla-rank-left-out": Fault("mla", partial(rank_left_out, "o_proj"), sized=False),
    "mla-weight-tile": Fault("mla", partial(weight_tile, "o_proj")),
    "mla-first-key-hidden": Fault(
        "mla", partial(hide_keys, lambda n: n == n[..., :1]), sized=False
    ),
    "mla-window-of-8": Fault("mla", partial(hide_keys, lambda n: n > 8), sized=False),
    "mla-stale-page": Fault("mla", stale_page, sized=False),
    "mla-cached-latent-scale": Fault("mla", partial(cached_gain, "store_latent")),
    "mla-cached-key-scale": Fault("mla", partial(cached_gain, "store_key")),
    **_either("kda"),
    "kda-one-head": Fault("kda", one_head),
    "kda-one-heads-decay": Fault("kda", partial(one_heads_argument, "log_decay")),
    "kda-one-heads-beta": Fault("kda", partial(one_heads_argument, "beta")),
    "kda-conv-block": Fault("kda", conv_block),
    "kda-state-scale": Fault("kda", state_gain),
    "kda-one-heads-state-lost": Fault("kda", one_heads_state_lost, sized=False),
    "kda-states-swapped": Fault("kda", states_swapped, sized=False),
    "kda-stale-state": Fault("kda", stale_state, sized=False),
    **_either("moe"),
    "moe-one-expert": Fault("moe", one_expert),
    "moe-one-ranks-experts": Fault("moe", one_ranks_experts),
    "moe-one-experts-tile": Fault("moe", expert_tile),
    "moe-one-experts-nibbles": Fault("moe", expert_nibbles, sized=False),
    "moe-expert-aliased": Fault("moe", expert_aliased, sized=False),
    "moe-expert-overflows": Fault("moe", expert_overflows, sized=False),
    "moe-next-best-expert": Fault("moe", partial(misroute, 1, 1), sized=False),
    "moe-few-tokens-misrouted": Fault("moe", partial(misroute, None, 50), sized=False),
    "dense-weight-tile": Fault("dense", partial(weight_tile, "up_proj")),
    "dense-rank-left-out": Fault("dense", partial(rank_left_out, "down_proj"), sized=False),
    "norm-channel-block": Fault("norm", channel_block),
    "norm-one-token": Fault("norm", partial(rows_gain, one_token)),
    "attention-add-lost": Fault("attention", partial(_own_add, _lost), False, _NEXT_NORM),
    "attention-add-decode-steps": Fault(
        "attention", partial(_own_add, _scaled_when_decoding), shows_at=_NEXT_NORM
    ),
    "mlp-add-lost": Fault("layer", partial(_mlp_add, _lost), sized=False),
    "mlp-add-channel-block": Fault("layer", partial(_mlp_add, _scaled_block)),
    "stream-one-request": Fault("layer", partial(rows_gain, last_request)),
    "logits-one-shard": Fault("head", channel_block),
    "tower-head-channels": Fault("tower attention", tower_head),
    "tower-attention-few-patches": Fault("tower attention", first_rows),
    "tower-attention-add-lost": Fault("tower attention", partial(_own_add, _lost), False, "norm1"),
    "tower-mlp-rank-left-out": Fault("tower mlp", partial(rank_left_out, "fc1"), sized=False),
    "tower-mlp-weight-tile": Fault("tower mlp", partial(weight_tile, "fc0")),
    "tower-last-patch-stale": Fault("tower mlp", last_row_stale, sized=False),
    "patches-channel-block": Fault("patches", channel_block),
    "projector-few-tokens": Fault("projector", first_rows),
}
# The catalogue lists this one, so it serves only as a target.
CATALOGUED = {"mla-softmax-scale": Fault("mla", softmax_scale)}


def _site_path(model: Kimi, fault: Fault, seed: int) -> str:
    return random.Random(f"site {seed}").choice(places(model)[fault.place])


def starting_tap(model: Kimi, name: str, seed: int) -> str:
    """The first standard tap that the fault changes; for a router's fault, that of its MoE."""
    fault = (FAULTS | CATALOGUED)[name]
    path = _site_path(model, fault, seed)
    if fault.shows_at:
        return f"{path.rpartition('.')[0]}.{fault.shows_at}"
    return "logits" if fault.place == "head" else path


def plant(port: Kimi, name: str, gain: float, seed: int) -> Kimi:
    """Alter a throwaway copy, which is then good for one trace."""
    fault = (FAULTS | CATALOGUED)[name]
    module = port.get_submodule(_site_path(port, fault, seed))
    layer = next((layer for layer in port.decoder.layers if module in layer.modules()), None)
    fault.plant(Site(module, layer, gain, random.Random(seed)))
    return port
