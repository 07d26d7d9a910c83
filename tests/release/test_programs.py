"""Programs written from the manual and the notebooks of 0.1.0: what no signature shows."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import kimi_ref
from kimi_ref.backends import Backend, Capabilities, Shape, check
from kimi_ref.cli import main
from kimi_ref.common.attention import attention
from kimi_ref.media import Video, count_tokens, describe, media_config
from kimi_ref.parity.mistakes import plant
from kimi_ref.parity.port_weights import compare_weights
from kimi_ref.parity.probes.combined import probing_inputs
from kimi_ref.presets import get_preset
from kimi_ref.testing import KernelMismatch, assert_close, check_kernel, golden
from kimi_ref.text.kda import kda_log_decay
from kimi_ref.text.moe import MoE, route
from kimi_ref.vision.geometry import plan_geometry
from tests.release.pins import command, fixed_inputs

STORED = Path(__file__).parent / "0.1.0"
K31, K2 = STORED / "checkpoints/kimi-k3.1", STORED / "checkpoints/kimi-k2"
IDS = torch.tensor([[5, 17, 2, 7, 30, 11]])
LAYER = "language_model.model.layers.{}".format


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    return kimi_ref.load(K31)


def test_the_package_runs_as_a_module_and_imports_without_torch():
    root = Path(kimi_ref.__file__).parents[1]
    run = [sys.executable, "-X", "importtime", "-m", "kimi_ref", "--version"]
    done = subprocess.run(run, cwd=root, capture_output=True, text=True, check=True)
    assert kimi_ref.__version__ in done.stdout
    assert "torch" not in done.stderr.split()


def test_exceptions():
    assert issubclass(kimi_ref.InputError, ValueError)
    assert issubclass(KernelMismatch, AssertionError)
    with pytest.raises(kimi_ref.InputError):
        kimi_ref.load("kimi-k2-tiny", no_such_setting=1)


def test_the_call_the_cache_and_generate(model):
    logits, cache = model(IDS)
    assert [layer._fields[0] for layer in cache.layers] == ["state", "latent"]
    assert cache.layers[1][0].shape == (1, 6, 16)
    last = model(IDS[:, 5:], cache=model(input_ids=IDS[:, :5]).cache).logits
    torch.testing.assert_close(last, logits[:, 5:])
    embedded = model(
        inputs_embeds=model.decoder.embed_tokens(IDS),
        attention_mask=torch.ones_like(IDS),
        position_ids=torch.arange(6)[None],
        cu_seqlens=torch.tensor([0, 6]),
        logit_positions=torch.tensor([-1]),
    )
    torch.testing.assert_close(embedded.logits, last)
    assert model.generate(IDS, 2).tolist()[0][0] == last.argmax()
    assert model.generate(IDS, eos_token_id=int(last.argmax())).shape == (1, 1)
    assert model.generate(**fixed_inputs(model.config, 5), max_new_tokens=2).shape == (1, 2)
    assert model.projector is model.mm_projector


def test_the_modules_that_the_notebooks_call_and_hook(model):
    text, (kda, mla) = model.config.text, (layer.self_attn for layer in model.decoder.layers)
    x = torch.linspace(-2, 2, 4 * text.width).double().sin().view(1, 4, -1)
    calls = []
    with mla.core.register_forward_pre_hook(lambda _, args: calls.append(args)):
        assert mla(x)[0].shape == (1, 4, mla.o_proj.out_features)
    [(q, k, _, scale, visible)] = calls
    weights = attention(q, k, torch.eye(4).double()[None, :, None], scale, visible(slice(None)))
    torch.testing.assert_close(weights[0, :, 0].tril().sum(1), torch.ones(4).double())

    layer, mixes = model.decoder.layers[1], []
    for mix in (layer.self_attention_mix, layer.mlp_mix, model.decoder.output_attn_mix):
        mix.register_forward_hook(lambda _, args, out: mixes.append((args, out)))
    before = model(IDS).logits
    assert len(mixes) == 3
    for (blocks, running, *_), mixed in mixes:
        assert torch.stack([*blocks, running]).shape[1:] == mixed.shape

    def clamped_decay(f, a_log, dt_bias, lower_bound):
        return kda_log_decay(f, a_log, dt_bias).clamp(min=lower_bound)

    kda.decay.fn = clamped_decay
    assert not torch.allclose(model(IDS).logits, before)
    kda.decay.fn = kda_log_decay
    torch.testing.assert_close(model(IDS).logits, before)
    with kda.o_norm.register_forward_hook(lambda _, args, out: out * torch.tensor([[1], [2]])):
        assert not torch.allclose(model(IDS).logits, before)

    moe = layer.block_sparse_moe
    chosen, shares = route(x[0], moe.gate.weight, torch.zeros(4).double(), text.moe)
    assert chosen.shape == shares.shape == (4, text.moe.top_k)
    moe.routed_expert_norm = torch.nn.Identity()
    assert not torch.allclose(model(IDS).logits, before)
    stacks = MoE(text.width, text.moe, text.gating).experts
    assert stacks.gate_proj.shape == (4, text.moe.expert_width, text.moe.latent_width)


def test_geometry_has_the_inputs_of_a_vision_graph(model):
    geometry = plan_geometry(torch.tensor([[2, 2, 4]]), model.config.vision, torch.float32)
    shapes = {
        "item": (16,),
        "time": (16,),
        "position": (16, 2),
        "table_index": (16, 4),
        "table_weight": (16, 4),
        "merge_index": (2, 4, 4),
        "merge_weight": (2, 4),
    }
    assert {name: getattr(geometry, name).shape for name in shapes} == shapes
    assert model.vision_tower.patch_embed.pos_emb.weight.shape == (6, 6, 8)


def test_a_changed_preset_is_a_source():
    preset = get_preset("kimi-k3-tiny")
    text = replace(preset.config.text, layers=2, kda_layers=(0,), moe_layers=(1,))
    model = kimi_ref.load(replace(preset, config=replace(preset.config, text=text)), device="meta")
    assert len(model.decoder.layers) == 2


def test_recording(model):
    port = kimi_ref.load(K31, torch.float32)
    recording = kimi_ref.record(port, taps="all")
    port(IDS)
    recording.add("extra", torch.ones(2))
    recording.stop()
    recording.save("dump.safetensors")
    for dump in (recording, "dump.safetensors"):
        report = kimi_ref.diff(model, dump)
        assert report.verdict == "pass" and "extra" in report.unrecognised


def test_a_report_and_a_fitted_constant():
    port = plant(kimi_ref.load(K2, torch.float32), "routed-scale-twice", at="model.layers.1")
    report = kimi_ref.diff(kimi_ref.load(K2), kimi_ref.trace(port, input_ids=IDS))
    assert isinstance(report, kimi_ref.Report) and report.verdict == "fail"
    assert "routed-scale-twice" in report.diagnosis
    assert all(isinstance(text, str) for text in (report.summary(), *report.pattern, *report.idle))

    port = plant(kimi_ref.load(K2, torch.float32), "mla-latent-eps", value=0.125)
    report = kimi_ref.diff(kimi_ref.load(K2), kimi_ref.trace(port, "all", input_ids=IDS))
    assert report.diagnosis == ["mla-latent-eps"]
    assert report.explanations[0].constant == pytest.approx(0.125, rel=0.02)


@pytest.mark.parametrize(
    "declared",
    [
        "fp8-kv-cache",
        "fp16-kv-cache",
        "fp8-activations",
        "int8-activations",
        "fp8-expert-activations",
        "int8-expert-activations",
        "tf32",
    ],
)
def test_declaration(model, declared):
    dump = kimi_ref.trace(model, LAYER("0.input_layernorm"), input_ids=IDS)
    report = kimi_ref.diff(model, dump, declare=declared, precision="float32", partial=True)
    assert (report.verdict, list(report.declared)) == ("pass", [declared])


@pytest.mark.parametrize(
    ("name_map", "release", "theirs", "ours"),
    [
        ("vllm", "kimi-k2", "logits_processor", "logits"),
        ("sglang", "kimi-k2", "logits_processor.output.next_token_logits", "logits"),
        ("sglang-k3", "kimi-k3", LAYER("1.mlp"), LAYER(1)),
        ("tensorrt-llm", "kimi-k2", "model.layers.1:1", "model.layers.1"),
        ("transformers-k2.5", "kimi-k2.5", "model.language_model.layers.1", LAYER(1)),
        (
            "transformers-linear",
            "kimi-linear",
            "model.layers.1.mlp",
            "model.layers.1.block_sparse_moe",
        ),
    ],
)
def test_shipped_name_map(name_map, release, theirs, ours):
    model = kimi_ref.load(STORED / "checkpoints" / release)
    dump = {"input_ids": IDS, theirs: kimi_ref.trace(model, ours, input_ids=IDS)[ours]}
    report = kimi_ref.diff(model, dump, names=name_map)
    assert [(tap.name, tap.tap, tap.status) for tap in report.taps] == [(theirs, ours, "pass")]


@pytest.mark.parametrize("alias", ["grid_thw", "image_grid_thw", "grid_hws", "image_grid_hws"])
def test_other_names_and_shapes_of_the_inputs(model, alias):
    pixels = fixed_inputs(model.config, 5)["pixel_values"][:8]
    grids = torch.tensor([[1, 2, 4]])
    taps = kimi_ref.trace(model, "mm_projector", pixel_values=pixels, grid_thws=grids)
    dump = {
        "pixel_values": pixels.flatten(1),
        alias: grids[:, 1:].int() if alias.endswith("hws") else grids,
        "mm_projector": taps["mm_projector"],
    }
    assert kimi_ref.diff(model, dump).verdict == "pass"


def test_comparing_weights(model):
    name = LAYER("0.self_attn.o_proj.weight")
    _, (result,) = compare_weights(model, {name: model.get_parameter(name).flip(1)})
    found, distance, suspect, _note = result
    assert (found, suspect) == (name, True) and distance > 1


def test_media():
    frames = [Image.new("RGB", (56, 56), (n, n, n)) for n in range(90)]
    chunks = describe([Video(frames, fps=30)], "kimi-k2.5")
    assert [(c.frames, c.timestamp, c.tokens, c.grid, c.resized) for c in chunks] == [
        ((0, 18, 36, 53), "00:00:00.000", 4, (4, 4, 4), (56, 56)),
        ((71, 89), "00:00:02.366", 4, (2, 4, 4), (56, 56)),
    ]
    assert count_tokens((100, 60), media_config("kimi-k3")) == 12


PHOTO = (np.arange(50 * 70 * 3) ** 2 % 251).astype(np.uint8).reshape(50, 70, 3)
SLIPS = {
    "channels-bgr": lambda x: x.flip(1),
    "not-normalised": lambda x: x / 2 + 0.5,
    "not-divided-by-255": lambda x: (x + 1) * 255 - 1,
    "divided-by-256": lambda x: (x + 1) * 255 / 256 - 1,
    "patches-transposed": lambda x: x.mT,
    "patches-channels-last": lambda x: x.permute(0, 2, 3, 1).reshape(x.shape),
    "patches-by-column": lambda x: x.unflatten(0, (4, 6)).transpose(0, 1).flatten(0, 1),
    "patches-in-merge-blocks": lambda x: x.unflatten(0, (2, 2, 3, 2)).transpose(1, 2).flatten(0, 3),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_in_preprocessing_keeps_its_name(model, slip):
    images = [Image.fromarray(PHOTO)]
    media = kimi_ref.preprocess(images, model)
    media["pixel_values"] = SLIPS[slip](media["pixel_values"])
    report = kimi_ref.diff(model, media, images=images)
    assert (report.first_failure, report.diagnosis) == ("pixel_values", [slip])


def test_checking_a_kernel():
    passed = check_kernel(golden("l2_norm"), "l2_norm", examples=2, key_dim=8, tokens=range(1, 4))
    assert passed[0].choices["key_dim"] == 8
    assert_close(golden("l2_norm"), "l2_norm", *passed[0].args)
    with pytest.raises(KernelMismatch) as caught:
        check_kernel(lambda x, eps: 2 * x, "l2_norm", key_dim=2, tokens=1)
    x, eps = caught.value.case.args
    assert x.shape[-1] == 2 and eps > 0


class MyEngine(Backend):
    name = "my-engine"
    packages = ("torch",)
    capabilities = Capabilities(batches=True, max_tokens=6)

    def run(self, inputs):
        taps = kimi_ref.trace(kimi_ref.load(K2, torch.float32), "logits", **inputs)
        taps["logits"][:, 2:] *= 1.01
        return taps


def test_a_backend_of_one_s_own():
    model = kimi_ref.load(K2)
    result = check(model, MyEngine(model), cases=[Shape(tokens=4, batch=2)])
    assert (result.verdict, result.first_failure) == ("fail", "logits")
    assert result.failures[0].shape == Shape(tokens=3)
    assert not list(Path().iterdir())


def test_check_finds_a_backend_by_its_entry_point_and_saves_its_failure(tmp_path, monkeypatch):
    (info := tmp_path / "site/my_engine-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-engine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[kimi_ref.backends]\nmy-engine = {__name__}:MyEngine")
    monkeypatch.syspath_prepend(info.parent)
    status, result = command("check", K2, "my-engine", "--examples", 0, "--no-shrink")
    failure = result["failures"][0]
    assert (status, result["backend"], result["first_failure"]) == (1, "my-engine", "logits")
    assert Path(failure["dump"]).parent.samefile("kimi-ref-failures")
    assert failure["replay"].startswith("kimi-ref check ")
    shape = {"tokens", "grids", "batch", "padding", "pad_right", "stray_pad", "steps", "seed"}
    assert shape <= set(failure["shape"])


def test_run_and_diff():
    status, written = command("run", K31)
    assert (status, written["out"]) == (0, "golden.safetensors")
    taps = load_file("golden.safetensors")
    assert written["tensors"]["logits"] == list(taps["logits"].shape)
    assert taps["logits"].dtype == torch.float64
    assert set(probing_inputs(kimi_ref.load(K31).config)) <= set(taps)

    wrong = ["--precision", "bfloat16", "--plant", "mla-gate-silu", "--layers", "1"]
    assert command("run", K31, "--ids", "5,17,2", *wrong, "--out", "bad.safetensors")[0] == 0
    assert load_file("bad.safetensors")["input_ids"].tolist() == [[5, 17, 2]]
    judge = ["diff", K31, "bad.safetensors", "--layers", "1", "--no-diagnose"]
    status, report = command(*judge, "--precision", "vision=float32,text=bfloat16")
    assert (status, report["first_failure"], report["diagnosis"]) == (1, LAYER("1.self_attn"), [])
    assert command("run", K31, "--inputs", "bad.safetensors", "--taps", "logits")[0] == 0
    assert set(load_file("golden.safetensors")) == {"input_ids", "logits"}


def test_synth_and_inspect():
    sizes = ["--layers", 2, "--experts", 4, "--vision-layers", 1, "--vocab", 64]
    status, written = command("synth", "kimi-k3-tiny", "made", "--seed", 1, *sizes)
    assert (status, written["folder"]) == (0, "made") and written["bytes"] and written["files"]
    made, preset = kimi_ref.load("made"), kimi_ref.load("kimi-k3-tiny", seed=1)
    text = made.config.text
    assert (text.layers, text.moe.experts, made.config.vision.layers, text.vocab_size) == (
        2,
        4,
        1,
        64,
    )
    name = LAYER("0.self_attn.o_proj.weight")
    assert torch.equal(made.get_parameter(name), preset.get_parameter(name))

    assert command("inspect", "made")[0] == 0
    Path("made/model.safetensors").write_bytes((K31 / "model.safetensors").read_bytes())
    status, found = command("inspect", "made")
    assert (status, found["verdict"]) == (1, "fail")
    assert {"pattern", "count", "detail"} <= set(found["misshapen"][0])


def test_demo():
    status, reports = command("demo")
    assert (status, reports["honest"]["verdict"], reports["faulty"]["verdict"]) == (
        0,
        "pass",
        "fail",
    )


def test_an_unknown_flag_is_status_2():
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(["taps", "kimi-k2-tiny", "--no-such-flag"]))
    assert stopped.value.code == 2


@pytest.mark.parametrize(("error", "status"), [(ZeroDivisionError, 4), (KeyboardInterrupt, 130)])
def test_a_crash_is_no_verdict(error, status):
    def crash(module, args):
        raise error

    with torch.nn.modules.module.register_module_forward_pre_hook(crash):
        assert main(["run", "kimi-k2-tiny"]) == status
