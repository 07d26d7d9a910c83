"""Checkpoints in every format, as our own encoders write them. `test_makers.py` has the makers'."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.weights.formats import FORMATS
from kimi_ref.weights.loading import store
from kimi_ref.weights.loading.foreign import open_foreign
from kimi_ref.weights.loading.inspection import inspect_checkpoint
from kimi_ref.weights.loading.loader import open_source, read_config
from kimi_ref.weights.part import Part
from tests.weights.edits import ABSENT, assert_same_model, edit_json, editing_tensors

VARIANTS = FORMATS | {
    "int3 by row": replace(FORMATS["int4-asymmetric"], bits=3, block=(1, None)),
    "int8 packed whole": replace(FORMATS["int4-asymmetric"], bits=8, block=(None, None)),
    "int4 reordered": replace(FORMATS["int4"], reordered=True),
    "int8 in groups": replace(FORMATS["int8-asymmetric"], block=(1, 64)),
    "gptq of 3 bits": replace(FORMATS["gptq"], bits=3, block=(1, 32)),
    "mlx of 6 bits": replace(FORMATS["mlx-affine"], bits=6, block=(1, 32)),
}
CONFIG = kimi_ref.presets.PRESETS["kimi-k2-tiny"].config
CONFIG = replace(CONFIG, text=replace(CONFIG.text, width=256, dense_width=403))
MATRIX = "model.layers.0.mlp.up_proj.weight"
WEIGHT = torch.randn(403, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
LAYER = "language_model.model.layers."
EXPERT = f"{LAYER}1.mlp.experts.0.up_proj."
QUANTISATION = "text_config.quantization_config"
GROUP = f"{QUANTISATION}.config_groups.group_0."


def holding(parts):
    tensors = {MATRIX.removesuffix("weight") + part: x for part, x in parts.items()}
    return open_foreign(tensors, CONFIG, Part())[0]


@pytest.mark.parametrize("name", VARIANTS)
def test_each_format_is_recognised_and_gives_back_what_was_encoded(name, monkeypatch):
    kind, weight = VARIANTS[name], WEIGHT.clone()
    weight[7] = 0
    weights = holding(kind.encode(weight))
    assert weights.format(MATRIX) == kind
    assert {part: h.shape for part, h in weights.stored(MATRIX).headers.items()} == {
        part: h.shape for part, h in kind.parts((403, 256)).items()
    }
    decoded, scales = weights.read(MATRIX), weights.scales(MATRIX)
    widest_step = kind.levels.diff().max() * scales
    # A scale that was rounded down clips the largest weight, by up to its own rounding.
    assert ((decoded - weight).abs() <= 0.5 * widest_step + 0.07 * weight.abs()).all()
    assert (decoded - weight).norm() < {3: 0.25, 4: 0.125, 6: 0.03, 8: 0.03}[
        kind.bits
    ] * weight.norm()
    assert not decoded[7].any()
    assert torch.equal(weights.read(MATRIX, rows=slice(131, 402)), decoded[131:402])
    monkeypatch.setattr(store, "READ_WEIGHTS", 1)
    assert torch.equal(torch.cat(list(weights.blocks(MATRIX))), decoded)
    assert torch.equal(weights.read(MATRIX, torch.bfloat16), decoded.float().bfloat16())


@pytest.mark.parametrize("name", FORMATS)
def test_a_lost_or_transposed_part_is_never_decoded(name):
    parts = FORMATS[name].encode(WEIGHT)
    scale = FORMATS[name].scale_part
    damaged = [{part: x for part, x in parts.items() if part != scale}]
    if min(parts[scale].shape) > 1:
        damaged.append(parts | {scale: parts[scale].T})
    for weights in map(holding, damaged):
        if weights.format(MATRIX):
            with pytest.raises(InputError, match="scale"):
                weights.read(MATRIX)
        else:  # bare codes, which accounting refuses as not floats
            assert weights.source.headers[MATRIX].dtype in ("U8", "I8", "U32")


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({QUANTISATION: {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({QUANTISATION: {"load_in_4bit": True}}, "no quant_method"),
        ({QUANTISATION: {"quant_method": "awq", "version": "gemv"}}, "gemv"),
        ({QUANTISATION: {"quant_method": "gptq", "checkpoint_format": "marlin"}}, "marlin"),
        ({QUANTISATION: {"quant_method": "fp8", "fmt": "e5m2"}}, "e5m2"),
        ({QUANTISATION: {"quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ({f"{GROUP}format": "marlin-24"}, "marlin-24"),
        ({f"{QUANTISATION}.transform_config": {"a": 1}}, "transform"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name_only_when_it_is_needed(
    copied, recorded, changes, name
):
    folder, source = copied("kimi-k2.5"), recorded("kimi-k2.5")
    edit_json(folder / "config.json", changes)
    with editing_tensors(folder) as tensors:
        tensors[f"{EXPERT}weight.absmax"] = torch.ones(3)
    assert read_config(folder) == source.config
    tower = kimi_ref.load(folder, only="vision").vision_tower
    assert torch.equal(tower.patch_embed.proj.weight, source.vision_tower.patch_embed.proj.weight)
    found = inspect_checkpoint(folder)
    assert found.verdict == "inconclusive" and name in str(found)
    with pytest.raises(InputError, match=f"{name}.* not supported"):
        kimi_ref.load(folder)
    ids = torch.tensor([[1, 2]])
    with pytest.raises(InputError, match=f"{name}.* not supported"):
        kimi_ref.diff(source, kimi_ref.trace(source, input_ids=ids), weights=folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{GROUP}weights.group_size": 16}, "misshapen tensor .*weight_scale"),
        ({f"{GROUP}weights.num_bits": 8}, "misshapen tensor .*weight_packed"),
        ({f"{GROUP}weights.symmetric": False}, "missing tensor .*weight_zero_point"),
        ({f"{GROUP}weights.actorder": "group"}, "missing tensor .*weight_g_idx"),
    ],
)
def test_tensors_are_held_to_the_sizes_that_their_config_states(copied, changes, words):
    folder = copied("kimi-k2.5")
    edit_json(folder / "config.json", changes)
    with pytest.raises(InputError, match=words):
        kimi_ref.load(folder)


def requantised(folder, model, name, chosen):
    """Stores the matrices whose names hold any of `chosen` in another format."""
    weights = model.origin.weights
    with editing_tensors(folder) as tensors:
        for module in {key.rpartition(".")[0] for key in tensors if "_proj" in key}:
            if any(mark in module for mark in chosen):
                for key in [key for key in tensors if key.startswith(f"{module}.")]:
                    del tensors[key]
                parts = FORMATS[name].encode(weights.read(f"{module}.weight"))
                tensors |= {f"{module}.{part}": x for part, x in parts.items()}
                tensors[f"{module}.input_scale"] = torch.tensor(0.5)


@pytest.mark.parametrize(
    ("chosen", "declared"),
    [
        ([".experts."], "fp4-expert-activations"),
        ([".experts.", "shared_experts.up"], "fp4-activations"),
    ],
)
def test_modelopts_own_file_is_read_beside_a_stale_config(copied, recorded, chosen, declared):
    folder, source = copied("kimi-k2.5"), recorded("kimi-k2.5")
    requantised(folder, source, "nvfp4", chosen)
    stated = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(stated), encoding="utf-8-sig")
    for weights in open_source(folder).weights, open_foreign(folder, source.config, Part())[0]:
        assert weights.format(f"{EXPERT}weight").name == "NVFP4"
        assert weights.declarations() == (declared, "fp8-kv-cache")
    assert declared in str(inspect_checkpoint(folder))
    assert source.origin.weights.declarations() == ()


def test_a_scale_on_a_layers_input_is_not_passed_over(copied):
    folder = copied("kimi-k2.5")
    with editing_tensors(folder) as tensors:
        tensors[f"{EXPERT}pre_quant_scale"] = torch.ones(32)
    with pytest.raises(InputError, match=r"pre_quant_scale.* not supported"):
        kimi_ref.load(folder)


@pytest.mark.parametrize("counted", [True, False])
def test_cache_scales_and_a_drafters_layer_are_accounted_for(copied, recorded, counted):
    folder, source = copied("kimi-k2.5"), recorded("kimi-k2.5")
    last = source.config.text.layers
    edit_json(folder / "config.json", {"text_config.num_nextn_predict_layers": int(counted)})
    with editing_tensors(folder) as tensors:
        for name in ("0.self_attn.k_scale", "0.self_attn.v_proj.v_scale", f"{last}.enorm.weight"):
            tensors[LAYER + name] = torch.tensor(1.0)
        tensors[f"{LAYER}0.mlp.up_proj.weight_shape"] = torch.tensor([1, 1])
        if not counted:
            tensors[f"{LAYER}{last}.eh_proj.weight"] = torch.ones(2, 2)
    assert_same_model(kimi_ref.load(folder), source)
    with editing_tensors(folder) as tensors:
        tensors[f"{LAYER}{last + 1}.enorm.weight"] = torch.ones(2)
    with pytest.raises(InputError, match=f"unknown tensor {LAYER}{last + 1}"):
        kimi_ref.load(folder)


def test_nvidias_published_configs_open(released, copied, recorded):
    ours = copied("kimi-k2.5")
    requantised(ours, recorded("kimi-k2.5"), "nvfp4", [".experts."])
    folders = sorted(path.parent for path in released.glob("third-party/*/config.json"))
    assert folders
    for folder in folders:
        assert read_config(folder) == kimi_ref.presets.PRESETS["kimi-k2.5"].config
        stated = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_json(ours / "config.json", {"quantization_config": stated})
        if (folder / "hf_quant_config.json").exists():
            shutil.copy(folder / "hf_quant_config.json", ours)
            edit_json(ours / "config.json", {"quantization_config": ABSENT})
        assert open_source(ours).weights.declarations() == (
            "fp4-expert-activations",
            "fp8-kv-cache",
        )
