"""Two processes on gloo give the report that one gives; a lost one gives none."""

import json
import os
import socket
import subprocess
import sys

import pytest

import kimi_ref
from kimi_ref.parity.mistakes import plant
from tests.judge.runs import LAYER, ids, model


def _dump(folder):
    port = plant(model("kimi-k3", "float32"), "mla-gate-silu")
    kimi_ref.save_trace(kimi_ref.trace(port, input_ids=ids()), folder / "dump.safetensors")
    return ["diff", "kimi-k3-tiny", str(folder / "dump.safetensors"), "--json"]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.thorough
def test_torchrun_gives_the_report_of_one_process(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", _free_port()]
    done = subprocess.run(
        [*torchrun, "-m", "kimi_ref", *_dump(tmp_path)], capture_output=True, text=True, timeout=300
    )
    shared = json.loads(done.stdout)
    alone = kimi_ref.diff(model(), tmp_path / "dump.safetensors").to_dict()
    assert done.returncode == 1 and shared["first_failure"] == f"{LAYER(3)}.self_attn"
    for report in (shared, alone):  # the figures depend, in their last digits, on the thread count
        report["taps"] = [(tap["name"], tap["status"], tap["flips"]) for tap in report["taps"]]
        del report["budget_used"], report["largest_budget"]
    assert shared == alone


def test_a_lost_rank_ends_in_an_error(tmp_path):
    world = os.environ | {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": _free_port(),
    }
    dies = "import os, sys, kimi_ref.cli as c, kimi_ref.parity.judging as j; "
    dies += "j.judge_tap = lambda *_: os._exit(0); c.main(sys.argv[1:])"
    words = _dump(tmp_path)
    with subprocess.Popen([sys.executable, "-c", dies, *words], env=world | {"RANK": "1"}):
        done = subprocess.run(
            [sys.executable, "-m", "kimi_ref", *words],
            env=world | {"RANK": "0"},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 4 and "a rank was lost" in json.loads(done.stdout)["error"]
