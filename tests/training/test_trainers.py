"""Real trainers, as they are run: transformers, PEFT, FSDP2 and NeMo Automodel."""

import json
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)

import kimi_ref
from kimi_ref.backends.transformers import to_transformers
from kimi_ref.cli import main

pytestmark = pytest.mark.parity
load = cache(kimi_ref.load)
K2, LINEAR = "kimi-k2-tiny", "kimi-linear-tiny"
IDS = torch.randint(3, 250, (2, 24), generator=torch.Generator().manual_seed(0))
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def network_of(preset=K2, dtype=torch.float32):
    pytest.importorskip("transformers")
    return to_transformers(load(preset), dtype).requires_grad_().train()


def step_of(network, gradients=True, **inputs):
    with kimi_ref.record(network, gradients=gradients) as step:
        network(**{"input_ids": IDS, "labels": IDS, "use_cache": False} | inputs).loss.backward()
    return step


def judged(step, model=None):
    report = kimi_ref.diff(model or load(K2), step)
    assert (report.verdict, report.part) == ("pass", None), str(report)
    return {tap.tap for tap in report.taps}


def recomputing(kind):
    network = network_of()
    if kind.startswith("wrapper"):
        how = (
            CheckpointImpl.REENTRANT if kind.endswith("reentrant") else CheckpointImpl.NO_REENTRANT
        )
        wrap, layer = (
            partial(checkpoint_wrapper, checkpoint_impl=how),
            type(network.model.layers[0]),
        )
        apply_activation_checkpointing(network, wrap, lambda module: isinstance(module, layer))
    else:
        network.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    return network


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("kind", ["reentrant", "plain", "wrapper", "wrapper, reentrant"])
def test_recomputation_and_its_wrappers_hide_no_tap(kind, gradients):
    assert judged(step_of(recomputing(kind), gradients)) == judged(step_of(network_of(), gradients))


@pytest.mark.parametrize("kind", ["reentrant", "plain"])
def test_a_second_forward_pass_that_differs_is_a_finding(kind):
    network, calls = recomputing(kind), []

    def drifting(_, args, output):
        calls.append(None)
        return output * (1 if len(calls) == 1 else 1.01)

    network.model.layers[1].input_layernorm.register_forward_hook(drifting)
    report = kimi_ref.diff(load(K2), step_of(network), diagnose=False)
    assert report.first_failure == "model.layers.1.input_layernorm.again"
    assert "recomputation" in report.pattern[0]


def test_autocast_passes():
    with kimi_ref.record(network := network_of(LINEAR), gradients=True) as step:
        with torch.autocast("cpu", torch.bfloat16):
            loss = network(IDS, labels=IDS, use_cache=False).loss
        loss.backward()
    judged(step, load(LINEAR))


def test_a_label_that_padding_predicts_is_named():
    mask = (torch.arange(24) >= torch.tensor([[0], [9]])).long()
    step = step_of(network_of(), attention_mask=mask, labels=IDS.masked_fill(mask == 0, -100))
    assert kimi_ref.diff(load(K2), step).diagnosis == ["loss-crosses-sequences"]


def test_two_fsdp_ranks_are_one_step(tmp_path):
    pytest.importorskip("transformers")
    command = [sys.executable, Path(__file__).with_name("fsdp_step.py"), tmp_path]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([*command, str(rank)], env=loopback) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    right, means, unreduced = (
        sorted(tmp_path.glob(f"{name}?.safetensors")) for name in ("right", "means", "unreduced")
    )
    judged(right, load(LINEAR))
    assert kimi_ref.diff(load(LINEAR), means).diagnosis == ["loss-mean-of-micro-batches"]
    report = kimi_ref.diff(load(LINEAR), unreduced, diagnose=False)
    assert report.first_failure == "model.norm.weight.grad.again"


def adapted(folder, preset=K2, dtype=torch.float32, size=0.05, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": ["kv_b_proj", "o_proj"]} | options
    network = peft.get_peft_model(network_of(preset, dtype), peft.LoraConfig(**options))
    for name, parameter in network.named_parameters():
        if parameter.requires_grad and ("lora_" not in name or not parameter.any()):
            parameter.data += size * torch.randn_like(parameter)
    network.save_pretrained(folder)
    return network


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16, "target_modules": "all-linear"},
        {
            "use_rslora": True,
            "rank_pattern": {"o_proj": 2},
            "alpha_pattern": {"1.self_attn.o_proj": 3},
        },
        {"target_parameters": [*EXPERTS, "mlp.gate.weight"], "preset": LINEAR},
        {"target_modules": ["embed_tokens", "q_b_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["all-linear", "scalings", "experts", "embedding"],
)
def test_an_adapter_is_read_and_its_gradients_are_judged(tmp_path, options):
    network, preset = adapted(tmp_path, **options), options.get("preset", K2)
    model, step = kimi_ref.load(preset, adapter=tmp_path), dict(step_of(network))
    factors = [name for name in step if ".lora_" in name and name.endswith(".grad")]
    assert sum(".lora_" in name for name in judged(step, model)) == len(factors) > 0
    for name in (factors[0], factors[-1]):
        wrong = kimi_ref.diff(model, step | {name: step[name] * 1.1}, diagnose=False)
        assert wrong.first_failure == name
    with pytest.raises(kimi_ref.InputError, match="--adapter"):
        kimi_ref.diff(load(preset), step)


def test_an_adapter_on_the_tower_follows_its_channels(tmp_path):
    adapted(tmp_path, "kimi-k2.5-tiny", target_modules=r".*(attn\.[qv]_proj|in_proj|kv_b_proj)")
    model = kimi_ref.load("kimi-k2.5-tiny", adapter=tmp_path)
    assert kimi_ref.check(model, "transformers", gradients=True, examples=0).verdict == "pass"


def test_an_adapter_that_a_port_leaves_out_fails_where_it_should_act(tmp_path):
    adapted(tmp_path, target_modules=["kv_b_proj"])
    report = kimi_ref.diff(kimi_ref.load(K2, adapter=tmp_path), step_of(network_of(), False))
    assert report.first_failure == "model.layers.0.self_attn"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"velora_config": {"scale": 1.0}}, "VeLoRA"),
        ({"monteclora_config": {"num_samples": 8}}, "MonteCLoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_other_kinds_of_adapter_are_refused_by_name(tmp_path, change, said):
    adapted(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(kimi_ref.InputError, match=said):
        kimi_ref.load(K2, adapter=tmp_path)
    with pytest.raises(kimi_ref.InputError, match="LoRA adapter"):
        kimi_ref.load(tmp_path)


@pytest.mark.parametrize(("size", "verdict"), [(0.002, "suspect"), (0.2, "sound")])
def test_compare_says_how_much_of_a_merge_survives_int4(tmp_path, size, verdict, capsys):
    preset = "kimi-k2.5-tiny"
    network = adapted(
        tmp_path / "lora", preset, size=size, target_modules=[], target_parameters=EXPERTS
    )
    model = kimi_ref.load(preset, adapter=tmp_path / "lora")
    merged = kimi_ref.compare(model, network.merge_and_unload())
    assert (merged.verdict, merged.update_kept) == ("sound", pytest.approx(1, abs=1e-3))
    kimi_ref.write_checkpoint(model, tmp_path / "int4")
    requantised = kimi_ref.compare(model, tmp_path / "int4")
    assert requantised.verdict == verdict
    assert (requantised.update_kept < 0.3) == (verdict == "suspect")
    main(["compare", preset, "--adapter", str(tmp_path / "lora"), str(tmp_path / "int4")])
    assert "of its update survived" in capsys.readouterr().out


@pytest.mark.parametrize("preset", [K2, LINEAR, "kimi-k2.5-tiny"])
def test_transformers_trains_rightly(preset):
    pytest.importorskip("transformers")
    options = {"precision": "bfloat16", "gradients": True, "examples": 0}
    result = kimi_ref.check(load(preset), "transformers", **options)
    assert result.verdict == "pass", str(result)
    assert all("lm_head.weight.grad" in str(run.report) for run in result.runs)


@pytest.mark.parametrize(
    ("preset", "first"),
    [
        (LINEAR, "model.layers.1.mlp.gate.topk_weight"),
        pytest.param("kimi-k3-tiny", "model.layers.0.input_layernorm", marks=pytest.mark.slow),
    ],
)
def test_nemo_trains_rightly_on_flas_kernels_but_for_its_deviations(trainers_python, preset, first):
    options = {"gradients": True, "examples": 0, "python": trainers_python, "shrink": False}
    result = kimi_ref.check(load(preset), "nemo", correct="all", **options)
    assert result.verdict == "pass", str(result)
    assert all("A_log.grad" in str(run.report) for run in result.runs)
    grids = [(1, 4, 6), (1, 2, 2)] * ("k3" in preset)
    case = kimi_ref.backends.Shape(tokens=4, batch=2, padding=2, pad_right=True, grids=grids)
    (failure,) = kimi_ref.check(load(preset), "nemo", cases=[case], **options).failures
    assert failure.report.first_failure == first
