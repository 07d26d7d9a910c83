"""GGUF files as users bring them: quantised, split, fused, miscopied or damaged."""

import numpy as np
import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends import Shape, check
from kimi_ref.backends.llamacpp import LlamaCpp, write_gguf
from kimi_ref.cli import main
from tests.export.small import assert_passes, needs, small_model
from tests.weights.edits import rewrite

pytestmark = [pytest.mark.parity, pytest.mark.slow]

TEXT = Shape(tokens=20, steps=(1,))
BOTH = Shape(tokens=20, grids=((1, 4, 6),), steps=(1,))


@pytest.fixture(autouse=True)
def installed():
    needs("llamacpp")


@pytest.fixture
def k31(tmp_path):
    write_gguf(model := small_model("kimi-k3.1"), tmp_path / "gguf")
    return model, tmp_path / "gguf"


def judge(model, path, shape=BOTH):
    return check(model, path, correct="all", cases=[shape], shrink=False)


def suspects(result):
    return [weight["name"] for weight in result.report.weights if weight["suspect"]]


@pytest.mark.parametrize("release", LlamaCpp.releases)
def test_every_weight_is_read_back_exactly(release, tmp_path):
    write_gguf(model := small_model(release), tmp_path / "gguf")
    weights = LlamaCpp(model, tmp_path / "gguf").weights()
    assert len(weights) > len(model.state_dict())  # experts come one by one
    for name, value in weights.items():
        assert torch.equal(value.float(), model.origin.weights.read(name, torch.float32)), name


@pytest.mark.parametrize(
    ("release", "types", "distances"),
    [
        ("kimi-k3.1", ("BF16", "MXFP4"), (0, 1e-6)),  # as the release stores them
        ("kimi-k3", ("F32", "Q4_0"), (0.03, 0.15)),
        ("kimi-linear", ("Q8_0", "Q8_0"), (0.001, 0.01)),
        ("kimi-vl", ("Q8_0", "Q8_0"), (0.001, 0.01)),  # its tower is repaired as it is stored
    ],
)
def test_a_quantised_file_is_judged_on_its_own_weights(release, types, distances, tmp_path):
    write_gguf(model := small_model(release), tmp_path / "gguf", *types)
    result = check(model, tmp_path / "gguf/model.gguf", correct="all", examples=0)
    assert_passes(result)
    least, most = distances
    assert least <= max(weight["distance"] for weight in result.report.weights) < most
    only_experts = types[0] != types[1]
    assert result.report.declared == (f"int8{'-expert' * only_experts}-activations",)


def test_a_split_file_passes(k31):
    model, folder = k31
    rewrite(folder / "model.gguf", split_max_tensors=30)
    assert_passes(judge(model, folder / "model-00002-of-00002.gguf"))
    (folder / "model-00002-of-00002.gguf").unlink()
    with pytest.raises(InputError, match=r"00002-of-00002\.gguf: No such file"):
        judge(model, folder)


def test_fused_projections_pass(tmp_path):
    def fuse(tensors):
        parts = [tensors.pop(f"blk.0.attn_{x}.weight") for x in "qkv"]
        tensors["blk.0.attn_qkv.weight"] = np.concatenate(parts)

    write_gguf(model := small_model("kimi-linear"), tmp_path / "gguf")
    rewrite(tmp_path / "gguf/model.gguf", fuse)
    assert_passes(judge(model, tmp_path / "gguf", TEXT))


def test_fused_experts_pass(tmp_path):
    def fuse(tensors):
        parts = [tensors.pop(f"blk.1.ffn_{x}_exps.weight") for x in ("gate", "up")]
        tensors["blk.1.ffn_gate_up_exps.weight"] = np.concatenate(parts, axis=1)

    write_gguf(model := small_model("kimi-k2"), tmp_path / "gguf")
    rewrite(tmp_path / "gguf/model.gguf", fuse)
    assert_passes(judge(model, tmp_path / "gguf", TEXT))


def test_without_a_tower_the_text_model_is_judged(k31):
    model, folder = k31
    (folder / "mmproj.gguf").unlink()
    result = check(model, folder, correct="all", examples=0)
    assert_passes(result)
    assert not any(run.shape.grids for run in result.runs)
    assert any("tower" in line for line in result.idle)


@pytest.mark.parametrize(
    ("file", "stored", "slip", "weight"),
    [
        ("model", "blk.0.ssm_a", lambda x: -np.abs(np.log(-x)), "0.self_attn.A_log"),
        ("model", "blk.0.ssm_conv1d_k.weight", lambda x: x[..., ::-1], "k_conv1d.weight"),
        ("model", "blk.1.ffn_res_score.weight", np.ones_like, "1.mlp_res_proj.weight"),
        ("model", "blk.1.attn_v_b.weight", lambda x: x[::-1], "kv_b_proj.weight"),
        ("model", "blk.1.indexer.k_norm.bias", np.zeros_like, "k_norm.bias"),
        ("mmproj", "v.blk.0.attn_qkv.weight", lambda x: np.roll(x, 2, 0), "wqkv.weight"),
    ],
)
def test_a_miscopied_tensor_is_named(k31, file, stored, slip, weight):
    model, folder = k31
    rewrite(folder / f"{file}.gguf", lambda t: t.update({stored: slip(t[stored]).copy()}))
    result = judge(model, folder)
    assert result.verdict == "fail"
    assert [name.endswith(weight) for name in suspects(result)] == [True]


def test_wrong_metadata_fails_at_its_tap(k31):
    model, folder = k31
    rewrite(folder / "model.gguf", metadata={"kimi-k31.attention.indexer.top_k": 11})
    result = judge(model, folder)
    assert result.first_failure == "language_model.model.layers.1.self_attn.indexer.topk_idx"
    assert not suspects(result)


def test_a_file_of_other_weights_fails(k31):
    result = judge(small_model("kimi-k3.1", seed=1), k31[1])
    assert result.verdict == "fail"
    assert len(suspects(result)) > 0.9 * len(result.report.weights)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: small_model("kimi-k3"), "general.architecture is 'kimi-k31'"),
        (lambda: kimi_ref.load("kimi-k3.1-tiny"), "block_count is 2, but the source's is 5"),
    ],
)
def test_a_file_of_another_model_is_refused(k31, source, message):
    with pytest.raises(InputError, match=message):
        check(source(), k31[1])


@pytest.mark.parametrize("file", ["model.gguf", "mmproj.gguf"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:200], "damaged"),
        (lambda data: data[:-5000], "damaged"),
        (lambda data: b"<html>" + data, "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused_by_name(k31, file, damage, message):
    model, folder = k31
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(InputError, match=f"{file}: .*{message}"):
        check(model, folder)


def test_a_missing_tensor_is_refused_by_name(k31):
    model, folder = k31
    rewrite(folder / "model.gguf", lambda tensors: tensors.pop("blk.1.attn_gate.weight"))
    with pytest.raises(InputError, match=r"lacks blk\.1\.attn_gate\.weight"):
        check(model, folder)


def test_keys_that_were_not_transposed_are_refused_by_name(k31):
    model, folder = k31
    name = "blk.1.attn_k_b.weight"
    rewrite(folder / "model.gguf", lambda t: t.update({name: t[name].swapaxes(1, 2).copy()}))
    with pytest.raises(InputError, match=r"attn_k_b\.weight has shape \[3, 24, 48\]"):
        check(model, folder)


def test_what_llamacpp_will_not_load_is_refused_with_its_reason(k31):
    model, folder = k31
    rewrite(folder / "model.gguf", metadata={"kimi-k31.kda.head_dim": 8})
    with pytest.raises(InputError, match=r"llama\.cpp cannot load .*wrong shape"):
        judge(model, folder)


def test_a_file_too_large_for_the_disk_is_refused_at_once(tmp_path):
    with pytest.raises(InputError, match="GGUF needs"):
        write_gguf(kimi_ref.load("kimi-k3"), tmp_path / "gguf")
    assert not any(tmp_path.iterdir())


def test_synth_writes_what_check_runs(tmp_path):
    folder = str(tmp_path / "a földer")
    assert main(["synth", "kimi-linear-tiny", folder, "--for", "llamacpp"]) == 0
    assert main(["check", "kimi-linear-tiny", folder, "--correct", "all", "--examples", "0"]) == 0
