"""`demo`, `run`, `diff` and `taps`, their reports, and what they refuse."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import kimi_ref
from kimi_ref.cli import COMMANDS, main
from kimi_ref.weights.writing.writer import write_checkpoint
from tests.judge.runs import LAYER, ids, model, only, probed


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return call


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_help_and_version_do_not_import_torch():
    program = f"""
import sys, kimi_ref.cli
for words in [["--version"], ["--help"], *([name, "--help"] for name in {list(COMMANDS)})]:
    try:
        kimi_ref.cli.main(words)
    except SystemExit as exit:
        assert exit.code == 0
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith(f"kimi-ref {kimi_ref.__version__}")


def test_demo(cli):
    status, out, _ = cli("demo", "--json")
    reports = strict_json(out)
    assert (status, reports["honest"]["verdict"]) == (0, "pass")
    assert reports["faulty"]["diagnosis"][0] == "mla-scale-without-rope-dims"


def test_each_verdict_has_its_status_and_leads_the_report(cli):
    run = ("run", "kimi-linear-tiny", "--precision", "bfloat16")
    for options, expected, first in [
        ((), 0, "PASS"),
        (("--plant", "conv-history-lost"), 1, "FAIL at model.layers.0.self_attn"),
        (("--taps", "logits", "--ids", "1,2,3"), 3, "INCONCLUSIVE"),
    ]:
        assert cli(*run, *options)[0] == 0
        status, out, err = cli("diff", "kimi-linear-tiny", "golden.safetensors")
        assert (status, err) == (expected, "") and out.startswith(first)


def test_run_takes_ids_images_and_a_dump_s_inputs(cli):
    Image.new("RGB", (60, 30), "red").save("red.png")
    assert cli("run", "kimi-k3-tiny", "--ids", "1,253,2", "--images", "red.png", "-o", "a")[0] == 0
    assert cli("run", "kimi-k3-tiny", "--inputs", "a", "-o", "b")[0] == 0
    first, second = load_file("a"), load_file("b")
    assert first["logits"].shape == (1, 8, 256) and torch.equal(first["logits"], second["logits"])
    assert cli("run", "kimi-k3-tiny", "--inputs", "a", "--layers", "3", "-o", "c")[0] == 0
    assert torch.equal(load_file("c")[LAYER(3)], first[LAYER(3)])
    assert cli("diff", "kimi-k3-tiny", "c", "--layers", "3")[0] == 0
    assert "overwritten" in cli("run", "kimi-k3-tiny", "--inputs", "a", "-o", "./a")[2]


def test_images_are_judged_before_the_model(cli):
    noise = torch.randint(256, (30, 60, 3), generator=torch.Generator().manual_seed(0))
    Image.fromarray(noise.byte().numpy()).save("noise.png")
    media = kimi_ref.preprocess(["noise.png"], "kimi-k3-tiny")
    for pixels, failure in [
        (media["pixel_values"], None),
        (media["pixel_values"].flip(1), "pixel_values"),
    ]:
        inputs = media | {"pixel_values": pixels}
        for dump in (inputs, kimi_ref.trace(model(), input_ids=torch.tensor([[253]]), **inputs)):
            kimi_ref.save_trace(dump, "dump.safetensors")
            out = cli(
                "diff", "kimi-k3-tiny", "dump.safetensors", "--images", "noise.png", "--json"
            )[1]
            assert strict_json(out)["first_failure"] == failure


def test_a_converter_s_bug_fails_although_the_arithmetic_is_right(cli, tmp_path):
    port = kimi_ref.load("kimi-k2-tiny", torch.float32)
    weight = port.decoder.layers[1].self_attn.o_proj.weight
    for name, change, failure in [
        ("requantised", lambda: weight.copy_((weight * 200).round() / 200), None),
        ("flipped", lambda: weight.copy_(weight.flip(1)), "model.layers.1.self_attn.o_proj.weight"),
    ]:
        change()
        write_checkpoint(port, tmp_path / name, decoded=True)
        kimi_ref.save_trace(kimi_ref.trace(port, input_ids=ids()), "dump.safetensors")
        assert cli("diff", "kimi-k2-tiny", "dump.safetensors", "--no-diagnose")[0] == 1
        report = strict_json(
            cli("diff", "kimi-k2-tiny", "dump.safetensors", "--weights", name, "--json")[1]
        )
        assert report["first_failure"] == failure
        assert {tap["status"] for tap in report["taps"]} == {"pass"}


def test_taps_lists_what_trace_gives(cli):
    listed = strict_json(cli("taps", "kimi-k3.1-tiny", "--json")[1])["taps"]
    traced = probed("kimi-k3.1", taps="all")
    for tap in listed:
        if tap["name"] not in ("inputs_embeds", "top_ids", "top_logprobs", "logprobs"):
            assert len(tap["shape"]) == traced[tap["name"]].ndim, tap
            assert tap["shape"][-1] == traced[tap["name"]].shape[-1], tap


def test_names_from_a_dump_stay_text(cli, tmp_path):
    hostile = '<script>alert(1)</script><img src=x onerror="y"> $\\frac{ \x1b[2J\nPASS'
    dump = probed("kimi-k2")
    dump[hostile] = dump.pop("model.layers.1") * torch.nan
    kimi_ref.save_trace(dump | {hostile + "2": dump["logits"].clone()}, "dump.safetensors")
    (tmp_path / "names.json").write_text(json.dumps({hostile: "model.layers.1"}))
    diff = ("diff", "kimi-k2-tiny", "dump.safetensors", "--names", "names.json")
    status, out, _ = cli(*diff, "--html", "report.html")
    assert status == 1 and "\x1b" not in out and "\nPASS" not in out
    assert strict_json(cli(*diff, "--json")[1])["first_failure"] == hostile

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((tmp_path / "report.html").read_text())
    assert not {"script", "link"} & {tag for tag, _ in tags}
    pictures = [attributes for tag, attributes in tags if tag == "img"]
    assert len(pictures) == 2 and all(p["src"].startswith("data:image/png") for p in pictures)
    assert all(picture.keys() == {"alt", "src"} for picture in pictures)


def _without(*names):
    return lambda dump: {name: value for name, value in dump.items() if name not in names}


def _with(name, change):
    return lambda dump: dump | {name: change(dump[name]).contiguous()}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (only, "nothing to judge"),
        (_without("input_ids"), "input_ids: missing"),
        (_without("pixel_values"), "pixel_values: missing"),
        (_without("grid_thws"), "grid_thws: missing"),
        (_with("input_ids", lambda x: x + 256), "out of range"),
        (_with("input_ids", lambda x: x - 300), "out of range"),
        (_with("input_ids", lambda x: x + 0.5), "whole numbers"),
        (_with("input_ids", lambda x: x[:, :0]), "empty"),
        (_with("input_ids", lambda x: x.clamp(max=9)), "placeholders"),
        (_with("input_ids", lambda x: torch.zeros(1, 2**22 + 1, dtype=torch.uint8)), "limit"),
        (_with("grid_thws", lambda x: x[:2]), "grid_thws calls for"),
        (_with("grid_thws", lambda x: x * 2**20), "grid_thws"),
        (_with("pixel_values", lambda x: x * torch.nan), "NaN"),
        (_with("attention_mask", lambda x: x * 0), "placeholders|padding"),
        (_with("attention_mask", lambda x: x[:, 1:]), "attention_mask: expected shape"),
        (_with("step_lengths", lambda x: x + 1), "step_lengths"),
        (_with("logits", lambda x: x[..., 1:]), "logits: expected shape"),
        (_with("logits", lambda x: x[:, -1:]), "logit_positions"),
        (_with("logits", lambda x: x.transpose(0, 1)), "logits: expected shape"),
        (_with("logits", lambda x: x.long()), "logits: expected floats"),
    ],
)
def test_bad_dumps_are_refused_by_file_and_cause(cli, tmp_path, spoil, cause):
    save_file(spoil(probed("kimi-k2.5")), "bad.safetensors")
    status, out, err = cli("diff", "kimi-k2.5-tiny", "bad.safetensors", "--html", "report.html")
    assert (status, out) == (2, "") and "bad.safetensors" in err and "Traceback" not in err
    assert any(words in err for words in cause.split("|")), err
    assert [path.name for path in tmp_path.iterdir()] == ["bad.safetensors"]


@pytest.mark.parametrize(
    "options",
    [
        ("--precision", "int8"),
        ("--precision", "audio=float32"),
        ("--declare", "fp4"),
        ("--layers", "9"),
        ("--shard", "*=rows"),
        ("--set", "eps=1"),
        ("--device", "abacus"),
    ],
)
def test_bad_options_are_refused(cli, options):
    kimi_ref.save_trace(probed("kimi-k2"), "dump.safetensors")
    status, out, _ = cli("diff", "kimi-k2-tiny", "dump.safetensors", "--json", *options)
    assert status == 2 and options[0][2:6] in strict_json(out)["error"]


def test_an_interrupted_run_leaves_no_file(cli, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("kimi_ref.text.decoder.Decoder.finish", interrupt)
    assert cli("run", "kimi-k2-tiny")[0] == 130
    assert not list(tmp_path.iterdir())
