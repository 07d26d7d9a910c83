import json
import shutil

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends import Shape, check, get_backend
from kimi_ref.cli import main
from kimi_ref.weights.writing.writer import write_checkpoint
from tests.engines.pinned import check_alone, needs_pinned
from tests.export.small import assert_passes, needs, small_model

pytestmark = pytest.mark.parity

RUNS = [(name, release) for name in ("mlx", "mlx-lm") for release in get_backend(name).releases]
BLOCK = "vision_tower.encoder.blocks.0"
FINDINGS = {
    "bicubic-edges": ("vision_tower.patch_embed", "position-table-edges-renormalised"),
    "timed-stills": ("vision_tower.patch_embed", "time-embedding-on-stills"),
    "layernorm-eps": (f"{BLOCK}.norm0", "vision-norm-eps"),
    "rmsnorm-eps": (f"{BLOCK}.norm0", "vision-norm-eps"),
    "exact-gelu": (f"{BLOCK}.mlp", "vision-gelu-exact"),
    "l2-eps": ("model.layers.0.self_attn", "kda-l2-eps-on-mean"),
    "latent-eps": ("model.layers.1.self_attn.kv_a_layernorm", "mla-latent-eps"),
}


@pytest.fixture(autouse=True)
def installed():
    needs("mlx", "mlx-lm")


@pytest.mark.parametrize(("name", "release"), RUNS)
def test_it_passes_with_its_deviations_undone(name, release):
    assert_passes(check(kimi_ref.load(f"{release}-tiny"), name, correct="all", examples=3))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(("name", "release"), RUNS)
def test_other_weights_and_shapes_raise_no_false_alarm(name, release, seed):
    model = kimi_ref.load(f"{release}-tiny", seed=seed)
    assert_passes(check(model, name, correct="all", seed=seed))


@pytest.mark.parametrize(
    ("name", "release", "deviation"),
    [
        (name, release, deviation.name)
        for name, release in RUNS
        for deviation in get_backend(name).deviations
        if release in deviation.releases and deviation.name != "pad-embedding"
    ],
)
def test_each_deviation_is_found_and_named(name, release, deviation):
    result = check_alone(small_model(release), name, deviation, examples=0, shrink=False)
    tap, mistake = FINDINGS[deviation]
    assert (result.verdict, result.first_failure) == ("fail", tap)
    assert mistake in result.diagnosis


@pytest.mark.parametrize("release", ["kimi-k2.5", "kimi-k3"])
def test_the_embedding_of_an_unmasked_pad_is_found(release):
    model, cases = small_model(release), [Shape(tokens=3, grids=((1, 2, 2),), stray_pad=True)]
    result = check_alone(model, "mlx", "pad-embedding", cases=cases, shrink=False)
    assert result.first_failure == "language_model.model.layers.0.input_layernorm"
    assert_passes(check(model, "mlx", correct="all", cases=cases))


def test_bicubic_edges_are_invisible_at_the_grid_of_the_table():
    cases = [Shape(grids=((1, 6, 6),))]
    assert_passes(check_alone(small_model("kimi-vl"), "mlx", "bicubic-edges", cases=cases))


def test_a_repair_does_not_outlive_its_run():
    needs_pinned("mlx")
    model, cases = small_model("kimi-vl"), [Shape(grids=((1, 2, 8),))]
    assert_passes(check(model, "mlx", correct="all", cases=cases))
    assert check(model, "mlx", cases=cases, shrink=False).first_failure.endswith("patch_embed")


def test_mlx_lm_cannot_load_kimi_vl():
    needs_pinned("mlx-lm")
    with pytest.raises(InputError, match="kv_b_proj"):
        get_backend("mlx-lm")(small_model("kimi-vl"))


@pytest.mark.parametrize(("name", "release"), RUNS)
def test_the_weights_of_a_folder_are_read_back(name, release, tmp_path):
    model, backend = small_model(release), get_backend(name)
    backend.write_checkpoint(model, tmp_path / "mlx")
    weights, source = backend(model, tmp_path / "mlx").weights(), model.origin.weights
    assert ("vision_tower.patch_embed.proj.weight" in weights) == (
        name == "mlx" and bool(model.config.vision)
    )
    for key, value in weights.items():
        assert torch.equal(value, source.read(key, torch.float32)), key


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "release"), [("mlx", "kimi-k3"), ("mlx-lm", "kimi-k2.5")])
def test_a_released_checkpoint_runs_with_its_experts_packed(name, release, precision, tmp_path):
    write_checkpoint(model := small_model(release), tmp_path / "released")
    options = {"backend": name, "precision": precision, "correct": "all", "examples": 0}
    result = check(model, tmp_path / "released", **options)
    assert_passes(result)
    assert result.report.precision["text"] == precision


def test_a_checkpoint_that_mlx_quantised_is_judged_on_its_own_weights(tmp_path):
    from mlx_lm.utils import load_model, quantize_model, save_model

    get_backend("mlx-lm").write_checkpoint(model := small_model("kimi-k2"), tmp_path / "plain")
    network, config = quantize_model(*load_model(tmp_path / "plain"), group_size=32, bits=4)
    save_model(tmp_path / "4bit", network)
    (tmp_path / "4bit/config.json").write_text(json.dumps(config))
    result = check(model, tmp_path / "4bit", backend="mlx-lm", cases=[Shape(tokens=20, steps=(1,))])
    assert_passes(result)
    assert result.report.largest_budget < 1e-4
    assert 0.03 < max(weight["distance"] for weight in result.report.weights) < 0.15


def test_synth_writes_what_check_runs_and_other_weights_fail(tmp_path):
    folder = str(tmp_path / "mlx")
    assert main(["synth", "kimi-k2-tiny", folder, "--for", "mlx-lm", "--layers", "2"]) == 0
    model, cases = kimi_ref.load(folder), [Shape(tokens=5)]
    assert_passes(check(model, folder, backend="mlx-lm", cases=cases))
    other = small_model("kimi-k2", seed=1)
    assert check(other, folder, backend="mlx-lm", cases=cases, shrink=False).verdict == "fail"
    with pytest.raises(InputError, match="has 2 layers, the source 3"):
        check(kimi_ref.load("kimi-k2-tiny"), folder, backend="mlx-lm")


@pytest.mark.parametrize("name", ["mlx", "mlx-lm"])
def test_a_folder_that_mlx_cannot_load_gets_a_short_message(name, tmp_path, recordings):
    folder = shutil.copytree(recordings / "kimi-k3/checkpoint", tmp_path / "cut")
    model, shard = kimi_ref.load(folder), min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"cut: mlx-v?lm cannot load it: .{1,300}$"):
        check(model, folder, backend=name)


def test_plain_experts_in_16_bits_are_refused_on_a_cpu():
    import mlx.core as mx

    with mx.stream(mx.cpu), pytest.raises(InputError, match="only if they are quantised"):
        check(small_model("kimi-k2"), "mlx-lm", precision="bfloat16")
