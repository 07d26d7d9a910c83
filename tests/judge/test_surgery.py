"""Copies of a model stand alone, and what a user changed in a model is never dropped."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import kimi_ref
from kimi_ref.parity.mistakes import plant
from kimi_ref.parity.run import reloading
from kimi_ref.parity.run.copies import copy_of, independent_copy
from kimi_ref.parity.run.edits import change_arguments, intercept, watch_arguments
from kimi_ref.parity.run.reloading import (
    in_memory,
    is_edited,
    unrounded,
    with_config,
    with_weights,
)
from kimi_ref.settings import SETTINGS, apply_settings
from kimi_ref.weights.loading.held import Held
from kimi_ref.weights.loading.loader import origin_of
from kimi_ref.weights.part import Part
from tests.judge.runs import ids, model

IDS = ids(6)


def logits(of):
    return of(IDS).logits


def scale_weights(of, factor=1.25):
    for parameter in of.parameters():
        parameter.data.mul_(factor)
    return of


ALTERATIONS = {
    "to": lambda m: m.to(torch.bfloat16),
    "half": lambda m: m.half(),
    "requires_grad": lambda m: m.requires_grad_(),
    "in place": scale_weights,
    "state dict": lambda m: m.load_state_dict({k: 2 * v for k, v in m.state_dict().items()}),
    "plant again": lambda m: plant(m, "text-norm-eps", value=0.5),
}


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_a_planted_copy_and_its_original_never_alter_each_other(alteration):
    def state(m):
        return logits(m).tolist(), {(p.dtype, p.requires_grad) for p in m.parameters()}

    for altered in range(2):
        original = independent_copy(model("kimi-linear"))
        pair = [original, plant(original, "kda-gate-silu")]
        before = state(pair[1 - altered])
        ALTERATIONS[alteration](pair[altered])
        assert state(pair[1 - altered]) == before


@pytest.mark.parametrize(
    "mistake",
    [
        "kda-gate-silu",  # reads its module's weight
        "rmsnorm-as-layernorm",
        "router-bias-in-weights",
        "kda-a-log-per-channel",  # calls its module's own forward
        "shared-experts-scale",
        "residual-parallel-branches",
    ],
)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, independent_copy])
def test_a_copy_of_a_planted_model_makes_the_mistake_on_its_own_weights(mistake, duplicate):
    golden = model("kimi-linear")
    planted = plant(golden, mistake)
    expected = plant(scale_weights(independent_copy(golden)).float(), mistake)
    twin = scale_weights(duplicate(planted)).float()
    scale_weights(planted, torch.nan)
    assert torch.equal(logits(twin), logits(expected))


def test_a_weight_that_a_mistake_replaced_follows_a_cast():
    port = plant(model("kimi-k2"), "norm-weight-plus-one").bfloat16()
    assert port.decoder.norm.weight.dtype == logits(port).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "pair",
    [("kda-a-log-per-channel", "kda-decay-bound"), ("kda-gate-silu", "norm-weight-plus-one")],
)
def test_two_mistakes_can_be_planted_in_either_order(pair):
    golden = model("kimi-k3")
    one, other = (logits(plant(plant(golden, a), b)) for a, b in (pair, pair[::-1]))
    assert torch.equal(one, other)
    assert not any(torch.equal(one, logits(plant(golden, name))) for name in pair)


def test_a_users_hook_reads_the_copys_modules_and_still_collects_into_its_own_list():
    original, seen = independent_copy(model("kimi-k2")), []
    norm = original.decoder.norm

    def hook(bound, module, args, out, default=norm):
        seen.append((norm, bound, default, hook))

    norm.register_forward_hook(partial(hook, norm))
    logits(twin := plant(original, "mla-rope-dropped"))
    logits(original)
    assert [set(call[:3]) for call in seen] == [{twin.decoder.norm}, {norm}]


def test_arguments_are_found_by_name_however_they_are_passed():
    weigh = copy_of(model("kimi-k2").decoder.layers[1].mlp.gate.weigh)
    scores, chosen = torch.tensor([[0.1, 0.2, 0.4]]), torch.tensor([[0, 2]])
    expected = weigh(scores + 1, chosen.flip(1))
    change_arguments(weigh, scores=lambda x: x + 1)
    intercept(weigh, lambda call: call(chosen=call.chosen.flip(1)))
    latest = watch_arguments(weigh)
    assert torch.equal(weigh(scores, chosen), expected)
    assert torch.equal(weigh(chosen=chosen, scores=scores), expected)
    assert torch.equal(latest.chosen, chosen.flip(1))
    with pytest.raises(TypeError, match="no argument 'score'"):
        change_arguments(weigh, score=torch.neg)


def _zero_a_row(m):
    m.decoder.layers[1].self_attn.o_proj.weight.data[3] = 0
    return m


def _zero_an_expert(m):
    m.decoder.layers[1].mlp.experts.down_proj.data[1:6] = 0
    return m


def _replace_a_module(m):
    m.decoder.layers[1].input_layernorm = nn.Identity()
    return m


def _add_a_hook(m):
    m.decoder.layers[1].self_attn.o_proj.register_forward_hook(lambda _, args, out: out * 2)
    return m


def _change_a_constant(m):
    m.decoder.layers[1].self_attn.scale *= 2
    return m


EDITS = [
    _zero_a_row,
    _zero_an_expert,
    _replace_a_module,
    _add_a_hook,
    _change_a_constant,
    partial(plant, name="rmsnorm-as-layernorm"),
]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("edit", [lambda m: m, *EDITS])
def test_a_16_bit_model_gets_its_digits_back_and_keeps_its_edits(edit, large, monkeypatch):
    monkeypatch.setattr(reloading, "fits_in_memory", lambda config: not large)
    narrow, wide = (edit(independent_copy(model("kimi-k2", p))) for p in ("bfloat16", "float64"))
    before = logits(narrow)
    restored = unrounded(narrow)
    assert torch.equal(logits(restored), logits(wide))
    assert len(list(restored.parameters())) <= 1 or not large
    assert torch.equal(logits(narrow), before)
    assert is_edited(narrow) == (edit in EDITS)


@pytest.mark.parametrize("edit", [_zero_a_row, _add_a_hook, EDITS[-1]])
def test_diff_judges_against_the_edits_of_a_16_bit_model(edit):
    plain = model("kimi-k2", "bfloat16")
    edited = edit(independent_copy(plain))
    verdicts = [
        kimi_ref.diff(edited, kimi_ref.trace(port, input_ids=IDS), diagnose=False).verdict
        for port in (plain, edited)
    ]
    assert verdicts == ["fail", "pass"]


def test_a_16_bit_model_that_reads_on_demand_keeps_its_edits_too():
    narrow = _add_a_hook(kimi_ref.load("kimi-k2-tiny", torch.bfloat16, on_demand=True))
    narrow.decoder.layers[1].self_attn.o_proj.hold("weight")
    expected = logits(_zero_a_row(_add_a_hook(independent_copy(model("kimi-k2")))))
    restored = unrounded(_zero_a_row(narrow))
    assert torch.equal(logits(restored), expected)
    held = in_memory(restored, Part(), torch.float64)
    assert dict(held.named_parameters()).keys() == dict(model("kimi-k2").named_parameters()).keys()
    assert torch.equal(logits(held), expected)


@pytest.mark.parametrize("on_demand", [False, True])
def test_other_weights_keep_a_planted_mistake(on_demand):
    other = kimi_ref.load("kimi-k2-tiny", seed=1, on_demand=True)
    planted = plant(kimi_ref.load("kimi-k2-tiny", on_demand=on_demand), "router-bias-in-weights")
    moved = with_weights(planted, origin_of(other))
    assert torch.equal(logits(moved), logits(plant(other, "router-bias-in-weights")))


def test_other_settings_keep_the_edits():
    golden = kimi_ref.load("kimi-k3.1-tiny", on_demand=True)
    settings = {name: True if s.kind is bool else 0.25 for name, s in SETTINGS.items()}
    config = apply_settings(golden.config, settings)
    assert not is_edited(golden) and not is_edited(with_config(golden, config))
    expected = kimi_ref.load("kimi-k3.1-tiny", on_demand=True, **settings)
    changed = with_config(plant(golden, "kda-gate-silu"), config)
    assert torch.equal(logits(changed), logits(plant(expected, "kda-gate-silu")))
    assert golden.config != config and not is_edited(golden)


def test_weights_are_read_from_the_modules_that_the_model_now_has():
    streamed = kimi_ref.load("kimi-k2-tiny", on_demand=True)
    layers, name = streamed.decoder.layers, "model.layers.{}.self_attn.o_proj.weight".format
    layers[1], layers[2] = layers[2], layers[1]
    assert torch.equal(Held(streamed).read(name(1)), Held(model("kimi-k2")).read(name(2)))
    with pytest.raises(kimi_ref.InputError, match=r"no longer has .*input_layernorm"):
        Held(_replace_a_module(streamed)).read("model.layers.1.input_layernorm.weight")
