"""Training steps of the golden model, honest and with known mistakes, under the judge."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F

import kimi_ref
from kimi_ref.cli import main
from kimi_ref.parity.gradients.sketches import sketch, sketch_of_products
from kimi_ref.parity.mistakes import BACKWARD_MISTAKES, plant

load = cache(kimi_ref.load)
K2, K3, LINEAR = "kimi-k2-tiny", "kimi-k3-tiny", "kimi-linear-tiny"
IDS = torch.randint(3, 250, (2, 20), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(20) < torch.tensor([[3], [14]]), -100)


def inputs_for(preset):
    found = kimi_ref.probing_inputs(load(preset).config)
    return {name: x for name, x in found.items() if name != "step_lengths"}


@cache
def honest_step(preset=K2, dtype=torch.bfloat16):
    return kimi_ref.trace(load(preset, dtype), gradients=True, input_ids=IDS, labels=LABELS)


def trainee(preset=K2, dtype=torch.float32):
    return kimi_ref.load(preset, dtype).requires_grad_()


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def recorded(model, loss=cross_entropy, batches=((IDS, LABELS),), factor=1.0, **options):
    with kimi_ref.record(model, gradients=True, **options) as step:
        for ids, labels in batches:
            value = loss(model(ids).logits, labels)
            step.add("labels", labels)
            step.add("loss", value)
            (value * factor).backward()
    return step


@pytest.mark.parametrize(
    ("preset", "dtype"), [(K3, torch.bfloat16), ("kimi-k3.1-tiny", torch.float32)]
)
def test_an_honest_step_with_media_and_padding_passes_and_every_parameter_is_judged(preset, dtype):
    step = kimi_ref.trace(load(preset, dtype), gradients=True, **inputs_for(preset))
    report = kimi_ref.diff(load(preset), step)
    assert (report.verdict, report.part) == ("pass", None)
    trained = {name for name, _ in load(preset).named_parameters() if f"{name}.grad" in step}
    assert {f"{name}.grad" for name in trained} | {"loss"} <= {tap.tap for tap in report.taps}


def test_gradients_are_listed_in_the_order_of_the_backward_pass():
    names = [tap.name for tap in kimi_ref.diff(load(K2), honest_step()).taps]
    layer = "model.layers.1"
    expected = ["logits", "loss", "logits.grad", "lm_head.weight.grad", f"{layer}.grad"]
    expected += [f"{layer}.{x}.grad" for x in ("mlp.gate.weight", "self_attn.o_proj.weight")]
    expected += [f"{layer}.input_layernorm.grad", "model.embed_tokens.weight.grad"]
    assert [name for name in names if name in expected] == expected


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if n % 6 == 0 else pytest.mark.thorough)
        for n, name in enumerate(BACKWARD_MISTAKES)
    ],
)
def test_each_backward_mistake_leaves_the_logits_alone_and_is_named(name):
    # K3 normalises its experts' sum, which undoes any error in the sum of their weights.
    preset = LINEAR if name in ("kda-inference-kernel", "router-sum-detached") else K3
    inputs = {"input_ids": IDS} if preset == LINEAR else inputs_for(K3)
    step = kimi_ref.trace(plant(load(preset, torch.bfloat16), name), gradients=True, **inputs)
    assert step["logits"].equal(load(preset, torch.bfloat16)(**inputs).logits)
    report = kimi_ref.diff(load(preset), step)
    assert report.first_failure.endswith(".grad")
    assert name in report.diagnosis


@pytest.mark.parametrize(
    ("name", "place", "gain", "said"),
    [
        ("model.layers.1.mlp.experts.down_proj", 2, 1.03, "the gain of expert 2 is 1.03"),
        ("model.layers.1.self_attn.o_proj.weight", (..., 5), 0.0, "columns 5"),
        ("model.layers.0.self_attn.kv_b_proj.weight", slice(None), 2.0, "whole gradient is 1.99"),
        ("model.layers.2.self_attn", (1, 16), 0.0, "tokens 16"),
        ("model.norm.weight", 3, torch.nan, "NaN"),
    ],
)
def test_a_failure_says_where_in_the_gradient(name, place, gain, said):
    (wrong := honest_step()[f"{name}.grad"].clone())[place] *= gain
    report = kimi_ref.diff(load(K2), honest_step() | {f"{name}.grad": wrong}, diagnose=False)
    assert report.first_failure == f"{name}.grad"
    assert said in " ".join(report.pattern)


def test_a_frozen_parameter_is_listed_and_one_without_a_gradient_fails():
    model, name = trainee(), "model.layers.1.self_attn.q_b_proj.weight"
    for frozen in (model.model.embed_tokens, model.model.layers[0], model.get_parameter(name)):
        frozen.requires_grad_(False)
    report = kimi_ref.diff(load(K2), step := dict(recorded(model)))
    assert (report.verdict, report.part) == ("pass", None)
    assert name in report.frozen
    assert "Frozen" in str(report)
    step[f"{name}.no_grad"] = step.pop(f"{name}.frozen")
    report = kimi_ref.diff(load(K2), step)
    assert report.first_failure == f"{name}.grad"
    assert "no gradient arrived" in report.pattern[0]


@pytest.mark.parametrize(
    ("left_out", "layers"),
    [
        ("layers.1.mlp.gate.weight", None),
        ("lm_head.weight", None),
        ("layers.1.mlp.gate.weight", "1"),
    ],
)
def test_a_gradient_that_is_left_out_may_be_a_lost_one(left_out, layers):
    step = dict(recorded(trainee(), layers=layers))
    assert kimi_ref.diff(load(K2), step).verdict == "pass"
    step = {name: x for name, x in step.items() if not name.endswith(f"{left_out}.grad")}
    report = kimi_ref.diff(load(K2), step)
    assert report.verdict == "inconclusive"
    assert left_out in report.doubt
    assert kimi_ref.diff(load(K2), step, partial=True).verdict == "pass"


@pytest.mark.parametrize("count", [1, 2])
def test_a_negative_factor_is_no_loss_scale(count):
    step = recorded(trainee(), batches=[(IDS, LABELS)] * count, factor=-1 / count)
    assert kimi_ref.diff(load(K2), step).first_failure == "loss"


def test_gradients_that_cannot_be_judged_give_no_pass():
    step, parameters = honest_step(), dict(load(K2).named_parameters())
    of_taps = {n: x for n, x in step.items() if n.removesuffix(".grad") not in parameters}
    assert kimi_ref.diff(load(K2), of_taps).verdict == "inconclusive"
    assert "0 of" in kimi_ref.diff(load(K2), of_taps, partial=True).part
    unknown = step | {"model.layers.0.fused.weight.grad": torch.ones(3, 3)}
    assert "fused.weight" in kimi_ref.diff(load(K2), unknown).doubt
    zeros = {n: x * (not n.endswith(".grad")) for n, x in step.items() if n != "loss"}
    assert kimi_ref.diff(load(K2), zeros).verdict == "inconclusive"
    with pytest.raises(
        kimi_ref.InputError, match=r"lm_head\.weight\.grad: expected floats of shape"
    ):
        kimi_ref.diff(load(K2), step | {"lm_head.weight.grad": step["lm_head.weight.grad"].T})


def _mean_of_rows(logits, labels):
    return torch.stack(
        [cross_entropy(x[None], y[None]) for x, y in zip(logits, labels, strict=True)]
    ).mean()


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("labels-not-shifted", lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten())),
        ("labels-shifted-twice", lambda x, y: cross_entropy(x[:, :-1], y[:, 1:])),
        ("loss-mask-ignored", lambda x, _: cross_entropy(x, IDS)),
        ("loss-summed", lambda x, y: cross_entropy(x, y, reduction="sum")),
        (
            "loss-counts-masked-tokens",
            lambda x, y: cross_entropy(x, y, reduction="sum") / y.numel(),
        ),
        ("loss-mean-of-sequences", _mean_of_rows),
    ],
)
def test_a_wrong_loss_is_named(name, loss):
    assert kimi_ref.diff(load(K2), recorded(trainee(), loss)).diagnosis == [name]


@pytest.mark.parametrize("scale", [1.0, 1024.0])
def test_micro_batches_are_one_step_and_the_mean_of_their_means_must_be_declared(scale):
    batches = [(IDS[:1], LABELS[:1]), (IDS[1:, 5:], LABELS[1:, 5:])]
    count = sum(int((labels[:, 1:] >= 0).sum()) for _, labels in batches)
    right = recorded(
        trainee(), lambda *x: cross_entropy(*x, reduction="sum") / count, batches, scale
    )
    assert kimi_ref.diff(load(K2), right).verdict == "pass"
    means = recorded(trainee(), batches=batches, factor=scale / 2)
    assert kimi_ref.diff(load(K2), means).diagnosis[0] == "loss-mean-of-micro-batches"
    assert kimi_ref.diff(load(K2), means, declare="mean-of-micro-batches").verdict == "pass"


def test_auxiliary_losses_pass_once_declared_with_their_coefficients():
    model, balances = trainee(), []

    def balance(router, args, output):
        scores = F.linear(args[0], router.weight).sigmoid()
        chosen = F.one_hot(output[0], scores.shape[1]).float().view(2, -1, scores.shape[1])
        shares = (scores / scores.sum(1, keepdim=True)).view(2, -1, scores.shape[1])
        balances.append(scores.shape[1] * (chosen.mean(1) * shares.mean(1)).sum(1).mean())

    def loss(logits, labels):
        z = logits[:, :-1].logsumexp(-1)[labels[:, 1:] >= 0].square().mean()
        return cross_entropy(logits, labels) + 1e-3 * z + 0.01 * sum(balances)

    for layer in model.config.text.moe_layers:
        model.model.layers[layer].mlp.gate.register_forward_hook(balance)
    step = recorded(model, loss)
    for coefficient, verdict in [(0.01, "pass"), (0.02, "fail"), (0, "fail")]:
        declare = ["z-loss=1e-3", f"sequence-balance-loss={coefficient}"]
        assert kimi_ref.diff(load(K2), step, declare=declare, diagnose=False).verdict == verdict
    with pytest.raises(kimi_ref.InputError, match=r"z-loss=0\.001"):
        kimi_ref.diff(load(K2), step, declare="z-loss")


def test_replayed_routes_pass_once_declared():
    model = trainee()
    for layer in model.config.text.moe_layers:  # as another model's sampler would have chosen
        choose = model.model.layers[layer].mlp.gate.choose
        choose.register_forward_hook(lambda _, args, chosen: chosen.roll(1, 0))
    step = recorded(model)
    assert kimi_ref.diff(load(K2), step, diagnose=False).first_failure.endswith("topk_idx")
    assert kimi_ref.diff(load(K2), step, declare="replayed-routes").verdict == "pass"


def test_a_few_layers_are_kept_and_judged_on_streamed_weights(tmp_path):
    path, model = tmp_path / "step.safetensors", plant(trainee(LINEAR), "router-detached")
    step = recorded(model, path=path, layers="2")
    assert {name.split(".")[2] for name in step if name.endswith("weight.grad")} == {"2"}
    report = kimi_ref.diff(kimi_ref.load(LINEAR, layers="2"), path)
    assert report.diagnosis == ["router-detached"]
    recorded(trainee(LINEAR), path=path, layers="2")
    assert kimi_ref.diff(kimi_ref.load(LINEAR, layers="2"), path).verdict == "pass"


def test_the_recorder_refuses_what_is_not_one_step():
    model = trainee()
    with pytest.raises(kimi_ref.InputError, match="call backward"):
        _without_backward(model)
    recorded(model)
    with pytest.raises(kimi_ref.InputError, match="earlier step"):
        recorded(model)
    model.zero_grad()
    with pytest.raises(kimi_ref.InputError, match="were cleared"):
        _without_backward(model, lambda logits: (logits.sum().backward(), model.zero_grad()))


def _without_backward(model, then=lambda logits: None):
    with kimi_ref.record(model, gradients=True):
        then(model(IDS).logits)


@pytest.mark.parametrize(("rows", "experts"), [(5, 1), (3000, 1), (100, 512)])
def test_a_sketch_from_tokens_is_that_of_the_whole_gradient(rows, experts):
    g, x = torch.randn(7, rows).double(), torch.randn(7, 40).double()
    torch.testing.assert_close(sketch_of_products(g, x, experts), sketch(g.T @ x, experts))


def test_the_command_line_writes_a_step_and_names_its_mistake(tmp_path, capsys):
    path = str(tmp_path / "step.npz")
    run = ["run", K2, "--gradients", "--ids", "5,6,7,8,9", "--precision", "float32", "-o", path]
    assert [main(run), main(["diff", K2, path])] == [0, 0]
    assert [main([*run, "--plant", "router-detached"]), main(["diff", K2, path])] == [0, 1]
    assert "router-detached" in capsys.readouterr().out
