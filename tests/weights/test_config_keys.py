"""Each key of a release's config, removed or changed: sound only if the function is the same."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.presets import RELEASES
from tests.export.small import small_model
from tests.weights.edits import ABSENT, changed, edit_json


def leaves(document, prefix=""):
    for key, value in document.items():
        yield prefix + key, value
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")


def other_value(value):
    if isinstance(value, list):
        return list(map(other_value, value))
    if isinstance(value, bool) or value is None:
        return not value
    return (
        value + 1
        if isinstance(value, int)
        else value * 2 + 1
        if isinstance(value, float)
        else "gelu"
    )


def outputs(folder):
    model = kimi_ref.load(folder)
    inputs = kimi_ref.probing_inputs(model.config)
    del inputs["step_lengths"]
    return model(**inputs).logits


def verdict(model, folder):
    try:
        return kimi_ref.compare(model, folder).verdict
    except InputError:
        return "refused"


@pytest.mark.thorough
@pytest.mark.parametrize("release", RELEASES)
def test_a_config_is_sound_only_if_it_computes_the_same(release, tmp_path):
    kimi_ref.write_checkpoint(small_model(release), tmp_path / "source")
    kimi_ref.write_checkpoint(
        model := kimi_ref.load(tmp_path / "source"), folder := tmp_path / "copy"
    )
    document, expected = json.loads((folder / "config.json").read_text()), outputs(folder)
    verdicts = set()
    for key, value in leaves(document):
        for new in ABSENT, other_value(value):
            (folder / "config.json").write_text(json.dumps(changed(document, {key: new})))
            verdicts.add(found := verdict(model, folder))
            if found == "sound":
                torch.testing.assert_close(outputs(folder), expected, rtol=1e-12, atol=0, msg=key)
    assert verdicts >= {"sound", "suspect"}


@pytest.mark.parametrize(
    ("release", "changes", "key"),
    [
        ("kimi-k2", {"rope_scaling": ABSENT}, "rope_scaling"),
        ("kimi-k2", {"routed_scaling_factor": ABSENT}, "routed_scaling_factor"),
        ("kimi-k2", {"hidden_act": "gelu"}, "hidden_act"),
        ("kimi-k2", None, "model_type"),
        (
            "kimi-k3",
            {"text_config.linear_attn_config.gate_lower_bound": ABSENT},
            "gate_lower_bound",
        ),
        ("kimi-k3", {"text_config.activation_situ_linear_beta": ABSENT}, "situ_linear_beta"),
        ("kimi-linear", {"linear_attn_config.kda_layers": [0]}, "kda_layers"),
        ("kimi-k2.5", {"media_placeholder_token_id": 7}, "media_placeholder_token_id"),
    ],
)
def test_a_setting_that_was_lost_is_named(release, changes, key, tmp_path):
    kimi_ref.write_checkpoint(model := small_model(release), folder := tmp_path / "copy")
    if changes:
        edit_json(folder / "config.json", changes)
    else:
        (folder / "config.json").write_text("{}")
    found = kimi_ref.compare(model, folder)
    assert found.verdict == "suspect" and key in " ".join(found.config_changes), found


def test_another_preprocessor_is_named_and_an_absent_one_is_said(tmp_path):
    kimi_ref.write_checkpoint(model := small_model("kimi-k3"), folder := tmp_path / "copy")
    edit_json(folder / "preprocessor_config.json", {"media_proc_cfg.image_mean": [0.4, 0.5, 0.5]})
    found = kimi_ref.compare(model, folder)
    assert found.verdict == "suspect" and "image_mean" in found.config_changes[0]
    (folder / "preprocessor_config.json").unlink()
    assert "Not compared: the preprocessor" in str(kimi_ref.compare(model, folder)).splitlines()[0]


@pytest.mark.parametrize("maker", ["gptqmodel-fp8", "awq", "compressed-tensors-nvfp4"])
def test_an_unknown_key_of_a_quantisation_config_is_refused_by_name(maker, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "makers" / maker, tmp_path / maker)
    edit_json(folder / "config.json", {"quantization_config.scale_rotation": "hadamard"})
    with pytest.raises(InputError, match="scale_rotation"):
        kimi_ref.load(folder)
