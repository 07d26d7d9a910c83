"""The default cases reach the releases' sizes, empty sequences, and all of a format's range."""

import pytest
import torch

from kimi_ref.presets import RELEASES
from kimi_ref.testing import KernelMismatch, check_kernel, golden


def ids_in_8_bits(*args):
    chosen, weights = golden("router")(*args)
    return chosen % 256, weights


def at_most_top_8(x, chosen, weights, *args):
    return golden("experts")(x, chosen[:, :8], weights[:, :8], *args)


def writes_64_heads(*args):
    out = golden("mla")(*args)
    out[:, :, 64:] = 0
    return out


def sums_4096_channels(x, weight, eps):
    mean = x[:, :4096].square().sum(-1, keepdim=True) / x.shape[1]
    return x * torch.rsqrt(mean + eps) * weight


def skips_empty_sequences(q, k, v, log_decay, beta, state, cu_seqlens):
    """Those after one then start from the state of the sequence before."""
    out, last = golden("kda")(q, k, v, log_decay, beta, state, cu_seqlens)
    if cu_seqlens is not None and state is not None:
        bounds = cu_seqlens.unique()
        out, _ = golden("kda")(q, k, v, log_decay, beta, state[: len(bounds) - 1], bounds)
    return out, last


def exponent_by_a_shift(packed, scale, dtype):
    """The code 0 stands for 2^-127, but shifted into a float's exponent it is zero."""
    return golden("mxfp4")(packed, scale, dtype) * (scale > 0).repeat_interleave(32, 1)


def narrow_exponents(weight, scale, dtype):
    return golden("mxfp8")(weight, scale.clamp(127 - 15, 127 + 15), dtype)


def scales_through_float16(packed, scale, dtype):
    return golden("int4")(packed, scale.half(), dtype)


@pytest.mark.parametrize(
    ("mechanism", "kernel", "choice", "least"),
    [
        ("router", ids_in_8_bits, "experts", 257),
        ("experts", at_most_top_8, "top_k", 9),
        ("mla", writes_64_heads, "heads", 65),
        ("rms_norm", sums_4096_channels, "width", 4097),
        ("kda", skips_empty_sequences, "empty", True),
        ("mxfp4", exponent_by_a_shift, "exponent_range", 127),
        ("mxfp8", narrow_exponents, "exponent_range", 16),
        ("int4", scales_through_float16, "extreme", True),
    ],
)
def test_a_fault_that_needs_a_real_size_or_an_edge_is_found(mechanism, kernel, choice, least):
    with pytest.raises(KernelMismatch) as caught:
        check_kernel(kernel, mechanism, shrink=False)
    assert caught.value.case.choices[choice] >= least


@pytest.mark.parametrize(
    ("mechanism", "choice", "size"),
    [
        ("router", "experts", lambda c: c.moe.experts),
        ("router", "width", lambda c: c.width),
        ("experts", "top_k", lambda c: c.moe.top_k),
        ("experts", "expert_width", lambda c: c.moe.expert_width),
        ("rope", "heads", lambda c: c.mla.heads),
    ],
)
def test_every_releases_size_is_among_the_first_cases(mechanism, choice, size):
    drawn = {
        case.choices[choice] for case in check_kernel(golden(mechanism), mechanism, examples=40)
    }
    assert drawn >= {size(release.config.text) for release in RELEASES.values()}
