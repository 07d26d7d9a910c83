"""Our exports, in the real runtimes."""

import os
import shutil
import subprocess
import sys

import pytest

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends import Shape, check
from kimi_ref.cli import main
from kimi_ref.export import export
from kimi_ref.export.toolchains import toolchain
from kimi_ref.parity.mistakes import plant
from kimi_ref.presets import RELEASES
from tests.export.small import assert_passes, needs, small_model

pytestmark = pytest.mark.parity

RUNTIMES = {"pt2": ["pt2"], "onnx": ["onnx", "openvino"], "executorch": ["executorch"]}
PAIRS = [(format, runtime) for format, runtimes in RUNTIMES.items() for runtime in runtimes]


@pytest.mark.parametrize(("format", "runtime"), PAIRS)
def test_an_export_passes_on_drawn_shapes(k31, k31_export, format, runtime):
    needs(format, runtime)
    result = check(k31, k31_export(format), backend=runtime, examples=4)
    assert_passes(result)
    shapes = [run.shape for run in result.runs]
    assert any(frames > 1 for shape in shapes for frames, _, _ in shape.grids)
    assert max(shape.length(k31.config) for shape in shapes) == 150
    standard = kimi_ref.trace(k31, **shapes[1].inputs(k31.config)).keys() - shapes[1].inputs(
        k31.config
    )
    assert standard <= {tap.name for tap in result.runs[1].report.taps}


@pytest.mark.slow
@pytest.mark.parametrize("format", RUNTIMES)
@pytest.mark.parametrize("release", RELEASES)
def test_every_release_passes_in_every_runtime(release, format, tmp_path):
    needs(*RUNTIMES[format])
    source, out = f"{release}-tiny", tmp_path / "export"
    assert main(["export", source, f"--format={format}", f"--out={out}"]) == 0
    for runtime in RUNTIMES[format]:
        assert_passes(check(kimi_ref.load(source), out, backend=runtime))


@pytest.mark.slow
@pytest.mark.parametrize("format", RUNTIMES)
def test_a_chunk_of_one_token_passes(k31, format, tmp_path):
    needs(*RUNTIMES[format])
    export(k31, tmp_path / "export", format, chunk=1, max_tokens=20, only="text")
    for runtime in RUNTIMES[format]:
        assert_passes(check(k31, tmp_path / "export", backend=runtime, examples=0))


@pytest.mark.parametrize("definitions", [False, True])
def test_attention_across_items_is_exported_from_either_form(definitions, tmp_path):
    needs("onnx")
    model = small_model("kimi-k2.5", attend_across_items=True, definitions=definitions)
    export(model, tmp_path / "export", "onnx", only="vision")
    three_items = Shape(tokens=0, grids=[(1, 2, 2), (2, 2, 4), (1, 4, 2)])
    assert_passes(check(model, tmp_path / "export", cases=[three_items]))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float64", "bfloat16", "float16"])
def test_a_pt2_passes_in_other_precisions(k31, precision):
    result = check(k31, "pt2", precision=precision, examples=0)
    assert_passes(result)
    assert result.report.precision["text"] == precision


@pytest.mark.parametrize("mistake", [None, "kda-beta-dropped"])
def test_a_bfloat16_graph_without_taps_gets_a_verdict(mistake, tmp_path):
    model = kimi_ref.load("kimi-linear-tiny")
    port = plant(model, mistake) if mistake else model
    export(port, tmp_path / "export", "pt2", precision="bfloat16")
    result = check(model, tmp_path / "export", examples=0, shrink=False)
    assert result.verdict == ("fail" if mistake else "pass"), str(result)
    assert not mistake or mistake in result.diagnosis
    few = check(model, tmp_path / "export", cases=[Shape(tokens=3)], shrink=False)
    assert mistake or few.verdict != "fail"


@pytest.mark.parametrize(
    "release", ["kimi-linear", pytest.param("kimi-k3", marks=pytest.mark.slow)]
)
def test_the_decay_stays_exact_over_a_long_prompt(release, tmp_path):
    """With OpenVINO's own softplus this fails; ONNX Runtime's sigmoid takes 0.77 of the budget."""
    needs("onnx", "openvino")
    model = small_model(release)
    export(model, tmp_path / "export", "onnx", only="text", taps=True, chunk=2, max_tokens=1024)
    for runtime in RUNTIMES["onnx"]:
        result = check(model, tmp_path / "export", backend=runtime, cases=[Shape(tokens=1024)])
        assert_passes(result)
        tests = (test for tap in result.report.taps for test in tap.tests)
        assert max(test.share for test in tests if test.test in ("row", "median row")) < 0.5


@pytest.mark.parametrize("graph", ["vision", "embedding", "decoder"])
@pytest.mark.parametrize("format", ["onnx", "executorch"])
def test_one_file_is_judged_alone_anywhere(k31, k31_export, format, graph, tmp_path):
    needs(format)
    (file,) = k31_export(format).glob(f"{graph}.*")
    shape = Shape(tokens=0, grids=[(1, 2, 2)]) if graph == "vision" else Shape(tokens=5)
    assert_passes(check(k31, shutil.copy(file, tmp_path), cases=[shape]))


def test_taps_locate_a_fault_inside_a_graph(tmp_path):
    model = small_model("kimi-k2")
    export(
        plant(model, "mla-softmax-scale", at="model.layers.1"),
        tmp_path / "export",
        taps=True,
        chunk=2,
    )
    result = check(model, tmp_path / "export", cases=[Shape(tokens=9)])
    assert (result.verdict, result.first_failure) == ("fail", "model.layers.1.self_attn")
    assert "mla-softmax-scale" in result.diagnosis


def test_openvino_runs_what_its_converter_makes_of_an_export(k31, k31_export, tmp_path):
    needs("onnx", "openvino")
    with toolchain():
        import openvino

        for file in k31_export("onnx").glob("*.onnx"):
            converted = openvino.convert_model(file)
            openvino.save_model(converted, tmp_path / f"{file.stem}.xml", compress_to_fp16=False)
    assert_passes(check(k31, tmp_path, cases=[Shape(tokens=5, grids=[(2, 2, 4)], steps=[1])]))


def test_the_manuals_decoding_loop_works(request, tmp_path, monkeypatch):
    page = (request.config.rootpath / "docs/export.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(page.split("```python\n")[1].split("```")[0], {})


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "not a graph": lambda data: b"<html>Not found</html>" * 9,
    "a pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("format", "runtime"), PAIRS)
def test_a_corrupt_file_is_named(k31, k31_export, format, runtime, damage, tmp_path):
    needs(format, runtime)
    (file,) = k31_export(format).glob("embedding.*")
    (tmp_path / file.name).write_bytes(DAMAGE[damage](file.read_bytes()))
    with pytest.raises(
        InputError, match=rf"{file.name}: (a Git LFS pointer|{runtime} cannot load)"
    ):
        check(k31, tmp_path / file.name, backend=runtime)


# Stops at the import, so that a runtime with its telemetry on would never be loaded.
WATCH_IMPORT = """
import os, sys, kimi_ref, kimi_ref.backends

def watch(event, args):
    if event == "import" and args[0] in ("onnxruntime", "openvino"):
        print(*map(os.environ.get, sys.argv[2:]), flush=True)
        os._exit(0)

assert not {"onnxruntime", "openvino"} & set(sys.modules)
sys.addaudithook(watch)
kimi_ref.backends.check(kimi_ref.load("kimi-k2-tiny"), "graph.onnx", backend=sys.argv[1])
"""


@pytest.mark.parametrize("runtime", RUNTIMES["onnx"])
def test_telemetry_is_off_before_a_runtime_is_imported(runtime, tmp_path):
    needs(runtime)
    (tmp_path / "graph.onnx").touch()
    switches = ["ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"]
    environment = {name: value for name, value in os.environ.items() if name not in switches}
    command = [sys.executable, "-c", WATCH_IMPORT, runtime, *switches]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment).split() == [b"1", b"1"]
