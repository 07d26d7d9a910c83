"""The argument checks of the equations, kept apart so that the equations read without them.

They refuse what would otherwise broadcast silently, or fail far from its cause. A function that
is marked `@checks.kda` has its arguments passed, by name, to `kda` below before each call.
"""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from kimi_ref.config import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


def precondition(check: Callable[..., None]) -> Callable[[Function], Function]:
    """Turn a check into a decorator. The check names the arguments that it wants to see."""
    wanted = list(signature(check).parameters)

    def decorate(fn: Function) -> Function:
        parameters = signature(fn).parameters
        names = list(parameters)
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

        @wraps(fn)
        def checked(*args: Any, **kwargs: Any) -> Any:
            given = defaults | dict(zip(names, args, strict=False)) | kwargs
            # `fn` itself reports wrong argument names. In an export, comparing sizes would
            # fix them in the graph.
            if given.keys() == set(names) and not torch.compiler.is_exporting():
                check(*[given[name] for name in wanted])
            return fn(*args, **kwargs)

        return cast(Function, checked)

    return decorate


def check_shapes(axes: str, **tensors: object) -> None:
    """One pattern for each tensor, as in `check_shapes("*D ED", x=x, weight=weight)`.

    A letter has one size throughout, a digit is a size, and a star stands for any leading axes.
    """
    sizes: dict[str, int] = {}
    for (name, x), pattern in zip(tensors.items(), axes.split(), strict=True):
        if not isinstance(x, Tensor):  # absent, a layer, or experts that are fetched one by one
            continue
        letters = pattern.lstrip("*")
        shape = x.shape if letters == pattern else x.shape[-len(letters) :]
        found = sizes.copy()
        fits = len(shape) == len(letters)
        for axis, size in zip(letters, shape, strict=False):
            fits = fits and size == (int(axis) if axis.isdigit() else found.setdefault(axis, size))
        if not fits:
            shown = (f"{a}={sizes[a]}" if a in sizes else a.replace("*", "...") for a in pattern)
            raise InputError(f"{name}: expected shape [{', '.join(shown)}], got {list(x.shape)}")
        sizes = found


@precondition
def rms_norm(x: Tensor, weight: Tensor) -> None:
    check_shapes("*D D", x=x, weight=weight)


@precondition
def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    if not x.shape[-1] == 2 * cos.shape[-1] == 2 * sin.shape[-1]:
        raise InputError(f"cos, sin: expected one angle for every two of {x.shape[-1]} channels")


@precondition
def mix_residuals(running: Tensor, norm_weight: Tensor, query: Tensor) -> None:
    check_shapes("*D D 1D", running=running, norm_weight=norm_weight, query=query)


@precondition
def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    if cu_seqlens is None:  # packed sequences come back here one by one
        axes = "BTHK BTHK BTHV BTHK BTH BHKV"
        check_shapes(axes, q=q, k=k, v=v, log_decay=log_decay, beta=beta, state=state)


@precondition
def chunk_size(chunk_size: int) -> None:
    if chunk_size < 1:
        raise InputError(f"chunk_size: must be at least 1, got {chunk_size}")


@precondition
def kda_log_decay(f: Tensor, a_log: Tensor, dt_bias: Tensor) -> None:
    check_shapes("*HK H", f=f, a_log=a_log)
    if dt_bias.numel() != f.shape[-2] * f.shape[-1]:
        raise InputError(f"dt_bias: expected one for each channel, got {list(dt_bias.shape)}")


@precondition
def short_conv(
    x: Tensor,
    weight: Tensor,
    history: Tensor | None,
    real: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    check_shapes("BTC C1W BT", x=x, weight=weight, real=real)
    expected = [x.shape[0], weight.shape[-1] - 1, x.shape[-1]]
    if cu_seqlens is None and history is not None and list(history.shape) != expected:
        raise InputError(f"history: expected shape {expected}, got {list(history.shape)}")


@precondition
def mla(q: Tensor, latent: Tensor, shared_key: Tensor, kv_b: object, visible: object) -> None:
    check_shapes("BTHK BSR BSP OR", q=q, latent=latent, shared_key=shared_key, kv_b=kv_b)
    heads, nope = q.shape[2], q.shape[3] - shared_key.shape[2]
    if isinstance(kv_b, Tensor) and (len(kv_b) % heads or not 0 <= nope < len(kv_b) // heads):
        raise InputError(f"kv_b: expected {heads} * ({nope} + V) rows, got {len(kv_b)}")
    if visible is None and q.shape[1] > latent.shape[1]:
        raise InputError(f"latent: must hold the cached tokens and then the {q.shape[1]} new ones")


@precondition
def index_scores(q: Tensor, keys: Tensor, head_weights: Tensor) -> None:
    check_shapes("BTHK BSK BTH", q=q, keys=keys, head_weights=head_weights)


@precondition
def router_scores(x: Tensor, weight: Tensor, scoring: str) -> None:
    check_shapes("*D ED", x=x, weight=weight)
    if scoring not in ("sigmoid", "softmax"):
        raise InputError(f"scoring: expected 'sigmoid' or 'softmax', got {scoring!r}")


@precondition
def choose_experts(biased: Tensor, top_k: int, groups: int, top_groups: int) -> None:
    experts = biased.shape[-1]
    if experts % groups or not 0 < top_k <= experts // groups * min(top_groups, groups):
        raise InputError(
            f"top_k: cannot take {top_k} of {experts} experts from {top_groups} of {groups} groups"
        )


@precondition
def route(weight: Tensor, bias: Tensor) -> None:
    check_shapes("ED E", weight=weight, bias=bias)


@precondition
def routed_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, gate: object, up: object, down: object
) -> None:
    check_shapes("ND Nk Nk", x=x, chosen=chosen, weights=weights)
    check_shapes("ND EID EID EDI", x=x, gate=gate, up=up, down=down)
    for e in chosen.unique().tolist():
        if e < 0 or (isinstance(gate, Tensor) and e >= len(gate)):
            raise InputError(f"chosen: there is no expert {e}")


@precondition
def project_patches(patches: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_shapes("D3PP N3PP D", weight=weight, patches=patches, bias=bias)


@precondition
def rope2d_angles(head_dim: int) -> None:
    if head_dim % 4:
        raise InputError(f"2D RoPE needs a head width that is a multiple of 4, got {head_dim}")


@precondition
def rope2d(x: Tensor, position: Tensor) -> None:
    check_shapes("NHd N2", x=x, position=position)


@precondition
def item_attention(q: Tensor, k: Tensor, v: Tensor, item: Tensor) -> None:
    check_shapes("NHd NHd NHV N", q=q, k=k, v=v, item=item)


@precondition
def temporal_merge(x: Tensor, index: Tensor, weight: Tensor) -> None:
    check_shapes("ND MJF MF", x=x, index=index, weight=weight)


@precondition
def project(x: Tensor, w0: object, w1: object, b0: Tensor | None, b1: Tensor | None) -> None:
    check_shapes("MJ IJ OI I O", x=x.flatten(1), w0=w0, w1=w1, b0=b0, b1=b1)
