"""Mistakes in the residual stream, with and without attention residuals, and at its two ends."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.common.norm import rms_norm
from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.parity.mistakes.catalogue import GAIN_BOUNDS, Constant, Site, mistake
from kimi_ref.parity.run.edits import (
    change_arguments,
    change_input,
    change_output,
    intercept,
    replace_forward,
    watch_arguments,
    watch_output,
)
from kimi_ref.text.decoder import Layer
from kimi_ref.weights.part import layer_of

MIX = "_mix$"
UNSCALED = Constant(lambda site: 1.0, (0.5,), bounds=GAIN_BOUNDS)


def _is_plain(site: Site) -> bool:
    return site.config.text.block_size is None


@mistake(
    Layer,
    "Leave the residual stream unscaled; the backend multiplies it by {value} on entering a layer.",
    when=_is_plain,
    constant=UNSCALED,
)
def residual_rescaled(site: Site, value: float) -> None:
    change_input(site.module, lambda x: x * value)


@mistake(Layer, "Feed the MLP the stream after attention was added, not before.", when=_is_plain)
def residual_parallel_branches(site: Site) -> None:
    arguments = watch_arguments(site.module)
    change_input(site.module.post_attention_layernorm, lambda _: arguments.x)


@mistake(
    Layer,
    "Add the stream to the feed-forward output; for a fused add, dump their sum as the layer.",
)
def residual_dropped(site: Site) -> None:
    branch = watch_output(site.module.feed_forward)
    change_output(site.module, lambda _: branch.output)


@mistake(
    Layer,
    "Restart the running sum from zero when a block is pushed on the stack.",
    when=lambda site: site.module.opens_block,
)
def block_sum_not_restarted(site: Site) -> None:
    arguments = watch_arguments(site.module)
    change_arguments(site.module.mlp_mix, running=lambda running: running + arguments.x)
    change_output(site.module, lambda x: x + arguments.x)


def _mix(site: Site, combine: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    """`combine` gets the entries [E, B, T, D], the same normalised, and the query [D]."""

    def mix(blocks: Any, running: Tensor, weight: Tensor, query: Tensor) -> Tensor:
        entries = upcast(torch.stack([*blocks, running]))
        normalised = rms_norm(entries, upcast(weight), site.module.constants["eps"])
        return combine(entries, normalised, upcast(query[0])).to(running.dtype)

    replace_forward(site.module, mix)


def _mean(entries: Tensor, scores: Tensor) -> Tensor:
    return (scores.softmax(0)[..., None] * entries).sum(0)


@mistake(Op, "Average the entries as they are; normalise them only to score them.", path=MIX)
def mix_averages_normalised(site: Site) -> None:
    _mix(site, lambda entries, normalised, query: _mean(normalised, normalised @ query))


@mistake(Op, "Normalise each entry with *_res_norm before scoring it.", path=MIX)
def mix_scores_unnormalised(site: Site) -> None:
    _mix(site, lambda entries, normalised, query: _mean(entries, entries @ query))


@mistake(Op, "Mix the blocks by their softmax weights; do not sum them.", path=MIX)
def mix_plain_sum(site: Site) -> None:
    _mix(site, lambda entries, normalised, query: entries.sum(0))


@mistake(Op, "Load *_res_proj: the backend weighs the blocks equally.", path=MIX)
def mix_uniform(site: Site) -> None:
    _mix(site, lambda entries, normalised, query: entries.mean(0))


@mistake(Op, "Multiply by *_res_norm's weight when scoring the blocks.", path=MIX)
def mix_norm_weight_dropped(site: Site) -> None:
    change_arguments(site.module, norm_weight=torch.ones_like)


@mistake(
    Op,
    "Leave the mix's scores unscaled; the backend multiplies them by {value}.",
    path=MIX,
    constant=Constant(UNSCALED.right, (0.1,), bounds=GAIN_BOUNDS),
)
def mix_score_scale(site: Site, value: float) -> None:
    change_arguments(site.module, query=lambda query: query * value)


@mistake(
    Op,
    "Mix the finished blocks into the last layer's output before it is normalised or handed to a "
    "drafter.",
    path="output_attn_mix$",
)
def final_mix_skipped(site: Site) -> None:
    mix_dropped(site)


@mistake(Op, "Read the mix of the finished blocks and the running sum, not the sum.", path=MIX)
def mix_dropped(site: Site) -> None:
    intercept(site.module, lambda call: call.running)


@mistake(Op, "Keep the embedding on the stack as the first block.", path=MIX)
def mix_without_embedding(site: Site) -> None:
    change_arguments(site.module, blocks=lambda blocks: blocks[1:])


def _stack_is_full(site: Site) -> bool:
    text, layer = site.config.text, layer_of(site.path)
    last = (text.layers - 1) - (text.layers - 1) % (text.block_size or 1)
    return layer is None or layer > last or (layer == last and site.path.endswith("mlp_mix"))


@mistake(
    Op,
    "Do not use the last block's slot as scratch space: it is still read.",
    path=MIX,
    when=_stack_is_full,
)
def mix_last_block_overwritten(site: Site) -> None:
    intercept(site.module, lambda call: call(blocks=(*call.blocks[:-1], call.running)))


@mistake(
    nn.Embedding,
    "Leave the embeddings unscaled; the backend multiplies them by {value}.",
    constant=Constant(UNSCALED.right, (8.0,), bounds=GAIN_BOUNDS),
)
def embedding_scale(site: Site, value: float) -> None:
    change_output(site.module, lambda x: x * value)


@mistake(
    nn.Linear,
    "Dump the logits before any temperature; the backend's are {value} times the model's.",
    path="lm_head$",
    constant=UNSCALED,
)
def logits_scale(site: Site, value: float) -> None:
    change_output(site.module, lambda x: x * value)


@mistake(nn.Linear, "Dump the logits themselves, not their log-softmax.", path="lm_head$")
def logits_as_log_probabilities(site: Site) -> None:
    change_output(site.module, lambda x: x.log_softmax(-1))
