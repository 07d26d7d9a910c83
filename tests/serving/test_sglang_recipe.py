"""SGLang's server and dumper, with the commands that docs/dumps.md prints."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import kimi_ref
from kimi_ref.cli import main
from kimi_ref.parity.dumps import open_dump
from tests.serving.servers import free_port, running

pytestmark = pytest.mark.parity

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 900


def printed_commands(port):
    section = re.search(r"(?s)\n## SGLang\n.*?\n## ", (ROOT / "docs/dumps.md").read_text())[0]
    section = section.replace("\\\n", "").replace("30000", str(port))
    return re.findall(r"(?m)^\$ (.*)", section)


def server(commands, python):
    launcher = shlex.join([str(python), str(Path(__file__).with_name("sglang_on_cpu.py"))])
    script = "\n".join([f'python() {{ exec {launcher} "$@"; }}', *commands])
    return running(["bash", "-c", script], "ready to roll")


def run_recipe(python, release, *cuts, flags=""):
    """Returns the exit status of its `diff`."""
    assert main(["synth", f"{release}-small", "CHECKPOINT", "--decoded", *cuts]) == 0
    port = free_port()
    *start, request, diff = printed_commands(port)
    with server([*start[:-1], f"{start[-1]} {flags}"], python):
        direct = os.environ | {"no_proxy": "127.0.0.1"}
        for command in (f"curl --fail http://127.0.0.1:{port}/health", request):
            subprocess.run(shlex.split(command), env=direct, check=True, timeout=TIME_LIMIT)
    return main(shlex.split(diff)[1:])


def passed(report):
    assert report.verdict == "pass", str(report)
    return {tap.tap.removeprefix("language_model.") for tap in report.taps if tap.status == "pass"}


def test_the_recipe_dumps_a_batch_that_passes(engines_python, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_recipe(engines_python, "kimi-k2", "--layers=2") == 0
    assert capsys.readouterr().out.count("Set aside") <= 2  # a count, and not every name
    dump = open_dump("dumps")
    assert dump["request_ids"].unique().tolist() == [0, 1]  # none from a warm-up or /health
    judged = passed(kimi_ref.diff(kimi_ref.load("CHECKPOINT"), dump))
    assert {"model.layers.0.self_attn", "model.layers.1.mlp", "logits"} <= judged


@pytest.mark.slow
def test_k3_gets_its_own_map(engines_python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cuts = "--layers=4", "--vision-layers=1"
    assert run_recipe(engines_python, "kimi-k3", *cuts, flags="--language-model-only") == 0
    judged = passed(kimi_ref.diff(kimi_ref.load("CHECKPOINT"), "dumps"))
    assert {f"model.layers.{n}{part}" for n in (1, 2, 3) for part in ("", ".self_attn")} <= judged
