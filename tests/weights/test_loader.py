import json
import re
import sys

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.weights.formats import decode_int4, decode_mxfp4
from kimi_ref.weights.loading.checkpoint import INDEX, SINGLE
from kimi_ref.weights.loading.inspection import inspect_checkpoint
from kimi_ref.weights.loading.loader import read_config
from kimi_ref.weights.writing.writer import write_checkpoint
from tests.weights.edits import (
    ABSENT,
    K3_EXPERT,
    K3_LAYER,
    assert_same_model,
    edit_json,
    editing_tensors,
    stored,
)

SHARD = "model-00002-of-000002.safetensors"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
INT4_EXPERT = "language_model.model.layers.1.mlp.experts.0.up_proj.weight"
FP8_MATRIX = "model.layers.0.mlp.up_proj.weight"


def refused(folder, *words, **options):
    with pytest.raises(InputError) as caught:
        kimi_ref.load(folder, **options)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value


def last_set_to(value):
    def change(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("release", "name", "change", "cause"),
    [
        ("kimi-k3", f"{K3_LAYER}self_attn.dt_bias", None, "missing"),
        ("kimi-k3", f"{K3_EXPERT}_scale", None, "missing"),
        ("kimi-k3", f"{K3_EXPERT}_packed", None, "missing"),
        ("kimi-k2", f"{FP8_MATRIX}_scale_inv", None, "missing"),
        ("kimi-k3", "mm_projector.proj.2.weight", torch.t, "misshapen"),
        ("kimi-k3", "mm_projector.proj.2.weight", torch.Tensor.char, "I8"),
        ("kimi-k3", f"{K3_EXPERT}_packed", lambda x: x[:, 1:], "misshapen"),
        ("kimi-k3", f"{K3_LAYER}self_attn.A_log", lambda x: x[:2], "misshapen"),
        ("kimi-k3", f"{K3_LAYER}self_attn.A_log", last_set_to(0.5), "not zero"),
        ("kimi-k3", f"{K3_EXPERT}_scale", last_set_to(255), "255"),
        ("kimi-k2.5", f"{INT4_EXPERT}_scale", last_set_to(torch.nan), "not finite"),
        ("kimi-k2.5", f"{INT4_EXPERT}_shape", last_set_to(63), "63"),
        ("kimi-k2", f"{FP8_MATRIX}_scale_inv", last_set_to(torch.inf), "not finite"),
    ],
)
def test_a_bad_tensor_is_named(copied, release, name, change, cause):
    folder = copied(release)
    with editing_tensors(folder) as tensors:
        value = tensors.pop(name)
        if change:
            tensors[name] = change(value)
    refused(folder, str(folder), re.sub(r"_(shape|scale_inv)$", "", name), cause)


def test_a_tensor_with_no_destination_is_refused(copied):
    folder = copied("kimi-k3")
    edit_json(folder / "config.json", {"text_config.latent_moe_use_norm": ABSENT})
    refused(
        folder,
        f"unknown tensor {K3_LAYER}block_sparse_moe.routed_expert_norm",
        "latent_moe_use_norm",
    )


def test_a_weight_stored_both_plain_and_packed_is_refused(copied):
    folder = copied("kimi-k3")
    with editing_tensors(folder) as tensors:
        tensors[K3_EXPERT] = torch.zeros(64, 32)
    refused(folder, f"unknown tensor {K3_EXPERT}")


def test_known_unused_tensors_are_passed_over(copied, recorded):
    folder = copied("kimi-k2.5")
    with editing_tensors(folder) as tensors:
        tensors["vision_tower.patch_embed.pos_emb.time_weight"] = torch.ones(4, 1, 24)
        tensors["language_model.model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(56)
    assert_same_model(kimi_ref.load(folder), recorded("kimi-k2.5"))


def test_empty_shared_experts_are_passed_over(copied):
    folder = copied("kimi-linear")
    edit_json(folder / "config.json", {"num_shared_experts": 0})
    with editing_tensors(folder) as tensors:
        tensors |= {name: x[:0] for name, x in tensors.items() if "shared_experts" in name}
    assert kimi_ref.load(folder).decoder.layers[1].block_sparse_moe.shared_experts is None


def test_a_tensors_own_keys_say_whether_it_is_quantised(copied, recorded):
    folder = copied("kimi-k2.5")
    edit_json(
        folder / "config.json", {"text_config.quantization_config.ignore": ["re:.*experts.*"]}
    )
    with editing_tensors(folder) as tensors:
        packed, scale, _ = (
            tensors.pop(INT4_EXPERT + end) for end in ("_packed", "_scale", "_shape")
        )
        tensors[INT4_EXPERT] = decode_int4(packed, scale)
    assert_same_model(kimi_ref.load(folder), recorded("kimi-k2.5"))


def test_a_tied_head_is_the_embedding(copied):
    folder = copied("kimi-linear")
    with editing_tensors(folder) as tensors:
        del tensors["lm_head.weight"]
    refused(folder, "missing tensor lm_head.weight")
    edit_json(folder / "config.json", {"tie_word_embeddings": True})
    model = kimi_ref.load(folder)
    assert torch.equal(model.head.weight, tensors["model.embed_tokens.weight"].double())


@pytest.mark.parametrize("on_demand", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_change_of_dtype_never_touches_packed_weights(recordings, tmp_path, dtype, on_demand):
    folder = recordings / "kimi-k3/checkpoint"
    model, before = kimi_ref.load(folder, on_demand=on_demand).to(dtype), stored(folder)
    exact = decode_mxfp4(before[f"{K3_EXPERT}_packed"], before[f"{K3_EXPERT}_scale"])
    matrix = model.decoder.layers[1].block_sparse_moe.experts.gate_proj[0]
    assert matrix.dtype == dtype and torch.equal(matrix.double(), exact)
    write_checkpoint(model, tmp_path / "again")
    after = stored(tmp_path / "again")
    assert all(torch.equal(after[name], before[name]) for name in before if ".weight_" in name)


@pytest.mark.parametrize("on_demand", [False, True])
def test_the_router_bias_stays_float32_in_a_bfloat16_model(copied, on_demand):
    folder, bias = copied("kimi-k3"), torch.tensor([1.0, 1.002, 0, 0, 0])
    with editing_tensors(folder) as tensors:
        tensors[f"{K3_LAYER}block_sparse_moe.gate.e_score_correction_bias"] = bias
    model = kimi_ref.load(folder, torch.bfloat16, on_demand=on_demand).bfloat16()
    assert torch.equal(model.decoder.layers[1].block_sparse_moe.gate.e_score_correction_bias, bias)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (SHARD, lambda data: data[:-1], "truncated"),
        (SHARD, lambda data: data[:100], "truncated"),
        (SHARD, lambda data: b"", "truncated"),
        (SHARD, lambda data: b"\xff" * 8 + data[8:], "not a safetensors file"),
        (SHARD, lambda data: LFS_POINTER, "Git LFS pointer"),
        (SHARD, None, "no such file"),
        (INDEX, lambda data: LFS_POINTER, "Git LFS pointer"),
        (INDEX, lambda data: b'{"weight_map": [1]}', "weight_map"),
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: b"[]", "expected a JSON object"),
        ("config.json", None, "No such file"),
    ],
)
def test_a_damaged_file_is_named(copied, file, damage, cause):
    path = copied("kimi-k3") / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    refused(path.parent, str(path), cause)


def test_a_shard_cut_after_loading_is_not_read_as_garbage(copied):
    folder = copied("kimi-linear")
    model = kimi_ref.load(folder, on_demand=True)
    (folder / SINGLE).write_bytes(b"")
    with pytest.raises(InputError, match="truncated"):
        model(torch.tensor([[1]]))


@pytest.mark.parametrize("outside", ["../{}", "a/../../{}", "..\\{}", "C:\\{}", "{root}/{}"])
def test_an_index_may_not_name_a_file_outside_its_folder(copied, tmp_path, outside):
    folder = copied("kimi-k3")
    (folder / SHARD).rename(tmp_path / SHARD)
    name = json.dumps(outside.format(SHARD, root=tmp_path))
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(f'"{SHARD}"', name))
    refused(folder, INDEX, "outside its folder")


def test_a_tensor_in_two_shards_is_refused(copied):
    folder = copied("kimi-k3")
    (folder / INDEX).unlink()
    (folder / "copy.safetensors").write_bytes((folder / SHARD).read_bytes())
    refused(folder, f"in both copy.safetensors and {SHARD}")


def test_pickled_weights_and_a_checkpoints_code_are_never_run(copied, recorded):
    folder = copied("kimi-linear")
    (folder / "modeling.py").write_text("raise SystemExit")
    edit_json(folder / "config.json", {"auto_map": {"AutoConfig": "modeling.Config"}})
    assert_same_model(kimi_ref.load(folder), recorded("kimi-linear"))
    (folder / SINGLE).rename(folder / "pytorch_model.bin")
    refused(folder, "pickled")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_a_bom_and_crlf_reads_the_same(copied, recorded, encoding):
    folder = copied("kimi-k3")
    for path in (folder / "config.json", folder / INDEX):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_same_model(kimi_ref.load(folder), recorded("kimi-k3"))


@pytest.mark.parametrize(
    ("fields", "words"),
    [('"a": 1, "a": 2', "appears twice"), ('"a": 1, "a": 1', None), ('"a": NaN', None)],
)
def test_a_json_key_is_refused_only_if_it_has_two_values(copied, recorded, fields, words):
    folder = copied("kimi-k2")
    path = folder / "config.json"
    path.write_text(path.read_text().replace("{", f"{{{fields},", 1))
    if words:
        refused(folder, "config.json", words)
    else:
        assert_same_model(kimi_ref.load(folder), recorded("kimi-k2"))


def test_a_size_past_a_limit_is_refused_before_a_model_is_built(copied, monkeypatch):
    folder = copied("kimi-k2")
    edit_json(folder / "config.json", {"num_hidden_layers": 1000, "n_routed_experts": 8000})
    monkeypatch.setattr("kimi_ref.weights.names.Kimi", None)
    refused(folder, "config.json", "n_routed_experts", "over the limit")


def test_a_hub_cache_is_read_through_its_links(copied, recorded, tmp_path):
    repo = tmp_path / "models--owner--name"
    for folder in ("blobs", "refs", "snapshots/abc", "snapshots/older"):
        (repo / folder).mkdir(parents=True)
    for number, file in enumerate(sorted(copied("kimi-k3").iterdir())):
        (repo / "snapshots/abc" / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(repo / f"blobs/{number}")
    assert_same_model(kimi_ref.load(repo / "snapshots/abc"), recorded("kimi-k3"))
    refused(repo, "2 snapshots")
    (repo / "refs/main").write_text("abc")
    assert read_config(repo) == recorded("kimi-k3").config


def test_a_part_needs_only_its_own_shards(recorded, tmp_path):
    folder = tmp_path / "sharded"
    write_checkpoint(recorded("kimi-k3"), folder, shard_bytes=300_000)
    shards = json.loads((folder / INDEX).read_text())["weight_map"]
    kept = {shards[name] for name in shards if name.startswith(K3_LAYER)}
    absent, *pointers = sorted(set(shards.values()) - kept)
    (folder / absent).unlink()
    for shard in pointers:
        (folder / shard).write_bytes(LFS_POINTER)
    found, expected = kimi_ref.load(folder, layers="1"), recorded("kimi-k3")
    assert torch.equal(*(model.decoder.layers[1].self_attn.A_log for model in (found, expected)))
    refused(folder, "Git LFS pointer", layers="1-2")
    refused(folder, absent, "no such file", only="vision")
    assert inspect_checkpoint(folder, layers="1").ok


def test_sources_that_are_not_checkpoints(recordings, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    refused("kimi-k9", "kimi-k9", "kimi-k3-tiny")
    refused("models/typo", "neither a checkpoint folder")
    refused("owner/name", "pip install 'kimi-ref[hub]'")
    refused(recordings / "kimi-k2/checkpoint/config.json", "name the folder")
    refused("x" * 5000, "too long")


def test_settings_override_a_checkpoints_config(recordings):
    folder = recordings / "kimi-linear/checkpoint"
    model = kimi_ref.load(folder, latent_eps=1e-5)
    assert model.decoder.layers[3].self_attn.kv_a_layernorm.eps == 1e-5
    refused(folder, "latent_epsilon", "no such setting", latent_epsilon=1e-5)
    refused(folder, "latent_eps", "not negative", latent_eps=-1)
