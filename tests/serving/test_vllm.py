"""Real vLLM, on the -small presets. Each test starts an engine, which takes some 15 seconds."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends import Capabilities, Options, Request, Shape, Traffic, check
from kimi_ref.backends.checking.drawing_traffic import standard_traffic
from kimi_ref.backends.registry import open_backend
from kimi_ref.cli import main

pytestmark = pytest.mark.parity
slow = pytest.mark.slow

VERSION = "0.36.0"  # whose deviations and source lines these tests name
PLAINEST = Traffic()


@pytest.fixture
def synth(tmp_path):
    def write(release, *cuts):
        assert main(["synth", f"{release}-small", str(tmp_path / "checkpoint"), *cuts]) == 0
        return tmp_path / "checkpoint"

    return write


@pytest.mark.parametrize(
    ("release", "ranks", "page"),
    [
        ("kimi-k2.5", 1, 32),
        ("kimi-k3", 1, None),
        pytest.param("kimi-vl", 1, None, marks=slow),
        pytest.param("kimi-k2", 1, 64, marks=slow),
        pytest.param("kimi-linear", 1, None, marks=slow),
        *(pytest.param(name, 2, None, marks=slow) for name in ("kimi-k2.5", "kimi-k3")),
    ],
)
def test_an_honest_engine_passes_under_real_traffic(release, ranks, page, engines_python):
    model = kimi_ref.load(f"{release}-small")
    options = {"precision": "bfloat16", "correct": "all", "examples": 0, "ranks": ranks}
    result = check(model, "vllm", python=engines_python, page_size=page, **options)
    assert (result.verdict, result.part) == ("pass", None), str(result)
    counts = {
        what: int(n.replace(",", ""))
        for what, n in re.findall(r"(\w+): ([\d,]+)", result.notes[-1])
    }
    assert counts["cache"] >= 64 + (528 // ranks if model.config.text.kda else 0)
    assert counts["rejected"] == 4
    assert min(counts["evictions"], counts["preemptions"]) > 0
    judged = {tap.tap for report in result.reports for tap in report.taps if tap.status == "pass"}
    assert "logits" in judged
    assert sum(tap.endswith(".self_attn") for tap in judged) == model.config.text.layers
    assert ("vision_tower.encoder.blocks.2" in judged) == bool(model.config.vision)
    assert {"_moe_C.moe_sum: torch", "RMSNorm: vLLM's torch form"} <= {*result.stand_ins}


@slow
@pytest.mark.parametrize(("release", "dtype"), [("kimi-k2.5", "bfloat16"), ("kimi-k3", "float32")])
def test_drawn_traffic_raises_no_false_alarm(release, dtype, engines_python):
    model = kimi_ref.load(f"{release}-small")
    result = check(model, "vllm", python=engines_python, correct="all", precision=dtype)
    assert result.verdict == "pass", str(result)


@slow
def test_images_may_be_encoded_out_of_turn_and_beside_drafts(synth, engines_python, monkeypatch):
    # The recording says whose each picture is, so it needs no putting in order.
    monkeypatch.setattr("kimi_ref.backends.serving.backend.in_request_order", lambda _, x: x)
    model = kimi_ref.load(synth("kimi-k3", "--layers=4", "--vision-layers=1"))
    # The first prompt is split where its state is cached, and so before its image.
    late, early = Request(shared=16, tokens=2, grids=[(1, 2, 2)]), Request(grids=[(2, 2, 4)])
    quoting = Request(tokens=6, grids=[(1, 4, 4)], steps=3)
    cases = [Traffic(requests=[late, early]), Traffic(requests=[quoting], drafts=4, kept=1)]
    result = check(model, "vllm", python=engines_python, correct="all", cases=cases, shrink=False)
    assert result.verdict == "pass", str(result)


@slow
def test_the_manual_s_traffic_passes(engines_python, monkeypatch):
    monkeypatch.chdir(root := Path(__file__).parents[2])
    example = re.search(r"(?s)```python\n(.*?)```", (root / "docs/backends.md").read_text())[1]
    exec(example, found := {})
    assert found["result"].verdict == "pass"
    assert "from the prefix cache: 96" in found["result"].notes[-1]


def test_the_latent_eps_is_found_untold(synth, engines_python):
    model = kimi_ref.load(synth("kimi-k2.5", "--layers=1", "--vision-layers=1"))
    result = check(model, "vllm", python=engines_python, examples=0)
    assert result.version == VERSION
    assert result.first_failure == "language_model.model.layers.0.self_attn.q_a_layernorm"
    assert [run.shape for run in result.failures] == [PLAINEST]
    assert result.diagnosis == ["mla-latent-eps"], str(result)


@slow
def test_the_latent_eps_is_found_in_a_fused_kernel(engines_python):
    result = check(kimi_ref.load("kimi-k3-small"), "vllm", python=engines_python, cases=[PLAINEST])
    assert result.first_failure == "language_model.model.layers.3.self_attn"
    assert result.diagnosis == ["mla-latent-eps"], str(result)


@slow
def test_a_pad_beside_an_image_keeps_its_embedding(synth, engines_python):
    model = kimi_ref.load(synth("kimi-k2.5", "--layers=1", "--vision-layers=1"))
    cases = [Shape(grids=((1, 2, 2),), stray_pad=True)]
    options = {"python": engines_python, "cases": cases, "shrink": False}
    assert check(model, "vllm", correct="latent-eps", **options).verdict == "fail"
    assert check(model, "vllm", correct="all", **options).verdict == "pass"


def test_bugs_in_rolling_back_and_in_the_prefix_cache_are_located(checkout, synth, engines_python):
    checkout(  # row 36: the convolution resumes from the wrong place in its history
        "model_executor/layers/mamba/ops/causal_conv1d.py",
        "tl.load(num_accepted_tokens_ptr + idx_seq).to(tl.int64) - 1\n",
        "tl.load(num_accepted_tokens_ptr + idx_seq).to(tl.int64) * 0\n",
    )
    checkout(  # row 37: a request that takes a prefix starts from a block that was never filled
        "v1/core/single_type_kv_cache_manager.py",
        "self._apply_cow(request_id, block_idx, source_block, cow_block)\n                    ret",
        "self._apply_cow(request_id, block_idx, source_block, cow_block)\n"
        "                    self._pending_cow_copies[-1] = (source_block, source_block)\n"
        "                    source_block.ref_cnt += 1; cow_block.ref_cnt -= 1\n"
        "                    ret",
    )
    model = kimi_ref.load(synth("kimi-linear", "--layers=4", "--experts=4"))
    options = {"precision": "bfloat16", "correct": "all", "examples": 0, "shrink": False}
    cases = standard_traffic(model.config, Capabilities(drafts=True, prefix_block=16))
    mixed, warm, drafts = check(model, "vllm", python=engines_python, cases=cases, **options).runs
    assert mixed.verdict == "pass"
    assert warm.report.first_failure == drafts.report.first_failure == "model.layers.0.self_attn"
    assert warm.report.pattern[0] == (
        "first wrong at request 1, pass 1, position 64, "
        "just after the prefix that it takes from request 0"
    )
    assert drafts.report.pattern[0] == (
        "first wrong at request 0, pass 2, position 15, just after rejected drafts"
    )


def test_a_cache_that_is_lost_at_a_preemption_is_located(checkout, synth, engines_python):
    checkout(  # an evicted block keeps its hash, so its owner resumes from another's tokens
        "v1/core/block_pool.py",
        "if block.block_hash is not None:\n"
        "                        self._maybe_evict_cached_block(block)",
        "block.reset_hash()",
    )
    model = kimi_ref.load(synth("kimi-k2", "--layers=1"))
    both = [Request(tokens=15, steps=5)] * 2
    cases = [Traffic(requests=both), Traffic(requests=both, cramped=True)]
    roomy, cramped = check(model, "vllm", python=engines_python, cases=cases, shrink=False).runs
    assert roomy.verdict == "pass"
    assert cramped.report.first_failure == "model.layers.0.self_attn"
    assert cramped.report.pattern[0].startswith("first wrong at request 1, pass")


def test_an_error_in_an_untested_version_is_no_verdict(
    checkout, synth, engines_python, monkeypatch
):
    checkout("v1/core/sched/scheduler.py", "class Scheduler(", "1 / 0\nclass Scheduler(")
    model = kimi_ref.load(synth("kimi-k2", "--layers=1"))
    monkeypatch.setattr("kimi_ref.backends.vllm.backend.Vllm.tested", "0.1.0")
    with pytest.raises(InputError, match=r"tested with 0\.1\.0.* no verdict.* http://HOST:PORT"):
        check(model, "vllm", python=engines_python, cases=[PLAINEST])


def processes_in(group):
    listed = subprocess.check_output(["ps", "-e", "-o", "pid=,pgid=,stat="], text=True)
    rows = map(str.split, listed.splitlines())
    return [int(pid) for pid, pgid, state in rows if int(pgid) == group and state[0] != "Z"]


def addresses_of(pids):
    """Both ends of each TCP and UDP socket, those of compiled libraries included."""
    held = {os.path.realpath(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    inodes = set(re.findall(r"socket:\[(\d+)\]", " ".join(held)))
    for table in Path("/proc/net").glob("[tu][cd]p*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            ends = [end.split(":") for end in row[1:3]] if row[9] in inodes else []
            for words in (re.findall(".{8}", host) for host, port in ends if int(port, 16)):
                address = ipaddress.ip_address(b"".join(bytes.fromhex(w)[::-1] for w in words))
                yield getattr(address, "ipv4_mapped", None) or address


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_the_engine_stays_on_loopback_and_goes_when_it_dies(ranks, checkout, synth, engines_python):
    checkout(
        "v1/core/sched/scheduler.py",
        "    def add_request(self, request: Request) -> None:\n",
        "    def add_request(self, request: Request) -> None:\n"
        "        if request.num_prompt_tokens == 2: __import__('os')._exit(7)\n",
    )
    model = kimi_ref.load(synth("kimi-k2", "--layers=1"))
    options = Options(python=str(engines_python), ranks=ranks)
    with closing(open_backend("vllm", model, None, options)) as backend:
        assert check(model, backend, cases=[PLAINEST]).verdict == "pass"
        addresses = list(addresses_of(processes_in(group := backend._worker.group)))
        assert addresses and all(address.is_loopback for address in addresses), addresses
        result = check(model, backend, cases=[Traffic(requests=[Request(tokens=2)])], shrink=False)
        assert "the engine died (exit status 7)" in result.failures[0].error
    assert not processes_in(group)


def test_the_plugin_runs_the_engine_on_a_checkpoint(synth, engines_python, tmp_path):
    shutil.copytree(synth("kimi-k2", "--layers=1"), tmp_path / "served")
    options = {"served": {"backend": "vllm", "examples": 0}}
    (tmp_path / "parity.json").write_text(json.dumps(options))
    command = [sys.executable, "-m", "pytest", "-m", "parity", "--kimi-artifacts=."]
    ran = subprocess.run(
        [*command, f"--kimi-python={engines_python}"], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout
    assert "served[vllm]  PASS: vllm" in ran.stdout


def test_k31_is_refused_without_a_gpu(engines_python, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match=r"K3\.1 needs a GPU"):
        check(kimi_ref.load("kimi-k3.1-tiny"), "vllm", python=engines_python)
