"""`kimi-ref kit`, and the folder's verdict once a port's dumps are in it."""

import json
import shutil
import subprocess
import sys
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
        assert bool(probe["golden"]) != name.startswith(("very-long", "resized"))
        if golden := probe["golden"].get("logits"):
            exact = kimi_ref.trace(model, "logits", **inputs)["logits"]
            torch.testing.assert_close(read(golden).double(), exact, rtol=2e-7, atol=0)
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


@pytest.mark.thorough
def test_a_dump_of_every_probe_leaves_only_traffic_unexercised(kit, judge):
    for probe in (kit / "probes").iterdir():
        if not probe.name.endswith("-expanded"):
            taps = run_port(kit, probe.name)
            own = {"pixel_values": taps["pixel_values"]} if probe.name == "resized" else {}
            write_raw(without_inputs(taps) | own, kit / "dumps" / probe.name)
    status, printed = judge(kit)
    assert status == 0, printed
    assert "run the probe" not in printed and "Not wholly judged" not in printed
    assert not_exercised(printed).count("no probe: record an engine's traffic") == 2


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
    assert status == 1 and "2 failed, 2 passed" in printed
    for probe in ("packed", "left-padding", "chunked-prefill", "image", "clip", "far-positions"):
        assert f"run the probe {probe}\n" in not_exercised(printed)
    assert "batching" not in not_exercised(printed) and "  the cache" not in not_exercised(printed)
    assert "Not wholly judged by a passing dump: the tower\n" in printed


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_port_in_c_passes_and_fails_with_a_wrong_eps(kit, judge, tmp_path):
    port, source = tmp_path / "port", Path(__file__).with_name("first_norm.c")
    flags = ["-std=c99", "-Wall", "-Werror", f"-I{kit}"]
    subprocess.run(["cc", *flags, source, "-o", port, "-lm"], check=True)

    for probe in ("plain", "batch"):
        subprocess.run([port, kit, probe, PREFIX, "1e-5"], check=True)
    assert "no tap answers for an attention or feed-forward branch" in judge(kit)[1]
    (kit / "parity.json").write_text('{"dumps/*": {"partial": true}}')
    status, printed = judge(kit)
    assert status == 0 and "2 passed" in printed and "Exercised: nothing" in printed, printed

    subprocess.run([port, kit, "plain", PREFIX, "1e-6"], check=True)
    status, printed = judge(kit)
    assert status == 1 and f"FAIL at {PREFIX}model.layers.0.input_layernorm" in printed


def wrapped_positions(inputs):
    return inputs | {"position_ids": inputs["position_ids"] % 2**10}


def without_last_token(inputs):
    return {"input_ids": inputs["input_ids"][:, :-1]}


@pytest.mark.parametrize(
    ("probe", "change", "wrong"),
    [
        ("far-positions", wrapped_positions, "position_ids"),
        ("far-positions", lambda x: x | {"position_ids": torch.arange(64)[None]}, "position_ids"),
        (
            "left-padding",
            lambda x: x | {"attention_mask": x["attention_mask"].flip(1)},
            "attention_mask",
        ),
        ("packed", lambda x: x | {"cu_seqlens": x["cu_seqlens"][[0, 1, 3, 4]]}, "cu_seqlens"),
        ("plain", without_last_token, "input_ids"),
        ("plain", lambda x: {"input_ids": x["input_ids"] % 128}, "input_ids"),
        ("image", lambda x: x | {"pixel_values": x["pixel_values"].flip(1)}, "pixel_values"),
        # The same sequences, laid out in a port's own way:
        ("left-padding", lambda x: x | {"position_ids": torch.arange(14)[None]}, None),
        ("plain", lambda x: {"input_ids": x["input_ids"].repeat(2, 2)[:, :90]}, None),
        ("image", lambda x: x | {"pixel_values": x["pixel_values"].bfloat16().float()}, None),
    ],
)
def test_a_probes_dump_is_held_to_the_probes_inputs(kit, probe, change, wrong):
    inputs = change(load_file(kit / "probes" / probe / "inputs.safetensors"))
    taps = kimi_ref.trace(kimi_ref.load(kit / "checkpoint", torch.float32), **inputs)
    kimi_ref.save_trace(taps, file := kit / f"dumps/{probe}.safetensors")
    report = kimi_ref.diff(kimi_ref.load(kit / "checkpoint"), file, diagnose=False)
    assert (report.verdict, report.first_failure) == ("fail" if wrong else "pass", wrong), report
    assert report.probe == probe


def test_a_probe_is_known_by_its_ids_and_in_either_form_of_placeholder(kit, capsys):
    inputs = wrapped_positions(load_file(kit / "probes/far-decode/inputs.safetensors"))
    port, source = kimi_ref.load(kit / "checkpoint", torch.float32), str(kit / "checkpoint")
    kimi_ref.save_trace(kimi_ref.trace(port, **inputs), kit / "dumps/mine.npz")
    assert main(["diff", source, str(kit / "dumps/mine.npz")]) == 1
    assert "of the probe far-decode" in capsys.readouterr().out
    assert main(["diff", source, str(kit / "dumps/mine.npz"), "--as-given"]) == 0
    kimi_ref.save_trace(run_port(kit, "image-expanded"), kit / "dumps/image.npz")
    assert main(["diff", source, str(kit / "dumps/image.npz")]) == 0


def test_diff_lends_a_probes_inputs_beside_the_dumps_own(kit):
    taps = without_inputs(run_port(kit, "plain"))
    last = {"logits": taps["logits"][:, -1:], "logit_positions": torch.tensor([79])}
    write_raw(taps | last, kit / "dumps/plain")
    assert main(["diff", str(kit / "checkpoint"), str(kit / "dumps/plain")]) == 0


def test_everything_among_the_dumps_is_judged_or_fails_by_name(kit, judge, capsys):
    write_raw(without_inputs(run_port(kit, "plain")), kit / "dumps/plain")
    for hidden in (".DS_Store", "._plain.safetensors"):
        (kit / "dumps" / hidden).write_bytes(b"1234")
    assert main(["diff", str(kit)]) == 0
    by_diff = capsys.readouterr().out.replace(str(kit), ".")
    status, printed = judge(kit)
    assert status == 0 and by_diff in printed

    wrong = without_inputs(run_port(kit, "batch"))
    write_raw(wrong | {"logits": -wrong["logits"]}, kit / "dumps/plain/batch")
    strays = ["logits.bin", "plain/layer0.bin", "run.txt", ".cut.npz", "decode"]
    for name in strays[:-1]:
        (kit / "dumps" / name).write_bytes(b"1234")
    (kit / "dumps/decode").mkdir()
    status, printed = judge(kit)
    assert status == 1 and "6 failed, 1 passed" in printed
    assert all(f"::dumps/{name}  BAD INPUT" in printed for name in strays)
    assert main(["diff", str(kit), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["reports"]["dumps/plain/batch"]["verdict"] == "fail"
    shutil.rmtree(kit / "dumps/plain/batch")
    assert main(["diff", str(kit)]) == 2
    assert main(["diff", str(kit), "--declare", "tf32"]) == 2
    assert "options go in its parity.json" in capsys.readouterr().err


def test_the_documented_command_works_in_a_repository_whose_tests_do_not_import(kit, tmp_path):
    kimi_ref.save_trace(run_port(kit, "one-token"), kit / "dumps/one-token.npz")
    (tmp_path / "tests").mkdir()
    (tmp_path / "pytest.ini").write_text("[pytest]\ntestpaths = tests\n")
    for name in ("conftest.py", "tests/test_port.py"):
        (tmp_path / name).write_text("import the_ports_own_engine\n")
    command = [sys.executable, "-m", "pytest", "-m", "parity", "--kimi-artifacts=kit"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr


def test_a_kits_checkpoint_has_an_index(written):
    index = json.loads((written / "checkpoint/model.safetensors.index.json").read_text())
    tensors = load_file(written / "checkpoint/model.safetensors")
    assert index["weight_map"] == dict.fromkeys(tensors, "model.safetensors")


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
