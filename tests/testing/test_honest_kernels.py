"""No false alarm on kernels that work in another order, and no pass for those a little off."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from kimi_ref.testing import MECHANISM_NAMES, KernelMismatch, check_kernel, golden
from kimi_ref.testing.mechanisms import formats
from tests.testing.honest import KERNELS

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
NO_GRADIENT = (*formats.MECHANISMS, "indexer")
# Every result is judged at least this finely, on some of the first few inputs.
CAUGHT = {torch.float64: 1e-12, torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}


def check(name, dtype, **options):
    return check_kernel(KERNELS[name], name.partition("-")[0], dtype=dtype, **options)


def test_every_mechanism_has_an_honest_kernel():
    assert {name.partition("-")[0] for name in KERNELS} == set(MECHANISM_NAMES)


@pytest.mark.parametrize("name", KERNELS)
def test_an_honest_kernel_passes(name):
    for seed, dtype in enumerate(DTYPES):
        assert check(name, dtype, examples=3, seed=seed)
    assert check(name, torch.bfloat16, examples=1, seed=3, backward=name not in NO_GRADIENT)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, *DTYPES], ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_an_honest_kernel_passes_at_length(name, dtype):
    assert check(name, dtype, examples=100, seed=10)
    assert check(name, dtype, examples=30, seed=11, backward=name not in NO_GRADIENT)


@pytest.mark.parametrize(
    ("name", "dtype", "backward", "pins"),
    [
        # The state is float32, but float16 products on the way to it underflow.
        (
            "kda-chunks16",
            torch.float16,
            False,
            {"tokens": 127, "batch": 1, "heads": 1, "key_dim": 2, "value_dim": 2, "state": False}
            | {"repeated_key": False, "padded": False, "amplitude": 1e-3, "max_decay": 80.0}
            | {"packed": False, "data": 25674},
        ),
        # The first decay's gradient is zero, but in a chunk it is a difference of larger terms.
        (
            "kda_fused",
            torch.float64,
            True,
            {"tokens": 3, "batch": 1, "heads": 1, "key_dim": 2, "value_dim": 2, "state": False}
            | {"repeated_key": True, "amplitude": 1.0, "lower_bound": None, "data": 1},
        ),
        # Every decay is saturated, and a sigmoid made from tanh loses the digits of its slope.
        (
            "kda_decay",
            torch.float64,
            True,
            {"tokens": 1, "batch": 1, "heads": 1, "key_dim": 2, "lower_bound": -5.0}
            | {"amplitude": 1.0, "data": 0},
        ),
        # The reference itself loses the digits of a saturated tanh's slope.
        (
            "situ",
            torch.float64,
            True,
            {"tokens": 1, "width": 2, "up_cap": 25.0, "amplitude": 4.0, "data": 0},
        ),
        # One rounding of a float64 angle, at a distant position.
        (
            "rope",
            torch.float64,
            True,
            {"tokens": 257, "batch": 1, "heads": 1, "rope_dim": 16, "release": "kimi-vl"}
            | {"first_position": 4095, "amplitude": 1.0, "data": 0},
        ),
        # A low frequency loses more digits than a high one, and each channel is judged.
        (
            "rope",
            torch.float64,
            False,
            {"tokens": 33, "batch": 3, "heads": 2, "rope_dim": 16, "release": "kimi-k2.5"}
            | {"first_position": 131000, "amplitude": 1.0, "data": 62359},
        ),
        # One part has all the weight, which still errs by a rounding of a large logarithm.
        (
            "merge_attention",
            torch.float64,
            True,
            {"tokens": 65, "heads": 1, "value_dim": 33, "empty": False, "score_size": 200.0}
            | {"score_gap": 30.0, "amplitude": 1.0, "data": 2921},
        ),
        # The keys' gradient is zero, but not in a fused backward pass.
        ("mla-sdpa", torch.float32, True, {"repeated_key": True, "amplitude": 4.0, "tokens": 3}),
    ],
)
def test_inputs_that_once_raised_a_false_alarm(name, dtype, backward, pins):
    assert check(name, dtype, backward=backward, examples=3, **pins)


@pytest.mark.parametrize("name", ["mla-sdpa", "mla-split", "indexer"])
def test_an_honest_kernel_passes_thousands_of_keys_beside_nan(name):
    pins = {"cached": 4100, "tokens": 2, "batch": 1, "heads": 2, "padded": True, "unused": "nan"}
    pins |= {"near_ties": True} if name == "indexer" else {"amplitude": 1e-3}
    assert check(name, torch.float32, examples=1, repeated_key=False, **pins)


def small(mechanism):
    return {"tokens": 5} if mechanism in ("kda", "kda_fused", "mla") else {}


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(t, marks=[] if t == torch.bfloat16 else pytest.mark.slow) for t in CAUGHT],
    ids=str,
)
@pytest.mark.parametrize("mechanism", sorted(set(MECHANISM_NAMES) - {"indexer"}))
def test_results_a_little_too_large_fail(mechanism, dtype):
    def scaled(x):
        return x * (1 + CAUGHT[dtype]) if x.is_floating_point() else x

    def kernel(*args):
        return tree_map_only(torch.Tensor, scaled, golden(mechanism)(*args))

    with pytest.raises(KernelMismatch, match="is off by"):
        check_kernel(kernel, mechanism, dtype=dtype, examples=10, shrink=False, **small(mechanism))


@pytest.mark.parametrize("position", range(6))
def test_a_wrong_gradient_of_any_input_fails_and_is_named(position):
    def kernel(*args):
        x = args[position]
        steeper = x + 0.01 * (x - x.detach())
        return golden("kda")(*args[:position], steeper, *args[position + 1 :])

    sizes = {"tokens": 3, "batch": 1, "heads": 1, "key_dim": 4, "value_dim": 4, "max_decay": 1.0}
    with pytest.raises(KernelMismatch) as caught:
        check_kernel(kernel, "kda", backward=True, examples=3, shrink=False, state=True, **sizes)
    name = ("q", "k", "v", "log_decay", "beta", "state")[position]
    assert caught.value.name == f"gradient of {name}"
    assert "backward=True" in str(caught.value)
