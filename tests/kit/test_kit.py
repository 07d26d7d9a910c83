"""`kimi-ref kit`, and the folder's verdict once a port's dumps are in it."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import kimi_ref
from kimi_ref.cli import main
from kimi_ref.parity.dumps.inputs import INPUTS
from kimi_ref.parity.dumps.raw import write_raw
from kimi_ref.parity.kit.golden import rounded_to_odd
from kimi_ref.presets import get_preset
from kimi_ref.weights.config.write import config_document

PREFIX = "language_model."
SOURCE = ["kimi-k2.5-tiny", "--layers", "2", "--vision-layers", "1"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written") / "kit"
    assert main(["kit", SOURCE[0], str(folder), *SOURCE[1:]]) == 0
    return folder


@pytest.fixture
def kit(written, tmp_path):
    return Path(shutil.copytree(written, tmp_path / "kit"))


@pytest.fixture
def judge(tmp_path, monkeypatch, capsys):
    """Runs pytest on a kit, and gives its status and all that it printed."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(kit):
        monkeypatch.chdir(kit)
        capsys.readouterr()
        plugin = ["-p", "kimi_ref.pytest_plugin", "-p", "no:cacheprovider"]
        status = pytest.main([*plugin, "-m", "parity", "--kimi-artifacts=."])
        return status, "".join(capsys.readouterr())

    return run


def run_port(kit, probe, dtype=torch.float32):
    inputs = load_file(kit / "probes" / probe / "inputs.safetensors")
    return kimi_ref.trace(kimi_ref.load(kit / "checkpoint", dtype), **inputs)


def without_inputs(taps):
    return {name: value for name, value in taps.items() if name not in INPUTS}


def not_exercised(printed):
    return printed.partition("Not exercised:")[2]


def test_the_index_describes_files_that_hold_the_golden_results(written):
    def read(entry):
        dtype = {"f32": "<f4", "i32": "<i4"}[entry["file"][-3:]]
        return torch.from_numpy(np.fromfile(written / entry["file"], dtype).reshape(entry["shape"]))

    model, index = (
        kimi_ref.load(written / "checkpoint"),
        json.loads((written / "kit.json").read_text()),
    )
    assert list(index["probes"]) == list(kimi_ref.probes(model.config))
    for name, probe in index["probes"].items():
        assert f"| `{name}` |" in (written / "README.md").read_text()
        inputs = {key: read(entry) for key, entry in probe["inputs"].items()}
        exact = kimi_ref.trace(model, "logits", **inputs)["logits"]
        torch.testing.assert_close(
            read(probe["golden"]["logits"]).double(), exact, rtol=2e-7, atol=0
        )
        if files := [[written / file for file in item] for item in probe["pictures"]]:
            made = kimi_ref.preprocess([item if item[1:] else item[0] for item in files], model)
            assert made["pixel_values"].equal(inputs["pixel_values"])
        assert bool(files) == ("pixel_values" in inputs)


def test_rounding_to_odd_keeps_what_is_exact_and_marks_the_rest():
    exact = torch.tensor(
        [0.0, -1.5, 1 + 2**-30, -1 - 2**-30, 1 + 2**-23 + 2**-30], dtype=torch.float64
    )
    assert rounded_to_odd(exact).tolist() == [0, -1.5, 1 + 2**-23, -1 - 2**-23, 1 + 2**-23]


def test_golden_results_never_count_as_dumps(kit, judge):
    status, printed = judge(kit)
    assert status == 4 and "the golden results do not count" in printed

    shutil.copytree(kit / "probes/plain/golden", kit / "dumps/plain")
    taps = run_port(kit, "decode")
    copied = np.fromfile(kit / "probes/decode/golden/logits.f32", "<f4")
    taps["logits"] = torch.from_numpy(copied).double().view_as(taps["logits"])
    kimi_ref.save_trace(taps, kit / "one-copied-tap.safetensors")
    # A port in float64 comes as near to the golden results as any can, and is no copy.
    exact = without_inputs(run_port(kit, "one-token", torch.float64))
    kimi_ref.save_trace(
        {n: x.float() if x.is_floating_point() else x for n, x in exact.items()},
        kit / "dumps/one-token.npz",
    )
    status, printed = judge(kit)
    assert status == 1 and "2 failed, 1 passed" in printed
    assert "logits is a copy of the kit's golden result" in printed


def test_a_dump_of_every_probe_leaves_nothing_unexercised(kit, judge):
    for probe in (kit / "probes").iterdir():
        if not probe.name.endswith("-expanded"):
            write_raw(without_inputs(run_port(kit, probe.name)), kit / "dumps" / probe.name)
    status, printed = judge(kit)
    assert status == 0, printed
    assert "Not exercised: nothing" in printed and "Not wholly judged" not in printed


def test_only_what_a_passing_dump_judged_counts_as_exercised(kit, judge):
    kimi_ref.save_trace(run_port(kit, "batch"), kit / "any-name.safetensors")
    wrong = run_port(kit, "packed")
    kimi_ref.save_trace(wrong | {"logits": wrong["logits"] * 1.1}, kit / "probes/packed/mine.npz")
    taps = run_port(kit, "left-padding")
    norm = f"{PREFIX}model.layers.0.input_layernorm"
    kimi_ref.save_trace({norm: taps[norm]}, kit / "dumps/left-padding.npz")
    # It has the probe's ids, and does not say that it fed them in pieces.
    taps = run_port(kit, "chunked-prefill")
    del taps["step_lengths"]
    kimi_ref.save_trace(taps, kit / "dumps/chunked-prefill.npz")
    status, printed = judge(kit)
    assert status == 1 and "1 failed, 3 passed" in printed
    for probe in ("packed", "left-padding", "chunked-prefill", "image", "clip", "far-positions"):
        assert f"run the probe {probe}\n" in not_exercised(printed)
    assert "batching" not in not_exercised(printed) and "the cache" not in not_exercised(printed)
    assert "Not wholly judged by a passing dump: the tower\n" in printed


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_port_in_c_passes_and_fails_with_a_wrong_eps(kit, judge, tmp_path):
    port, source = tmp_path / "port", Path(__file__).with_name("first_norm.c")
    flags = ["-std=c99", "-Wall", "-Werror", f"-I{kit}"]
    subprocess.run(["cc", *flags, source, "-o", port, "-lm"], check=True)

    for probe in ("plain", "batch"):
        subprocess.run([port, kit, probe, PREFIX, "1e-5"], check=True)
    status, printed = judge(kit)
    assert status == 0 and "2 passed" in printed and "Exercised: nothing" in printed, printed

    subprocess.run([port, kit, "plain", PREFIX, "1e-6"], check=True)
    status, printed = judge(kit)
    assert status == 1 and f"FAIL at {PREFIX}model.layers.0.input_layernorm" in printed


def test_a_checkpoint_keeps_its_weights_and_a_config_gets_some(tmp_path):
    document = config_document(get_preset("kimi-k2-tiny").config)
    document |= {"num_hidden_layers": 1, "max_position_embeddings": 300}
    (tmp_path / "config.json").write_text(json.dumps(document))
    assert main(["kit", str(tmp_path), str(tmp_path / "a"), "--seed", "5"]) == 0
    assert main(["kit", str(tmp_path / "a/checkpoint"), str(tmp_path / "b")]) == 0
    a, b = (tmp_path / name / "checkpoint/model.safetensors" for name in "ab")
    assert a.read_bytes() == b.read_bytes()
    far = load_file(tmp_path / "b/probes/far-positions/inputs.safetensors")
    assert far["position_ids"].max() == 299


def test_a_refused_kit_leaves_nothing_behind(written, tmp_path, capsys):
    (tmp_path / "config.json").write_text("{")
    for arguments, cause in [
        ([tmp_path / "config.json"], "config.json: not valid JSON"),
        ([written / "checkpoint", "--layers", "1"], "only seeded weights are cut"),
        (["kimi-k2-tiny", "--seed", "-1"], "seed: expected"),
        ([tmp_path / "absent"], "neither a checkpoint folder"),
    ]:
        assert main(["kit", str(arguments[0]), str(tmp_path / "kit"), *arguments[1:]]) == 2
        assert cause in capsys.readouterr().err
        assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
