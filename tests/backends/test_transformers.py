import json
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends import Options, Shape, check
from kimi_ref.backends.checking.drawing import shapes
from kimi_ref.backends.transformers import TransformersBackend, to_transformers
from kimi_ref.cli import main
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS
from kimi_ref.parity.run.taps import tap_table
from kimi_ref.presets import get_preset
from kimi_ref.settings import replace_field
from kimi_ref.testing import presets

pytestmark = pytest.mark.parity
releases = pytest.mark.parametrize("release", TransformersBackend.releases)


def changed(preset, **fields):
    config = preset.config
    for path, value in fields.items():
        config = replace_field(config, path.replace("__", "."), value)
    return replace(preset, config=config)


def as_transformers_has_it(preset):
    """Without the mechanisms that it lacks, and the two settings that it reads otherwise."""
    text, vision = preset.config.text, preset.config.vision
    yarn = text.mla.rope and text.mla.rope.yarn
    tail = tuple(range(text.moe_layers[0], text.layers))
    return changed(
        preset,
        text__moe__scoring="sigmoid",
        text__moe__renormalize=text.moe.renormalize and text.moe.top_k > 1,
        text__moe_layers=text.moe_layers if text.kda else tail,
        text__mla__rope__yarn__mscale=yarn.mscale if yarn and yarn.mscale_all_dim else 1.0,
        text__kda__gate_lower_bound=None,
        text__kda__full_rank_gate=False,
        vision__table_size=vision and vision.table_size[:1] * 2,
    )


@releases
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_each_release_passes_with_every_standard_tap(release, precision):
    model = kimi_ref.load(f"{release}-tiny")
    result = check(model, "transformers", precision=precision, examples=1)
    assert (result.verdict, result.notes) == ("pass", ()), str(result)
    idle = [line.partition(" (")[0] for line in result.idle]
    assert idle == ["long prompts", "packing", "an empty sequence"]
    judged = {tap.tap for report in result.reports for tap in report.taps}
    assert {name for name, tap in tap_table(model.config).items() if tap.standard} <= judged
    assert any(".cache." in name for name in judged)
    assert set(result.report.precision.values()) == {precision}


@releases
@settings(max_examples=settings().max_examples // 2, phases=[Phase.generate])  # `check` shrinks
@given(data=st.data())
def test_drawn_configs_pass(release, data):
    model = kimi_ref.load(data.draw(presets(release).map(as_transformers_has_it)))
    backend = TransformersBackend(
        model,
        options=Options(precision=data.draw(st.sampled_from(["float32", "bfloat16", "float16"]))),
        attn_implementation=data.draw(st.sampled_from(["sdpa", "eager"])),
    )
    result = check(model, backend, cases=[data.draw(shapes(model.config, backend.capabilities))])
    assert result.verdict == "pass", str(result)


def test_clips_before_stills_come_back_in_their_own_order():
    model = kimi_ref.load("kimi-k2.5-tiny")
    grids = [(3, 2, 4), (1, 4, 2), (2, 2, 2), (1, 2, 6)]
    cases = [Shape(tokens=6, grids=grids, batch=2), Shape(tokens=0, grids=grids)]
    assert check(model, "transformers", cases=cases).verdict == "pass"


def test_an_unmasked_pad_token_fails_until_it_is_declared():
    model, cases = kimi_ref.load("kimi-k2.5-tiny"), [Shape(grids=[(1, 2, 2)], stray_pad=True)]
    result = check(model, "transformers", cases=cases)
    assert result.first_failure == "language_model.model.layers.0.input"
    assert check(model, "transformers", cases=cases, correct="pad-embedding").verdict == "pass"


@pytest.mark.parametrize(
    ("fields", "tap"),
    [
        ({"text__moe__top_k": 1}, "model.layers.1.mlp.gate.topk_weight"),
        (
            {"text__mla__rope__yarn__mscale": 0.707, "text__mla__rope__yarn__mscale_all_dim": 0.0},
            "model.layers.0.self_attn.o_proj.input",
        ),
    ],
)
def test_settings_that_it_reads_otherwise_are_found(fields, tap):
    model = kimi_ref.load(changed(get_preset("kimi-k2-tiny"), **fields))
    assert check(model, "transformers", cases=[Shape(tokens=8)], shrink=False).first_failure == tap


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"text__moe__scoring": "softmax"}, "softmax"), ({"vision__table_size": (4, 6)}, "square")],
)
def test_a_config_that_it_would_misread_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        to_transformers(kimi_ref.load(changed(get_preset("kimi-k2.5-tiny"), **fields)))


@releases
def test_synth_writes_a_folder_that_both_sides_load(release, tmp_path):
    import transformers

    folder = str(tmp_path / "checkpoint")
    assert main(["synth", f"{release}-tiny", folder, "--for", "transformers"]) == 0
    model = kimi_ref.load(folder)
    assert model.config == get_preset(f"{release}-tiny").config
    assert transformers.AutoConfig.from_pretrained(folder).get_text_config().vocab_size == 256
    result = check(model, folder, backend="transformers", cases=[Shape(tokens=5)])
    assert result.verdict == "pass"


def test_weights_that_it_would_leave_random_are_refused(tmp_path):
    model = kimi_ref.load("kimi-k2-tiny")
    TransformersBackend.write_checkpoint(model, folder := tmp_path / "checkpoint")
    document = json.loads((folder / "config.json").read_text())
    for change in [{"num_hidden_layers": 4}, {"intermediate_size": 8}, {"model_type": "kimi_k2"}]:
        (folder / "config.json").write_text(json.dumps(document | change))
        with pytest.raises(InputError, match="weights random"):
            check(model, folder, backend="transformers")
    (folder / "model.safetensors").write_bytes(b"\x08")
    with pytest.raises(InputError, match="cannot load it"):
        check(model, folder, backend="transformers")


@releases
def test_a_recording_of_generate_is_judged(release, tmp_path):
    model = kimi_ref.load(f"{release}-tiny")
    network = to_transformers(model, torch.bfloat16)
    grids = [(1, 4, 6)] if model.config.vision else []
    inputs = Shape(tokens=20, grids=grids).inputs(model.config)
    if grids:
        inputs["image_grid_thw"] = inputs.pop("grid_thws")
        inputs["pixel_values"] = inputs["pixel_values"].bfloat16()
    with kimi_ref.record(network, tmp_path / "dump.safetensors") as recorded:
        network.generate(**inputs, max_new_tokens=3, do_sample=False)

    report = kimi_ref.diff(model, tmp_path / "dump.safetensors")
    assert (report.verdict, report.part) == ("pass", None), str(report)
    unknown = recorded.keys() - {tap.tap for tap in report.taps} - INPUTS.keys() - ALIASES.keys()
    assert all(name.endswith("rotary_emb") for name in unknown)
    assert not any(line.startswith("the cache") for line in report.idle)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_its_own_speculative_decoding_passes(precision):
    golden = kimi_ref.load("kimi-k2-tiny")
    port = to_transformers(golden, getattr(torch, precision))
    prompt = torch.tensor([[5, 6, 7, 8, 9, 10] * 3 + [5, 6]])
    with kimi_ref.record(port) as dump:
        port.generate(prompt, max_new_tokens=12, do_sample=False, prompt_lookup_num_tokens=4)
    report = kimi_ref.diff(golden, dump)
    assert "previous_rows" in dump and not any("draft" in line for line in report.idle)
    assert report.verdict == "pass" and report.part is None
