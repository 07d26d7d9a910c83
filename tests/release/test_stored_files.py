"""What a release wrote opens whole, and means what it meant."""

import shutil
import subprocess
import sys
import zipfile
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import kimi_ref
from kimi_ref.backends import Shape
from kimi_ref.export import Manifest, empty_cache
from kimi_ref.parity.dumps import open_dump
from tests.release import pins
from tests.release.pins import each, each_release, each_with

SOURCE = "checkpoints/kimi-k3.1"


def unpack(folder, format, target):
    with zipfile.ZipFile(folder / f"exports/{format}.zip") as archive:
        archive.extractall(target)
    return target


def assert_same_report(pinned):
    status, report = pins.command(*pinned["command"].split())
    assert (status, pins.findings(report)) == (pinned["status"], pins.findings(pinned["report"]))
    assert pins.json_keys(pinned["report"]) - pins.json_keys(report) == set()
    return report


@each("checkpoints.json")
def test_checkpoint(folder, name, pinned, monkeypatch):
    monkeypatch.chdir(folder)
    model = kimi_ref.load(f"checkpoints/{name}")
    assert pins.differences(pinned["config"], pins.plain(model.config)) == []
    assert pins.decoded_digest(model) == pinned["weights"]
    assert pins.some_logits(model) == pytest.approx(pinned["logits"], rel=0, abs=1e-10)
    status, inspection = pins.command("inspect", f"checkpoints/{name}")
    unversioned = {k: v for k, v in pinned["inspection"].items() if k != "format_version"}
    assert status == 0 and pins.differences(unversioned, inspection) == []
    assert inspection["format_version"] >= pinned["inspection"]["format_version"]


@each("reports.json")
def test_dump_gets_the_same_report(folder, name, pinned, monkeypatch):
    monkeypatch.chdir(folder)
    report, old = assert_same_report(pinned), pinned["report"]
    judged = {(tap["name"], tap["tap"]): tap["status"] for tap in report["taps"]}
    for tap in old["taps"]:
        assert judged[tap["name"], tap["tap"]] == tap["status"], tap["name"]
    unread = [
        {name.split()[0] for name in (*r["unrecognised"], *r.get("set_aside", ()))}
        for r in (report, old)
    ]
    assert unread[0] <= unread[1]
    assert {w["name"] for w in old["weights"]} <= {w["name"] for w in report["weights"]}


@each_release
def test_traces_open_with_every_tensor(folder):
    for path in [*folder.glob("dumps/**/*.safetensors"), *folder.glob("failures/*.safetensors")]:
        dump = open_dump(path)
        for name, value in load_file(path).items():
            assert torch.equal(dump[name], value), (path.name, name)


@each_release
def test_every_tap_holds_what_it_held(folder):
    old = load_file(folder / "dumps/every-tap.safetensors")
    inputs = {name: old[name] for name in ("input_ids", "pixel_values", "grid_thws")}
    new = kimi_ref.trace(kimi_ref.load(folder / SOURCE), "all", **inputs)
    for name, value in old.items():
        pair = [value.double(), new[name].double()]
        if ".topk_" in name:  # choices come in any order
            pair = [x.sort().values for x in pair]
        assert pair[0].shape == pair[1].shape, name
        assert (pair[0] - pair[1]).norm() <= 1e-4 * pair[0].norm(), name


@each_release
def test_a_trace_without_metadata_is_version_1(folder, tmp_path):
    save_file(load_file(folder / "dumps/packed.safetensors"), tmp_path / "bare.safetensors")
    assert pins.command("diff", folder / SOURCE, tmp_path / "bare.safetensors")[0] == 0


def _manifest_facts(path):
    releases = pins.read(path)["releases"]
    for entry in releases.values():
        entry["verified"] = isinstance(entry["verified"], str)
        entry["tensors"] = {tensor["name"]: tensor for tensor in entry["tensors"]}
    return releases


@each_release
def test_weights_manifest(folder, tmp_path):
    write = [sys.executable, "-m", "kimi_ref.weights.manifest", tmp_path / "written.json"]
    subprocess.run(write, cwd=Path(kimi_ref.__file__).parents[1], check=True)
    old = folder / "weights_manifest.json"
    for new in (files("kimi_ref") / "weights_manifest.json", tmp_path / "written.json"):
        assert pins.read(new)["format_version"] >= pins.read(old)["format_version"]
        assert pins.differences(_manifest_facts(old), _manifest_facts(new)) == []


@each_release
@pytest.mark.parametrize("format", ["pt2", "onnx", "executorch"])
def test_export_manifest(folder, format, tmp_path):
    old = pins.read(unpack(folder, format, tmp_path) / "kimi_ref_export.json")
    del old["format_version"]
    assert pins.differences(old, Manifest.read(tmp_path).to_dict()) == []
    cache = empty_cache(kimi_ref.load(folder / SOURCE).config.text, 12, torch.float32)
    assert ["inputs_embeds", "cache_position", *cache] == old["graphs"]["decoder"]["inputs"]


@each_release
@pytest.mark.parity
@pytest.mark.parametrize(
    ("format", "backend", "package"),
    [
        ("onnx", "onnx", "onnxruntime"),
        ("onnx", "openvino", "openvino"),
        ("executorch", "executorch", "executorch"),
    ],
)
def test_export_runs_in_its_runtime(folder, format, backend, package, tmp_path):
    if find_spec(package) is None:
        pytest.skip(f"needs {package}")
    model, cases = kimi_ref.load(folder / SOURCE), [Shape(tokens=3, grids=[(1, 2, 4)], steps=[1])]
    result = kimi_ref.check(model, unpack(folder, format, tmp_path), backend=backend, cases=cases)
    assert (result.verdict, result.part) == ("pass", None), str(result)


@each_release
@pytest.mark.parity
def test_a_new_export_has_the_same_inputs_and_outputs(folder, tmp_path):
    old = pins.read(unpack(folder, "pt2", tmp_path / "old") / "kimi_ref_export.json")
    options = ["--format=pt2", "--taps", "--chunk=2", "--max-tokens=12", "--max-patches=32"]
    status, new = pins.command("export", folder / SOURCE, "--out", tmp_path / "new", *options)
    assert status == 0 and pins.json_keys(old) <= pins.json_keys(new)
    assert {Path(file).name for file in new["files"]} >= {f"{name}.pt2" for name in old["graphs"]}
    for name, graph in old["graphs"].items():
        assert new["graphs"][name]["inputs"] == graph["inputs"]
        assert new["graphs"][name]["outputs"][: len(graph["outputs"])] == graph["outputs"]


@each("replays.json")
@pytest.mark.parity
def test_saved_failure_replays(folder, name, pinned, tmp_path, monkeypatch):
    for kept in (SOURCE, "failures"):
        shutil.copytree(folder / kept, tmp_path / kept)
    unpack(folder, "pt2", tmp_path / "export")
    monkeypatch.chdir(tmp_path)
    assert_same_report(pinned)


class Outcomes(dict):
    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            self[report.nodeid.partition("::")[2].partition("[")[0]] = report.outcome


def run_plugin(*options):
    outcomes, plugin = Outcomes(), ["-p", "kimi_ref.pytest_plugin"]
    return pytest.main([*plugin, "-m", "parity", *options], plugins=[outcomes]), outcomes


@pytest.fixture
def port(folder, tmp_path, monkeypatch):
    """A folder for `--kimi-artifacts`, with the stored dumps, parity.json and .pt2 export."""
    shutil.copytree(folder / "dumps", tmp_path / "port")
    shutil.copytree(folder / SOURCE, tmp_path / "port/checkpoint")
    unpack(folder, "pt2", tmp_path / "port/export")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return "--kimi-artifacts=port"


@each_release
def test_the_plugin_judges_dumps_as_parity_json_says(folder, port):
    status, outcomes = run_plugin(port, "-k", "not export")
    expected = {
        name: "passed" if pinned["status"] == 0 else "failed"
        for name, pinned in pins.read(folder / "reports.json").items()
        if name != "wrong-merge"  # left out by parity.json
    }
    assert (status, {Path(name).stem: result for name, result in outcomes.items()}) == (1, expected)
    assert run_plugin(port, "--kimi-failures=failures", "-k", "packed")[0] == 0
    assert run_plugin(port, "-k", "nothing_is_called_this")[0] == 5
    assert run_plugin("--kimi-artifacts=absent")[0] == 4


@each_release
@pytest.mark.parity
def test_the_plugin_judges_a_pt2_export(folder, port):
    assert run_plugin(port, "-k", "export") == (0, {"export": "passed"})


@each_with("kit.zip")
def test_a_kit_with_its_raw_dumps_and_traffic(folder, tmp_path, monkeypatch):
    with zipfile.ZipFile(folder / "kit.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    for pinned in pins.read(folder / "kit.json").values():
        report = assert_same_report(pinned)
        statuses = [
            [(x["name"], x["status"]) for x in r["taps"]] for r in (report, pinned["report"])
        ]
        assert statuses[0] == statuses[1]
    status, found = pins.command("diff", ".")
    verdicts = {name: report["verdict"] for name, report in found["reports"].items()}
    passing = dict.fromkeys(["dumps/raw", "dumps/image", "dumps/traffic.safetensors"], "pass")
    assert (status, verdicts) == (1, passing | {"dumps/decode": "fail"})

    shutil.copytree("probes/one-token/golden", "dumps/one-token")
    assert (
        "copy of the kit's golden"
        in pins.command("diff", "checkpoint", "dumps/one-token")[1]["error"]
    )
    drawn = kimi_ref.probes(kimi_ref.load("checkpoint").config)
    for probe in Path("probes").iterdir():  # a seed keeps its inputs
        stored = load_file(probe / "inputs.safetensors")
        assert all(x.equal(drawn[probe.name][name]) for name, x in stored.items()), probe
