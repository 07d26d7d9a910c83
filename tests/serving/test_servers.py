"""vLLM's, SGLang's and llama.cpp's own servers, judged by their replies alone."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import kimi_ref
from kimi_ref.cli import main
from tests.serving.servers import free_port, running

pytestmark = pytest.mark.parity
slow = pytest.mark.slow
HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checked(command, ready, *options):
    port = free_port()
    with running([*command, "--port", port], ready):
        source = kimi_ref.load("checkpoint")
        result = kimi_ref.check(source, f"http://127.0.0.1:{port}", out="saved", **dict(options))
    print(result)
    return result


def vllm(python, *flags):
    assert main(["synth", "kimi-k2-small", "checkpoint", "--decoded"]) == 0
    command = [python, HERE / "vllm_on_cpu.py", "checkpoint", "--dtype", "bfloat16", *flags]
    return checked([*command, "--block-size", 16, "--max-model-len", 512], "startup complete")


def test_vllm_passes_and_so_do_its_saved_replies(engines_python, capsys):
    result = vllm(engines_python, "--enable-prompt-tokens-details")
    assert (result.verdict, result.backend) == ("pass", "vllm")
    assert {"the cache", "the prefix cache", "batching"} <= set(result.report.exercised)
    assert "tokens from the prefix cache: 384" in result.notes[-1]
    capsys.readouterr()
    assert main([*shlex.split(result.runs[0].replay)[1:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["budget_used"] == result.budget_used


@slow
def test_a_fault_in_vllms_decoding_alone_is_found_there(engines_python, checkout):
    checkout("v1/attention/backends/mla/triton_mla.py", "self.scale,", "self.scale * 1.3,")
    report = vllm(engines_python).report
    assert report.verdict == "fail"
    assert "wrong in the decode steps; not in the prefill" in report.pattern


def sglang(python, release, *cuts):
    assert main(["synth", f"{release}-small", "checkpoint", *cuts]) == 0
    command = [python, HERE / "sglang_on_cpu.py", "-m", "sglang.launch_server"]
    flags = "--model-path checkpoint --host 127.0.0.1 --dtype bfloat16 --skip-tokenizer-init"
    flags += " --disable-overlap-schedule --skip-server-warmup --max-total-tokens 2048"
    return checked([*command, *flags.split()], "ready to roll")


@slow
def test_sglang_passes(engines_python):
    result = sglang(engines_python, "kimi-k2", "--decoded")
    assert (result.verdict, result.backend) == ("pass", "sglang")
    assert "the prefix cache" in result.report.exercised


@slow
def test_sglangs_lost_routed_scale_is_named(engines_python):
    result = sglang(engines_python, "kimi-linear")
    assert (result.verdict, result.diagnosis[:1]) == ("fail", ["routed-scale-dropped"])


def program(name):
    """conda-forge's llama.cpp has these."""
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def gguf(release):
    assert main(["synth", f"{release}-small", "checkpoint"]) == 0
    assert main(["synth", f"{release}-small", "gguf", "--for", "llamacpp"]) == 0
    return ["--model", "gguf/model.gguf", "--threads", "1", "--offline"]


@slow
@pytest.mark.parametrize(
    ("release", "diagnosis"), [("kimi-linear", []), ("kimi-k2", ["yarn-beta-fast"])]
)
def test_llamacpp_passes_unless_it_ignores_yarns_betas(release, diagnosis):
    command = [program("llama-server"), *gguf(release), "--host", "127.0.0.1", "--ctx-size", 2048]
    result = checked(command, "server is listening", ("precision", "float16"))  # as its cache is
    assert (result.verdict, result.diagnosis[:1]) == ("fail" if diagnosis else "pass", diagnosis)


@slow
def test_llamacpp_reads_our_base_file_and_we_read_its_own():
    command = [program("llama-perplexity"), *gguf("kimi-linear"), "--ctx-size", "128"]
    ids = [str(n * n % 1531) for n in range(256)]
    assert main(["run", "checkpoint", "--ids", *ids, "--context", "128", "-o", "ours.kld"]) == 0
    flags = ["--kl-divergence-base", "ours.kld", "--kl-divergence"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
    assert abs(float(re.search(r"Mean +KLD: +(\S+)", done.stdout + done.stderr)[1])) < 1e-4
    Path("text").write_text(" ".join(f"{n * n:x}" for n in range(600)))
    flags = ["--file", "text", "--chunks", "12", "--kl-divergence-base", "theirs.kld"]
    subprocess.run([*command, *flags], capture_output=True, check=True)
    assert main(["diff", "checkpoint", "theirs.kld", "--precision", "float16"]) == 0
