"""A call of the model, a trace and the judge compute one thing, however the tokens are laid out."""

from dataclasses import replace

import pytest
import torch

import kimi_ref
from benchmarks.detection.inputs import traffic_inputs
from kimi_ref.parity.run.copies import independent_copy
from kimi_ref.testing import assert_close
from kimi_ref.text.moe import route
from tests.judge.runs import ids, model

TEXT = "language_model.model"


def _scaled(out):
    if isinstance(out, torch.Tensor):
        return out * torch.linspace(1, 2, out.shape[-1])
    first = _scaled(out[0])
    first = torch.cat([first[:1].flip(-1), first[1:]])  # it matters that it sees the batch
    return getattr(out, "_make", tuple)([first, *out[1:]])


def _after(path):
    return lambda m: m.get_submodule(path).register_forward_hook(lambda _, a, out: _scaled(out))


def _before(path, change=_scaled):
    def hook(_, args):
        return change(args[0]), *args[1:]

    return lambda m: m.get_submodule(path).register_forward_pre_hook(hook)


HOOKS = {
    "after the model": _after(""),
    "after the decoder": _after(TEXT),
    "after a layer": _after(f"{TEXT}.layers.1"),
    "after the tower": _after("vision_tower"),
    "after the encoder": _after("vision_tower.encoder"),
    "before the model": _before("", lambda x: x.where(x > 9, x + 1)),
    "before the decoder": _before(TEXT),
    "before the first layer": _before(f"{TEXT}.layers.0"),
    "before the tower": _before("vision_tower"),
    "before the encoder": _before("vision_tower.encoder"),
}


@pytest.mark.parametrize("where", HOOKS)
def test_a_hook_on_any_module_reaches_trace_and_diff(where):
    plain, hooked = model("kimi-k3"), independent_copy(model("kimi-k3"))
    HOOKS[where](hooked)
    inputs = {"input_ids": ids(12, batch=2), "grid_thws": torch.tensor([[1, 2, 4]])}
    inputs["input_ids"][0, 3:5] = plain.config.media_token_id
    inputs["input_ids"][1, 1] = 4
    inputs["pixel_values"] = torch.linspace(-1, 1, 8 * 3 * 14 * 14).view(8, 3, 14, 14).sin()
    dump = kimi_ref.trace(hooked, **inputs)
    called = hooked(inputs["input_ids"], **{n: x for n, x in inputs.items() if n != "input_ids"})
    assert torch.equal(dump["logits"], called.logits)
    verdicts = [kimi_ref.diff(m, dump, diagnose=False).verdict for m in (hooked, plain)]
    assert verdicts == ["pass", "fail"]


def test_a_hook_that_changes_the_question_is_refused():
    hooked = independent_copy(model("kimi-k2"))
    far = {"position_ids": 7 * torch.arange(24)[None]}
    hooked.register_forward_pre_hook(lambda _, args, kw: (args, kw | far), with_kwargs=True)
    with pytest.raises(kimi_ref.InputError, match="position_ids: a hook on the model changes it"):
        kimi_ref.trace(hooked, input_ids=ids())


LEAKS = [
    "kda-state-leaks-across-sequences",
    "conv-leaks-across-sequences",
    "mla-attends-across-sequences",
]


@pytest.mark.parametrize("mistake", LEAKS)
def test_a_leak_is_named_whether_packing_or_traffic_describes_it(mistake):
    port = kimi_ref.plant(model("kimi-linear", "bfloat16"), mistake)
    dump = kimi_ref.trace(port, input_ids=ids(), cu_seqlens=torch.tensor([0, 9, 15, 24]))
    previous = (torch.arange(24) - 1).index_fill(0, dump["cu_seqlens"][:-1], -1)
    traffic = {n: x for n, x in dump.items() if n != "cu_seqlens"} | {"previous_rows": previous}
    for described in (dump, traffic):
        assert kimi_ref.diff(model("kimi-linear"), described).diagnosis == [mistake]


LAYOUTS = {
    "steps": {"input_ids": ids(30), "step_lengths": torch.tensor([12, 9, 1, 7, 1])},
    "batch": {"input_ids": ids(30, batch=3), "step_lengths": torch.tensor([12, 9, 1, 7, 1])},
    "traffic": traffic_inputs(model("kimi-k2").config),
}
WITH_STEPS = [name for name, x in kimi_ref.MISTAKES.items() if x.needs in ("steps", "packing")]


@pytest.mark.thorough
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mistake", WITH_STEPS)
def test_a_mistake_is_named_in_every_layout_in_which_it_shows(mistake, layout):
    release = "kimi-k2" if mistake.startswith(("mla", "positions")) else "kimi-linear"
    right = kimi_ref.trace(model(release), **LAYOUTS[layout])
    wrong = kimi_ref.trace(kimi_ref.plant(model(release), mistake), **LAYOUTS[layout])
    shows = not torch.allclose(right["logits"], wrong["logits"], atol=1e-9, rtol=0)
    needs_neighbours = mistake in (*LEAKS, "conv-history-of-first-sequence")
    assert shows or (needs_neighbours and layout != "traffic")
    assert (mistake in kimi_ref.diff(model(release), wrong).diagnosis) == shows


def test_the_golden_router_passes_with_its_bias_in_the_weights():
    gate, generator = model("kimi-k2", "float32").decoder.layers[1].mlp.gate, torch.Generator()
    x = torch.randn(9, gate.weight.shape[1], generator=generator.manual_seed(0))
    config = replace(gate.config, bias_in_weights=True)
    assert_close(route, "router", x, gate.weight, gate.e_score_correction_bias, config)


def test_logits_must_reach_the_end_of_every_sequence():
    inputs = {"input_ids": ids(), "cu_seqlens": torch.tensor([0, 9, 24])}
    for kept, verdict in (([8, 23], "pass"), ([3, 23], "inconclusive")):
        dump = kimi_ref.trace(
            model("kimi-k2"), "logits", logit_positions=torch.tensor(kept), **inputs
        )
        assert kimi_ref.diff(model("kimi-k2"), dump).verdict == verdict
