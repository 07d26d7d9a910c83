import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.export import export
from kimi_ref.pytest_plugin.discovery import discover
from kimi_ref.weights.writing.writer import write_checkpoint
from tests.backends.ports import one_layer

PLUGIN = ["-p", "kimi_ref.pytest_plugin", "-p", "no:cacheprovider"]
IDS = torch.arange(24)[None]


@pytest.fixture
def run_pytest(tmp_path, monkeypatch, capsys):
    """Runs pytest from a folder without tests, and gives its status and output."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return lambda *args: (pytest.main([*PLUGIN, *map(str, args)]), capsys.readouterr())


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "artifacts"
    write_checkpoint(kimi_ref.load(one_layer("kimi-k2")), root / "checkpoint")
    kimi_ref.save_trace(taps_of(root), root / "honest.safetensors")
    return root


def taps_of(root, dtype=torch.float32, **settings):
    return kimi_ref.trace(kimi_ref.load(root / "checkpoint", dtype, **settings), input_ids=IDS)


def test_honest_dumps_and_artifacts_pass_from_a_folder_without_tests(folder, run_pytest, ports):
    (folder / "arrays").mkdir()
    for name, value in taps_of(folder).items():
        np.save(folder / "arrays" / f"{name}.npy", value.numpy())
    (folder / "model.port").touch()
    (folder / "model.engine").touch()
    (folder / "parity.json").write_text('{"*.port": {"examples": 0}}')
    status, output = run_pytest("-m", "parity", "--strict-markers", "--kimi-artifacts=../artifacts")
    assert status == 0
    assert "3 passed" in output.out
    assert "neither dumps nor artifacts: model.engine" in output.out


def test_each_failure_prints_its_report_and_spares_the_others(folder, run_pytest, ports, tmp_path):
    taps = taps_of(folder)
    taps["model.layers.0.mlp"] *= 1.01
    kimi_ref.save_trace(taps, folder / "nested/wrong.safetensors")
    (folder / "truncated.safetensors").write_bytes(b"\x08")
    (folder / "model.short").touch()
    (folder / "model.absent").touch()
    (folder / "parity.json").write_text('{"*.short": {"examples": 0}}')
    status, output = run_pytest(f"--kimi-artifacts={folder}", f"--kimi-failures={tmp_path}/saved")
    assert status == 1
    for expected in [
        "4 failed, 1 passed",
        "FAIL at model.layers.0.mlp",
        "Fails with 4 tokens",
        f"BAD INPUT: {folder}/truncated.safetensors",
        "pip install kimi-ref-absent-runtime",
    ]:
        assert expected in output.out
    assert "Traceback" not in output.out
    assert len(list((tmp_path / "saved").iterdir())) == 1


def test_inconclusive_is_no_pass(tmp_path, recordings, run_pytest):
    (tmp_path / "checkpoint").symlink_to(recordings / "kimi-k3/checkpoint")
    taps = taps_of(tmp_path, torch.bfloat16)
    kimi_ref.save_trace({"input_ids": IDS, "logits": taps["logits"]}, tmp_path / "few.safetensors")
    status, output = run_pytest(f"--kimi-artifacts={tmp_path}")
    assert (status, "INCONCLUSIVE" in output.out) == (1, True)


def test_a_run_that_judged_nothing_is_no_pass_though_other_tests_passed(folder, run_pytest):
    (folder.parent / "elsewhere/test_of_another_project.py").write_text("def test_it(): pass\n")
    arguments = ["--import-mode=importlib", f"--kimi-artifacts={folder}"]
    status, output = run_pytest("-m", "not parity", *arguments)
    assert (status, "1 passed" in output.out, "Nothing was judged" in output.out) == (5, True, True)
    assert run_pytest("--collect-only", *arguments)[0] == 0

    (folder / "honest.safetensors").unlink()
    status, output = run_pytest(*arguments)
    assert (status, "nothing to judge" in output.err) == (4, True)


def test_options_reach_the_dumps_that_their_glob_matches(folder, run_pytest):
    taps = taps_of(folder, latent_eps=0.1)
    taps["scores"] = taps.pop("logits")
    kimi_ref.save_trace(taps, folder / "engine/run.safetensors")
    (folder / "draft.npz").touch()
    (folder / "names.json").write_text('{"scores": "logits"}')
    options = {"engine/*": {"settings": {"latent_eps": 0.1}, "names": "names.json"}, "draft*": None}
    (folder / "parity.json").write_text(json.dumps(options))
    status, output = run_pytest(f"--kimi-artifacts={folder}")
    assert (status, "2 passed" in output.out, "not recognised" in output.out) == (0, True, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"typo*": {}}, "matches no dump"),
        ({"*": {"tolerance": 1}}, "tolerance: no option of the dump"),
        ({"*": {"padded": "yes"}}, "padded: expected"),
        ({"*": 3}, "expected an object"),
        ({"format_version": 2}, "format version 2"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "dump.npz").touch()
    (tmp_path / "parity.json").write_text(json.dumps(options))
    with pytest.raises(InputError, match=message):
        discover(tmp_path)


def test_files_that_belong_together_are_one_test(tmp_path):
    files = """checkpoint/model.safetensors kimi-ref-failures/a.safetensors ._a.onnx
        ours/kimi_ref_export.json ours/vision.onnx ours/decoder.onnx ours/decoder.onnx.data
        emptied/kimi_ref_export.json loose/a.xml loose/a.bin loose/b.pte
        m-00001-of-00002.gguf m-00002-of-00002.gguf mmproj.gguf
        taps/input_ids.pt taps/logits.pt runs/a.pt runs/b.pt"""
    for name in files.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "runs/loop").symlink_to(tmp_path)
    assert {subject.name: subject.kind for subject in discover(tmp_path)} == {
        **dict.fromkeys(["ours", "emptied", "loose/a.xml", "loose/b.pte"], "artifact"),
        "m-00001-of-00002.gguf": "artifact",
        **dict.fromkeys(["taps", "runs/a.pt", "runs/b.pt"], "dump"),
    }


@pytest.mark.parity
def test_the_installed_plugin_judges_a_real_export(folder, tmp_path):
    export(kimi_ref.load(folder / "checkpoint"), folder / "graphs", "pt2", max_tokens=32)
    (tmp_path / "elsewhere").mkdir()
    command = [sys.executable, "-m", "pytest", "-m", "parity", f"--kimi-artifacts={folder}"]
    done = subprocess.run(command, cwd=tmp_path / "elsewhere", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "graphs  PASS: pt2" in done.stdout


def test_the_plugin_costs_other_projects_no_import(tmp_path):
    (tmp_path / "test_light.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    assert 'kimi_ref.pytest_plugin' in sys.modules\n"
        "    assert not {'torch', 'numpy', 'hypothesis'} & set(sys.modules)\n"
    )
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", *PLUGIN]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
