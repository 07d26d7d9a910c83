"""An engine that hangs or dies is a failed run, leaves nothing behind, and stays on loopback."""

import subprocess
import sys
import time
from dataclasses import asdict
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends import Options, check
from kimi_ref.backends.serving.backend import ServingBackend
from kimi_ref.backends.serving.process import EngineError, WorkerProcess
from kimi_ref.backends.serving.worker import Setup
from tests.backends.ports import one_layer

TOYS = "tests.serving.toy_engines"
SETUP = asdict(Setup("", "float32", True, 1, [], 1))


@pytest.fixture(autouse=True)
def pids(tmp_path, monkeypatch):
    """Where a toy engine writes its own id and its child's."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("PIDS", str(tmp_path / "pids"))
    return tmp_path / "pids"


def running(pids):
    listed = ",".join(pids.read_text().split())
    states = subprocess.run(["ps", "-o", "stat=", "-p", listed], capture_output=True, text=True)
    return [state for state in states.stdout.split() if not state.startswith("Z")]


def all_end(pids):
    deadline = time.monotonic() + 30
    while running(pids) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not running(pids)


def load(worker, toy, time_limit=60):
    return worker.ask("load", time_limit, engine=f"{TOYS}:{toy}", setup=SETUP)


@pytest.mark.parametrize(
    ("toy", "message"),
    [
        ("dies", r"the engine died \(Killed"),
        ("raises", r"KeyError at tests/serving/toy_engines.py:\d+: 'no such kernel'"),
    ],
)
def test_an_engine_that_fails_is_named_and_takes_its_children_along(toy, message, tmp_path, pids):
    with pytest.raises(EngineError, match=message):
        load(WorkerProcess(sys.executable, tmp_path, {}), toy)
    assert all_end(pids)


def test_memory_that_ranks_shared_is_freed(tmp_path, pids):
    with pytest.raises(EngineError) as raised:
        load(WorkerProcess(sys.executable, tmp_path, {}), "shares_memory")
    assert all_end(pids)
    with pytest.raises(FileNotFoundError):
        SharedMemory(str(raised.value).split()[-1])


def test_an_engine_goes_when_check_is_killed_outright(tmp_path, pids):
    program = f"""
import pathlib, sys
from kimi_ref.backends.serving.process import WorkerProcess
worker = WorkerProcess(sys.executable, pathlib.Path({str(tmp_path)!r}), {{}})
print(worker.ask("load", 60, engine="{TOYS}:idles", setup={SETUP}), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        parent.stdout.readline()
        assert len(running(pids)) == 2
        parent.kill()
    assert all_end(pids)


class Hanging(ServingBackend):
    name, packages, engine = "hanging", ("torch",), f"{TOYS}:HangsWhileServing"


def test_an_engine_that_hangs_fails_one_run_and_ends_the_check(pids):
    model = kimi_ref.load(one_layer("kimi-k2"))
    result = check(model, Hanging(model, options=Options(time_limit=2)))
    assert result.verdict == "fail"
    (run,) = result.runs
    assert "stopped after 2 seconds (see --time-limit): waiting for rank 1" in run.error
    assert "nothing was run after the time limit was passed" in result.notes
    assert all_end(pids)


def test_an_engine_may_use_loopback(tmp_path):
    worker = WorkerProcess(sys.executable, tmp_path, {})
    assert load(worker, "talks_to_itself") == {}
    worker.stop()


@pytest.mark.parametrize(
    ("event", "host"), [("socket.bind", ""), ("socket.connect", "192.0.2.1")], ids=str
)
def test_an_engine_may_use_nothing_else(event, host, tmp_path):
    worker = WorkerProcess(sys.executable, tmp_path, {"EVENT": event, "HOST": host})
    with pytest.raises(EngineError, match="kept on loopback"):
        load(worker, "announces")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("vllm", {"python": "no/such/python"}, "is no program"),
        ("vllm", {"python": "true"}, r"died \(exit status 0\); give --python the interpreter"),
        ("vllm", {"ranks": 2}, "2 do not divide the 3 heads"),
        ("vllm", {"precision": "float16"}, "runs in float32, bfloat16"),
        ("vllm", {"time_limit": 0}, "a positive number of seconds"),
        ("pt2", {"ranks": 3}, "are for engines"),
    ],
)
def test_what_cannot_run_is_refused(target, options, message):
    with pytest.raises(InputError, match=message):
        check(kimi_ref.load(one_layer("kimi-k2")), target, **options)
