"""`definitions=True` runs the defining forms and nothing tuned, and the default equals it."""

import sys
from dataclasses import replace
from inspect import signature

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kimi_ref
from kimi_ref.common.op import Op
from kimi_ref.fast import attention as blocks
from kimi_ref.model import Kimi
from kimi_ref.settings import replace_field
from kimi_ref.text.moe import route
from kimi_ref.vision.projector import project
from tests.model.drawing import (
    assert_same,
    draw_model,
    every_release,
    every_tower,
    few,
    normal,
    prompt,
    tiny,
    words,
)


def with_config(model, config):
    other = Kimi(config).double().requires_grad_(False)
    other.load_state_dict(model.state_dict())
    return other


def functions_run(work):
    """The package's functions that `work` calls, each with the module that defines it."""
    seen = {}

    def note(frame, event, _):
        if event == "call" and (module := frame.f_globals["__name__"]).startswith("kimi_ref."):
            seen[frame.f_code.co_name] = module

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(before)
    return seen


@every_release
@few
@given(st.data(), st.integers(5, 70), st.booleans(), st.booleans())
def test_the_default_equals_the_definitions(release, data, length, packed, across_items):
    model = draw_model(data, release)
    config = replace_field(model.config, "vision.attend_across_items", across_items)
    inputs, step = prompt(model, length), {"input_ids": words(model, 2, 1)}
    inputs["attention_mask"] = torch.arange(length) >= torch.tensor([[0], [2]])
    if packed:  # the two rows, end to end
        inputs |= {name: inputs[name].view(1, -1) for name in ("input_ids", "attention_mask")}
        inputs["cu_seqlens"] = torch.tensor([0, length, 2 * length])
        step = {"input_ids": step["input_ids"].T, "cu_seqlens": torch.arange(3)}

    def prefill_and_decode(definitions):
        form = with_config(model, replace(config, definitions=definitions))
        first = form(**inputs)
        second = form(**step, cache=first.cache)
        return first.logits, second.logits, second.cache.layers

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_QUERIES", 16)
        assert_same(prefill_and_decode(False), prefill_and_decode(True))


@every_release
@pytest.mark.parametrize("across_items", [False, True])
def test_the_definitions_are_what_runs(release, across_items):
    model = tiny(release, definitions=True, attend_across_items=across_items)
    text, inputs = model.config.text, prompt(model)
    expected = {"expanded_mla", "attention", "choose_experts", "routed_experts"}
    expected |= {"recurrent_kda", "kda_step"} if text.kda_layers else set()
    expected |= {"choose_keys"} if text.sparse_layers else set()
    if model.config.vision:
        expected |= {"project", f"attention_{'across' if across_items else 'within'}_items"}
        expected |= {"position_table", "merge_patches"}
    run = functions_run(lambda: model(**inputs))
    assert expected <= run.keys()
    tuned = {name for name, module in run.items() if module.startswith("kimi_ref.fast")}
    assert tuned <= {"table_lookup", "merge_lookup", "resampling_taps"}  # planned, and never read
    assert "absorbed_mla" not in run


def test_by_default_the_tuned_forms_run_within_the_same_equations():
    model = tiny("kimi-k3.1")
    inputs = prompt(model)
    run = functions_run(lambda: model(**inputs)).keys()
    assert {"chunked_kda", "blocked_attention", "choose_in_blocks", "item_attention"} <= run
    assert {"expanded_mla", "choose_experts", "project"} <= run
    assert "recurrent_kda" not in run


@pytest.mark.parametrize("across_items", [False, True])
def test_a_tuned_form_takes_the_arguments_of_its_definition(across_items):
    modules = tiny("kimi-k3.1", attend_across_items=across_items).modules()
    tuned = {(m.definition, m.fn) for m in modules if isinstance(m, Op) and m.fn != m.definition}
    assert len(tuned) == 6
    for definition, fn in tuned:
        names = list(signature(definition).parameters)
        assert list(signature(fn).parameters)[: len(names)] == names


@every_release
@few
@given(st.data())
def test_route_equals_the_router(release, data):
    model = draw_model(data, release)
    text = model.config.text
    router, x = model.decoder.layers[text.moe_layers[0]].feed_forward.gate, normal(9, text.width)
    assert_same(route(x, router.weight, router.e_score_correction_bias, text.moe), router(x))


@every_tower
@few
@given(st.data())
def test_project_equals_the_projector_between_its_norms(release, data):
    model = draw_model(data, release)
    projector, x = model.projector, normal(5, 4, model.config.vision.width)
    first, second = (m for m in projector.modules() if isinstance(m, torch.nn.Linear))
    before, after = (getattr(projector, name, torch.clone) for name in ("pre_norm", "post_norm"))
    y = project(before(x), first.weight, second.weight, first.bias, second.bias)
    assert_same(after(y), projector(x))


def test_the_definitions_can_be_traced_judged_against_and_given_a_mistake():
    defined = tiny("kimi-k3.1", definitions=True)
    inputs = prompt(defined)
    ours, tuned = (kimi_ref.trace(model, **inputs) for model in (defined, tiny("kimi-k3.1")))
    assert ours.keys() == tuned.keys()
    assert kimi_ref.diff(defined, tuned).verdict == "pass"
    wrong = kimi_ref.plant(defined, "mla-hides-own-key")
    report = kimi_ref.diff(defined, kimi_ref.trace(wrong, **inputs))
    assert report.verdict == "fail"
    assert "mla-hides-own-key" in str(report)
