import json
import shutil
from dataclasses import replace

import pytest
import torch

import kimi_ref
from kimi_ref.cli import main
from kimi_ref.presets import RELEASES
from kimi_ref.weights.config.read import parse_config
from kimi_ref.weights.loading.checkpoint import SINGLE, Checkpoint, read_headers
from kimi_ref.weights.loading.loader import read_config
from kimi_ref.weights.writing.shrink import shrink
from kimi_ref.weights.writing.writer import config_document
from tests.weights.edits import K3_LAYER, assert_same_model, editing_tensors


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status, printed = main(list(map(str, arguments))), capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.mark.parametrize("release", RELEASES)
def test_synth_writes_the_presets_own_weights(command, tmp_path, release):
    assert command("synth", f"{release}-tiny", tmp_path, "--seed", 3)[0] == 0
    assert command("inspect", tmp_path)[0] == 0
    assert_same_model(kimi_ref.load(tmp_path), kimi_ref.load(f"{release}-tiny", seed=3))


def test_synth_keeps_the_widths_of_a_smaller_model(command, tmp_path):
    sizes = "--layers", 2, "--experts", 2, "--vision-layers", 1, "--vocab", 16
    status, printed = command("synth", "kimi-k3.1-tiny", tmp_path, *sizes, "--json")
    assert status == 0 and str(tmp_path / SINGLE) in json.loads(printed)["files"]
    config, headers = read_config(tmp_path), read_headers(tmp_path / SINGLE)
    assert (config.text.layers, config.text.moe.top_k, config.vision.layers) == (2, 2, 1)
    assert headers["language_model.lm_head.weight"] == ((16, 80), "BF16")
    assert headers[f"{K3_LAYER}block_sparse_moe.experts.1.w1.weight_packed"] == ((32, 32), "U8")
    assert headers[f"{K3_LAYER}self_attn.A_log"] == ((32,), "F32")
    assert kimi_ref.load(tmp_path)(torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.parametrize("preset", RELEASES.values(), ids=RELEASES)
def test_full_width_presets_shrink_to_valid_configs(preset):
    assert shrink(preset) == preset
    for layers in (1, 4):
        small, text = shrink(preset, layers, experts=20).config, preset.config.text
        assert parse_config(config_document(small)) == small
        assert (small.text.mla, small.text.moe) == (text.mla, replace(text.moe, experts=20))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["kimi-k9"], "no such preset"),
        (["kimi-k3-tiny", "--layers", 6], "expected 1 to 5"),
        (["kimi-k3-tiny", "--experts", 0], "expected 1 to 10"),
        (["kimi-k2-tiny", "--vision-layers", 1], "no vision tower"),
        (["kimi-k3-tiny", "--for", "nothing"], "no such backend"),
        (["kimi-k3-tiny", "--for", "transformers"], "has no kimi-k3"),
        (["kimi-k3-tiny", "--for", "onnx"], "kimi-ref export"),
    ],
)
def test_synth_refuses_and_writes_nothing(command, tmp_path, arguments, cause):
    status, printed = command("synth", arguments[0], tmp_path / "out", *arguments[1:])
    assert status == 2 and cause in printed
    assert list(tmp_path.iterdir()) == []


def test_synth_neither_overwrites_nor_fills_the_disk(command, tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("mine")
    assert command("synth", "kimi-k2-tiny", tmp_path)[0] == 2
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    status, printed = command("synth", "kimi-k2-tiny", tmp_path / "out")
    assert status == 2 and "1.00kB are free" in printed
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_inspect_lists_every_problem_by_pattern_from_headers_alone(command, copied, monkeypatch):
    folder = copied("kimi-k3")
    with editing_tensors(folder) as tensors:
        for name in list(tensors):
            if name.endswith("w2.weight_scale") and ".experts.4." not in name:
                del tensors[name]
            elif name.endswith("wo.weight"):
                tensors[name] = tensors[name].T
            elif name.endswith("correction_bias"):
                tensors[name] = tensors[name].bfloat16()
        tensors["stray\x1b[2J"] = torch.zeros(1)
    monkeypatch.delattr(Checkpoint, "read")
    status, printed = command("inspect", folder, "--json")
    report, layers = json.loads(printed), "language_model.model.layers.{1-4}.block_sparse_moe"
    kinds = "missing", "extra", "misshapen", "narrowed"
    assert [(group["pattern"], group["count"]) for kind in kinds for group in report[kind]] == [
        (f"{layers}.experts.{{0-3}}.w2.weight_scale", 16),
        ("stray\x1b[2J", 1),
        ("vision_tower.encoder.blocks.{0-1}.wo.weight", 2),
        (f"{layers}.gate.e_score_correction_bias", 4),
    ]
    assert (status, report["verdict"]) == (1, "fail")
    status, printed = command("inspect", folder)
    assert printed.startswith("FAIL: 16 missing, 1 extra, 2 misshapen") and "\x1b" not in printed
    assert "is [48, 32] BF16, not [32, 48]" in printed


def test_inspect_tells_an_absent_shard_from_a_damaged_one(command, copied):
    first, second = sorted(copied("kimi-k3").glob("*.safetensors"))
    first.unlink()
    status, printed = command("inspect", first.parent)
    assert status == 1 and f"absent shard: {first.name}" in printed
    second.write_bytes(second.read_bytes()[:-4])
    status, printed = command("inspect", first.parent)
    assert status == 2 and f"{second}: truncated" in printed
