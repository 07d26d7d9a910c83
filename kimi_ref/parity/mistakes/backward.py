"""Mistakes of the backward pass. Each leaves the forward pass exactly as it was."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.common.norm import RMSNorm
from kimi_ref.common.op import Op
from kimi_ref.common.precision import upcast
from kimi_ref.parity.mistakes.catalogue import BACKWARD_MISTAKES, Constant, Site, mistake
from kimi_ref.parity.probes.idle import KERNEL_CHUNK
from kimi_ref.parity.run.edits import (
    Call,
    change_arguments,
    change_input,
    change_output,
    intercept,
)
from kimi_ref.text.attn_res import mix_residuals
from kimi_ref.text.kda import KDA
from kimi_ref.text.mla import MLA
from kimi_ref.text.moe import MoE, Router
from kimi_ref.vision.projector import Projector

backward = partial(mistake, table=BACKWARD_MISTAKES)
RANKS = Constant(lambda _: 1, (2, 4, 8), fitted=False, counts=True, bounds=(2, 8))


def with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    """The first's value, with the backward pass of the second."""
    return value.detach() + (other - other.detach()).to(value.dtype)


def times_in_backward(x: Tensor, factor: float | Tensor) -> Tensor:
    return with_gradient_of(x, x * factor)


def _without_graph(call: Call) -> Any:
    with torch.no_grad():
        return call()


def _pieces(count: int, ranks: float) -> list[slice]:
    size = -(-count // int(ranks))
    return [slice(start, start + size) for start in range(0, count, size)]


def _differentiated_as(module: nn.Module, other: Callable[[Call], Tensor]) -> None:
    """Of several outputs, the first is changed."""

    def edit(call: Call) -> Any:
        if isinstance(out := _without_graph(call), Tensor):
            return with_gradient_of(out, other(call))
        return with_gradient_of(out[0], other(call)), *out[1:]

    intercept(module, edit)


@backward(
    Router,
    "Keep the routing weights in the graph: gather them from this pass's own scores, even where "
    "the routes are replayed.",
)
def router_detached(site: Site) -> None:
    change_output(site.module.weigh, Tensor.detach)


@backward(
    Router,
    "Differentiate through the sum that the chosen experts' scores are divided by.",
    when=lambda site: site.module.config.renormalize and site.module.config.top_k > 1,
)
def router_sum_detached(site: Site) -> None:
    def edit(call: Call) -> Tensor:
        scores, out = call.scores.gather(-1, call.chosen), call().detach()
        return with_gradient_of(out, scores * (out / scores.detach()).nan_to_num(0))

    intercept(site.module.weigh, edit)


@backward(MoE, "Run the routed experts with autograd on; they are under no_grad.")
def experts_without_gradient(site: Site) -> None:
    intercept(site.module.experts, _without_graph)


@backward(
    MoE,
    "Send the tokens to their experts through a collective that has a backward pass.",
)
def dispatch_without_gradient(site: Site) -> None:
    change_input(site.module.experts, Tensor.detach)


@backward(
    KDA,
    "Train with the chunked kernel at every length. The recurrent one, which is chosen up to "
    f"{KERNEL_CHUNK} tokens, has no backward pass.",
)
def kda_inference_kernel(site: Site) -> None:
    def edit(call: Call) -> Any:
        return _without_graph(call) if call.q.shape[1] <= KERNEL_CHUNK else call()

    intercept(site.module.core, edit)


def _kda_in_pieces(call: Call, ranks: float, altered: Callable[..., Any]) -> Tensor:
    """`altered` changes the arguments of every piece, given whether it is the last."""
    if call.cu_seqlens is not None:
        return call()[0]
    outputs, state, pieces = [], call.state, _pieces(call.q.shape[1], ranks)
    for rows in pieces:
        own = {name: getattr(call, name)[:, rows] for name in ("q", "k", "v", "log_decay", "beta")}
        out, state = altered(call, own | {"state": state}, rows is pieces[-1])
        outputs.append(out)
    return torch.cat(outputs, 1)


@backward(
    KDA,
    "Hand the state's gradient back from each piece of the sequence to the one before: it stops "
    "at the edges of {value} ranks or chunks.",
    constant=RANKS,
)
def kda_state_gradient_lost(site: Site, ranks: float) -> None:
    def cut(call: Call, given: dict[str, Any], last: bool) -> Any:
        out, state = call(**given)
        return out, state.detach()

    _differentiated_as(site.module.core, partial(_kda_in_pieces, ranks=ranks, altered=cut))


@backward(
    KDA,
    "In the backward pass over {value} ranks, read the decay with its head's offset when the "
    "state's gradient is carried between them, as fla does from 0.5.2.",
    constant=RANKS,
)
def kda_backward_decay_offset(site: Site, ranks: float) -> None:
    def misread(call: Call, given: dict[str, Any], last: bool) -> Any:
        if (state := given["state"]) is None:
            return call(**given)
        # Only the path from the incoming state is differentiated with the first head's decay.
        out, after = call(**given | {"state": state.detach()})
        fixed = {name: x.detach() for name, x in given.items()}
        decay = fixed["log_decay"][:, :, :1].expand_as(fixed["log_decay"])
        wrong = call(**fixed | {"log_decay": decay, "state": state})
        return (x + (y - y.detach()) for x, y in zip((out, after), wrong, strict=True))

    _differentiated_as(site.module.core, partial(_kda_in_pieces, ranks=ranks, altered=misread))


@backward(
    MLA,
    "Reduce the gradients of the keys and values over the {value} context-parallel ranks: each "
    "holds only what its own queries give.",
    constant=RANKS,
)
def attention_key_gradients_not_reduced(site: Site, ranks: float) -> None:
    def locally(call: Call) -> Tensor:
        outputs, places = [], torch.arange(call.k.shape[1], device=call.k.device)[:, None, None]
        for rows in _pieces(call.q.shape[1], ranks):
            own = places >= rows.start
            k, v = (times_in_backward(x, own) for x in (call.k, call.v))
            outputs.append(call(k=k, v=v)[:, rows])
        return torch.cat(outputs, 1)

    _differentiated_as(site.module.core, locally)


@backward(
    MLA,
    "Sum the shared key's gradient over the heads; it is their mean, or one rank's share.",
    when=lambda site: site.module.config.rope_dim,
)
def shared_key_gradient_averaged(site: Site) -> None:
    change_input(
        site.module.store_key, partial(times_in_backward, factor=1 / site.module.config.heads)
    )


@backward(RMSNorm, "Differentiate through the root mean square; it is taken for a constant.")
def norm_statistic_detached(site: Site) -> None:
    def frozen(call: Call) -> Tensor:
        size = (upcast(call.x).square().mean(-1, keepdim=True) + site.module.eps).rsqrt().detach()
        return site.module.weight * call.x * size

    _differentiated_as(site.module, frozen)


@backward(
    RMSNorm,
    "Reduce the gradients of replicated parameters over the {value} ranks that share a sequence: "
    "this one holds the first rank's tokens alone.",
    constant=RANKS,
)
def replicated_gradient_not_reduced(site: Site, ranks: float) -> None:
    def first_rank(call: Call) -> Tensor:
        x, axis = call.x, call.x.ndim - 2
        own = torch.arange(x.shape[axis], device=x.device) < _pieces(x.shape[axis], ranks)[0].stop
        size = (upcast(x).square().mean(-1, keepdim=True) + site.module.eps).rsqrt()
        return times_in_backward(site.module.weight.expand_as(x), own[:, None]) * x * size

    _differentiated_as(site.module, first_rank)


@backward(
    Op,
    "Keep the finished blocks in the graph. Recomputation and pipeline stages must take them as "
    "inputs, and hand their gradients back.",
    when=lambda site: site.module.definition is mix_residuals,
    causal=False,  # it shows where a block began, and not where it is read
)
def residual_blocks_detached(site: Site) -> None:
    change_arguments(site.module, blocks=lambda blocks: tuple(x.detach() for x in blocks))


@backward(
    Op,
    "Place the media features among the embeddings with autograd on, or freeze the tower and the "
    "projector.",
    path=r"^merge$",
)
def media_features_detached(site: Site) -> None:
    change_arguments(site.module, features=Tensor.detach)


@backward(Projector, "Run the tower with autograd on, or freeze it; it is under no_grad.")
def tower_without_gradient(site: Site) -> None:
    change_input(site.module, Tensor.detach)
