import json

import pytest
import torch
from hypothesis import given, settings

import kimi_ref
from kimi_ref import InputError
from kimi_ref.model import Kimi
from kimi_ref.presets import PRESETS
from kimi_ref.testing import presets
from kimi_ref.weights.loading import held
from kimi_ref.weights.loading.checkpoint import INDEX, SINGLE, read_headers
from kimi_ref.weights.names import stored_tensors
from kimi_ref.weights.writing.writer import write_checkpoint
from tests.weights.edits import K3_EXPERT, K3_LAYER, assert_same_model, stored


@settings(max_examples=5)
@given(presets())
def test_any_model_survives_writing_and_loading(tmp_path_factory, preset):
    folder, model = tmp_path_factory.mktemp("written"), kimi_ref.load(preset)
    write_checkpoint(model, folder)
    assert read_headers(folder / SINGLE) == stored_tensors(preset.config, preset.storage)
    assert_same_model(kimi_ref.load(folder), model)


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-k2.5", "kimi-linear", "kimi-k3"])
def test_a_recorded_checkpoint_is_written_back_value_for_value(
    recorded, recordings, tmp_path, release
):
    write_checkpoint(recorded(release), tmp_path)
    ours, theirs = stored(tmp_path), stored(recordings / release / "checkpoint")
    names = [name for name in ours | theirs if not name.endswith("inv_freq")]
    assert [
        name for name in names if not torch.equal(ours[name].double(), theirs[name].double())
    ] == []


def test_a_log_and_dt_bias_survive_saving_and_reloading(tmp_path):
    model = kimi_ref.load("kimi-k3-tiny", torch.float32)
    before = model.decoder.layers[0].self_attn
    before.A_log.copy_(torch.tensor([0.1, 0.2, 0.3]))
    before.dt_bias.copy_(torch.linspace(-3, 1, 96))
    write_checkpoint(model, tmp_path)
    after = kimi_ref.load(tmp_path, torch.bfloat16).decoder.layers[0].self_attn
    assert torch.equal(after.A_log, before.A_log) and torch.equal(after.dt_bias, before.dt_bias)


def test_decoded_weights_are_plain_float32_in_shards_of_one_layer(recorded, tmp_path):
    write_checkpoint(recorded("kimi-k3"), tmp_path, decoded=True, shard_bytes=100_000)
    index, tensors = json.loads((tmp_path / INDEX).read_text()), stored(tmp_path)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    neighbours = read_headers(tmp_path / index["weight_map"][K3_EXPERT])
    assert all(name.startswith(K3_LAYER) for name in neighbours)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert_same_model(kimi_ref.load(tmp_path), recorded("kimi-k3"))


@pytest.mark.parametrize("name", ["kimi-k2-tiny", "kimi-k2.5-tiny"])
def test_a_model_from_elsewhere_is_quantised_block_by_block(name, tmp_path, monkeypatch):
    monkeypatch.setattr(held, "_BLOCK_WEIGHTS", 1)
    model, generator = Kimi(PRESETS[name].config).requires_grad_(False), torch.Generator()
    for parameter in model.parameters():
        parameter.normal_(generator=generator)
    write_checkpoint(model, tmp_path)
    pairs = zip(model.parameters(), kimi_ref.load(tmp_path).parameters(), strict=True)
    assert 0.02 < max((ours - read).norm() / ours.norm() for ours, read in pairs) < 0.1


def test_a_failure_leaves_nothing_behind(tmp_path):
    model = kimi_ref.load("kimi-k2-tiny")
    model.decoder.layers[2].self_attn.o_proj.weight[0, 0] = torch.nan
    with pytest.raises(InputError, match=r"o_proj\.weight is not finite"):
        write_checkpoint(model, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []
