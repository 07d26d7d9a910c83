"""Faults that the catalogue of mistakes does not hold, planted in transformers' own modules."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Fault(NamedTuple):
    release: str
    plant: Callable
    standard_tap: str  # the first standard tap that it reaches
    exact_tap: str  # and the first of all taps


FAULTS = {}
TEXT, TOWER = "language_model.model.layers", "vision_tower.encoder.blocks"


def fault(release, standard_tap, exact_tap=None):
    def register(plant):
        FAULTS[plant.__name__] = Fault(release, plant, standard_tap, exact_tap or standard_tap)

    return register


def after(module, change):
    module.register_forward_hook(lambda _, args, output: change(output))


def before(module, change):
    module.register_forward_pre_hook(
        lambda _, args, kwargs: change(list(args), dict(kwargs)), with_kwargs=True
    )


@fault("kimi-k2", "model.layers.2.mlp", "model.layers.2.mlp.experts")
def tokens_dropped_past_expert_capacity(network):
    def drop(args, kwargs):
        x, chosen, weights = args
        queue = torch.nn.functional.one_hot(chosen.flatten()).cumsum(0)
        place = queue.gather(1, chosen.view(-1, 1)).view_as(chosen)
        return (x, chosen, weights * (place <= 32)), kwargs

    before(network.model.layers[2].mlp.experts, drop)


@fault("kimi-k2", "model.layers.1.self_attn", "model.layers.1.self_attn.o_proj")
def last_partial_tile_left_out_of_a_product(network):
    weight = network.model.layers[1].self_attn.o_proj.weight
    weight[:, weight.shape[1] // 8 * 8 :] = 0


@fault("kimi-k2", "model.layers.1.self_attn", "model.layers.1.self_attn.o_proj.input")
def oldest_keys_overwritten_in_a_ring_cache(network):
    def forget(args, kwargs):
        mask = kwargs["attention_mask"]
        keys = torch.arange(mask.shape[-1])
        kwargs["attention_mask"] = mask & (keys > keys[-mask.shape[-2] :, None] - 48)
        return tuple(args), kwargs

    before(network.model.layers[1].self_attn, forget)


@fault("kimi-k2", "model.layers.0.mlp", "model.layers.0.mlp.down_proj.input")
def activation_clipped_to_a_calibrated_range(network):
    after(network.model.layers[0].mlp.act_fn, lambda x: x.clamp(max=2.0))


@fault("kimi-k2", "logits")
def end_of_the_vocabulary_never_computed(network):
    network.lm_head.weight[-6:] = 0


@fault("kimi-linear", "model.layers.1.self_attn", "model.layers.1.self_attn.o_norm.input")
def decay_applied_one_token_late(network):
    after(network.model.layers[1].self_attn.forget_gate, lambda decay: decay.roll(1, dims=1))


@fault("kimi-linear", "model.layers.2.self_attn", "model.layers.2.self_attn.b_proj")
def first_heads_beta_broadcast_to_all(network):
    after(network.model.layers[2].self_attn.b_proj, lambda x: x[..., :1].expand_as(x))


@fault("kimi-linear", "model.layers.4.block_sparse_moe", "model.layers.4.block_sparse_moe.experts")
def one_experts_down_projection_loaded_twice(network):
    down = network.model.layers[4].mlp.experts.down_proj
    down[7] = down[6]


@fault("kimi-linear", "model.layers.3")
def attention_output_added_to_the_stream_twice(network):
    layer, seen = network.model.layers[3], []
    after(layer.self_attn, lambda output: seen.append(output[0]))
    after(layer, lambda x: x + seen.pop())


@fault("kimi-k2.5", f"{TOWER}.1.wo", f"{TOWER}.1.wo.input")
def tower_attends_in_windows_of_sixteen_patches(network):
    def split(args, kwargs):
        edges = kwargs["cu_seqlens"]
        kwargs["cu_seqlens"] = torch.cat([edges, torch.arange(0, edges[-1], 16)]).unique()
        return tuple(args), kwargs

    before(network.model.vision_tower.layers[1].attn, split)


@fault("kimi-k2.5", "mm_projector", "mm_projector.proj.2")
def last_feature_row_left_stale(network):
    after(network.model.mm_projector.out_proj, lambda x: torch.cat([x[:-1], x[:1]]))


@fault("kimi-k2.5", f"{TEXT}.1.post_attention_layernorm")
def norm_computed_over_each_ranks_half(network):
    norm = network.model.language_model.layers[1].post_attention_layernorm

    def forward(x):
        halves = x.float().unflatten(-1, (2, -1))
        halves = torch.nn.functional.rms_norm(halves, halves.shape[-1:], eps=norm.variance_epsilon)
        return norm.weight * halves.flatten(-2).to(x.dtype)

    norm.forward = forward
