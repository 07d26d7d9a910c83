"""Autograd through the golden model is right, so that backward kernels have an oracle."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functional_call
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from kimi_ref.testing import MECHANISM_NAMES, cases, golden
from kimi_ref.testing.mechanisms import formats
from kimi_ref.text.kda import chunked_kda, recurrent_kda
from kimi_ref.text.kda_chunks import textbook_chunked_kda
from tests.model.drawing import draw_model, every_release, few, normal, prompt

gradcheck = partial(torch.autograd.gradcheck, fast_mode=True, eps=1e-7, atol=1e-6, rtol=1e-4)
DIFFERENTIABLE = sorted(set(MECHANISM_NAMES) - {*formats.MECHANISMS, "indexer"})
# Finite differences need a function that is smooth around the inputs, at their scale.
SMOOTH = {"router": {"tie_gap": None}}


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def check_gradients(fn, args):
    leaves, structure = tree_flatten(args)

    def floats(*leaves):
        return tuple(filter(is_float, tree_leaves(fn(*tree_unflatten(leaves, structure)))))

    assert gradcheck(floats, [x.clone().requires_grad_() if is_float(x) else x for x in leaves])


@pytest.mark.parametrize("mechanism", DIFFERENTIABLE)
@few
@given(st.data())
def test_each_mechanism_passes_gradcheck(mechanism, data):
    pins = SMOOTH.get(mechanism, {})
    case = data.draw(cases(mechanism, dtype=torch.float64, amplitude=1.0, **pins))
    check_gradients(golden(mechanism), case.args)


@pytest.mark.parametrize("kda", [recurrent_kda, textbook_chunked_kda, chunked_kda])
@settings(few, max_examples=2)
@given(cases("kda", dtype=torch.float64, tokens=35, state=True, max_decay=[80.0, 0.05]))
def test_every_form_of_kda_passes_gradcheck_across_chunks(kda, case):
    check_gradients(kda, case.args)


@every_release
@settings(few, max_examples=few.max_examples // 2 + 1)
@given(st.data())
def test_the_whole_model_passes_gradcheck_in_its_pixels_and_weights(release, data):
    model = draw_model(data, release)
    inputs = prompt(model, 11) | {"attention_mask": torch.arange(11) >= torch.tensor([[0], [2]])}
    weights = dict(model.named_parameters())
    start = weights | {name: x for name, x in inputs.items() if is_float(x)}
    directions = {name: normal(*x.shape) for name, x in start.items()}

    def logits(steps):
        """Each tensor moves along a direction of its own."""
        moved = {
            name: x + step * directions[name]
            for (name, x), step in zip(start.items(), steps, strict=True)
        }
        given = {name: moved.pop(name, x) for name, x in inputs.items()}
        return functional_call(model, moved, (), given).logits

    assert gradcheck(logits, torch.zeros(len(start), dtype=torch.float64, requires_grad=True))
