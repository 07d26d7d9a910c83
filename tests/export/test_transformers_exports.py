"""Graphs from transformers' exporters. `check` is told nothing of their defects."""

from functools import cache

import pytest

from kimi_ref.backends import Shape, check, get_backend
from kimi_ref.backends.registry import installed_version
from kimi_ref.backends.transformers import to_transformers
from kimi_ref.export.toolchains import toolchain
from tests.export.small import assert_passes, needs, small_model

pytestmark = pytest.mark.parity

PINNED = "5.27.1"
TRACED_TOKENS = 12
EXPORTERS = {"pt2": "Dynamo", "onnx": "Onnx", "openvino": "OpenVINO", "executorch": "Executorch"}
model_of = cache(small_model)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def exporter_for(runtime, **options):
    needs("transformers", runtime)
    if installed_version("transformers") != PINNED:
        pytest.skip(f"these are findings about transformers {PINNED}")
    from transformers import exporters

    config = getattr(exporters, f"{EXPORTERS[runtime]}Config")(dynamic=True, **options)
    return getattr(exporters, f"{EXPORTERS[runtime]}Exporter")(), config


def export_tower(runtime, grids, out):
    model = model_of("kimi-k2.5")
    inputs = Shape(tokens=0, grids=grids).inputs(model.config)
    inputs["grid_thw"] = inputs.pop("grid_thws")
    with toolchain():
        exporter, config = exporter_for(runtime)
        tower = to_transformers(model).model.vision_tower
        exporter.export(tower, inputs, config).save_pretrained(out)
    return model


def export_text(release, runtime, out, **options):
    model = model_of(release)
    inputs = Shape(tokens=TRACED_TOKENS).inputs(model.config)
    with toolchain():
        exporter, config = exporter_for(runtime, **options)
        exporter.export_for_generation(to_transformers(model), inputs, config).save_pretrained(out)
    return model


def media_tokens(shape):
    return sum(h * w // 4 for _, h, w in shape.grids)


@pytest.mark.parametrize("runtime", [slow("pt2"), "onnx", "openvino"])
def test_finds_attention_cut_into_equal_segments(runtime, tmp_path):
    traced = [(1, 4, 6)] * 2
    model = export_tower(runtime, traced, tmp_path)
    assert_passes(check(model, tmp_path, cases=[Shape(tokens=0, grids=traced, seed=1)]))
    result = check(model, tmp_path)
    (unequal,) = (run for run in result.runs if run.shape.grids == ((1, 4, 4), (1, 4, 8)))
    assert unequal.verdict == "fail"
    if runtime == "pt2":  # only it keeps the exporter's run-time assertion
        assert "Runtime assertion failed" in unequal.error
    else:
        (silent,) = (run for run in result.failures if run.report and run.report.diagnosis)
        assert silent.report.diagnosis == ["vision-equal-segments"]
        assert sorted(h * w for _, h, w in silent.shape.grids) == [4, 8]


@pytest.mark.parametrize("runtime", ["pt2", "onnx", "openvino"])
def test_finds_the_merged_token_count_baked_in(runtime, tmp_path):
    model = export_tower(runtime, [(1, 4, 6)], tmp_path)
    result = check(model, tmp_path)
    single = [run for run in result.runs if len(run.shape.grids) == 1]
    assert {(media_tokens(run.shape) == 6, run.verdict) for run in single} == {
        (True, "pass"),
        (False, "fail"),
    }
    assert result.failures[0].shape.grids == ((1, 2, 2),)
    assert result.failures[0].malformed == {
        "vision_tower": "expected shape [1, 4, 32], but it is [6, 4, 32]"
    }


@pytest.mark.parametrize("runtime", ["pt2", slow("onnx"), slow("openvino")])
def test_finds_kdas_chunk_count_baked_in(runtime, tmp_path):
    model = export_text("kimi-linear", runtime, tmp_path)
    result = check(model, tmp_path)
    shortest = model.config.text.kda.conv_width  # another defect: no padding of the history
    longest = 63 if runtime == "pt2" else 64  # a .pt2 keeps a guard that the chunk is padded
    assert any(run.shape.tokens > longest for run in result.runs)
    for run in result.runs:
        fits = shortest <= run.shape.tokens <= longest
        assert run.verdict == ("pass" if fits else "fail"), run.label
    edge = check(model, tmp_path, cases=[Shape(tokens=longest + n) for n in (0, 1)], shrink=False)
    assert [run.verdict for run in edge.runs] == ["pass", "fail"]
    (decode,) = tmp_path.glob(f"*decode{get_backend(runtime).suffixes[0]}")
    assert_passes(check(model, decode))


@pytest.mark.parametrize(
    ("runtime", "options"),
    [slow("pt2", {}), slow("onnx", {}), ("openvino", {}), slow("openvino", {"stateful": False})],
    ids=["pt2", "onnx", "openvino", "openvino-stateless"],
)
def test_k25_prefill_head_and_decode_pass(runtime, options, tmp_path):
    model = export_text("kimi-k2.5", runtime, tmp_path, **options)
    result = check(model, tmp_path, examples=3)
    assert_passes(result)
    assert any(run.shape.steps for run in result.runs)


@pytest.mark.slow
def test_graphs_traced_on_a_padded_batch_are_given_batches_padding_and_chunks(tmp_path):
    model = model_of("kimi-k2")
    inputs = Shape(tokens=TRACED_TOKENS, batch=2, padding=3).inputs(model.config)
    with toolchain():
        exporter, config = exporter_for("onnx")
        network = to_transformers(model)
        exported = exporter.export_for_generation(network, inputs, config, multi_token_decode=True)
        exported.save_pretrained(tmp_path)
    result = check(model, tmp_path)
    assert_passes(result)
    assert any(run.shape.padding and run.shape.steps for run in result.runs)
    assert any(step > 1 for run in result.runs for step in run.shape.steps)


@pytest.mark.slow
def test_k25_decode_in_executorch_runs_only_at_its_traced_length(tmp_path):
    model = model_of("kimi-k2.5")
    with toolchain():
        exporter, config = exporter_for("executorch")
        from transformers.exporters.utils import decompose_prefill_decode

        network = to_transformers(model, experts_implementation="batched_mm")
        stages = decompose_prefill_decode(network, Shape(tokens=TRACED_TOKENS).inputs(model.config))
        exporter.export(*stages["decode"], config).save_pretrained(tmp_path)
    result = check(model, tmp_path)
    assert {run.verdict for run in result.runs} == {"pass", "fail"}
    for run in result.runs:
        one_step_on = (
            run.shape.length(model.config) == TRACED_TOKENS + 1 and not run.shape.steps[1:]
        )
        assert (run.verdict == "pass") == one_step_on, run.label
