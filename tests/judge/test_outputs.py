"""No output harms an input, and a run that is cut short leaves nothing that could pass."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.cli import main
from kimi_ref.parity.dumps.raw import C_HEADER, write_raw
from tests.backends.ports import one_layer
from tests.judge.runs import ids


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """Leaves `checkpoint`, a copy of it as `port`, and `dump.safetensors` in the working folder."""
    monkeypatch.chdir(tmp_path)
    kimi_ref.write_checkpoint(kimi_ref.load(one_layer("kimi-k2")), "checkpoint")
    shutil.copytree("checkpoint", "port")
    model = kimi_ref.load("checkpoint", torch.float32)
    kimi_ref.save_trace(kimi_ref.trace(model, input_ids=ids(8)), "dump.safetensors")
    return model


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "diff checkpoint dump.safetensors --html checkpoint/model.safetensors",
        "diff checkpoint dump.safetensors --html checkpoint/config.json",
        "diff checkpoint dump.safetensors --html link.html",
        "diff checkpoint dump.safetensors --html dump.safetensors",
        "diff checkpoint dump.safetensors --weights port --html port/model.safetensors",
        "diff checkpoint dump.safetensors --html port/model.safetensors",
        "compare checkpoint port --html port/tokenizer.json",
        "run checkpoint --out port/model.safetensors",
        "run checkpoint --inputs dump.safetensors --out dump.safetensors",
        "synth kimi-k2-tiny checkpoint",
        "kit kimi-k2-tiny port",
    ],
)
def test_no_command_writes_over_an_input_or_a_checkpoint(words):
    Path("link.html").symlink_to("checkpoint/model.safetensors")
    before = contents()
    assert main(words.split()) == 2
    assert contents() == before


def test_no_function_writes_over_a_checkpoint(model):
    with pytest.raises(InputError, match="belongs to a checkpoint"):
        kimi_ref.save_trace({"input_ids": ids()}, "checkpoint/model.safetensors")
    with pytest.raises(InputError, match="belongs to a checkpoint"):
        kimi_ref.record(model, "checkpoint/model.safetensors")
    Path("port/model.safetensors").rename("port/weights.safetensors")
    with pytest.raises(InputError, match="would be read as a shard"):
        kimi_ref.save_trace({"input_ids": ids()}, "port/dump.safetensors")


def test_links_and_pipes_are_written_through():
    run = ["run", "checkpoint", "--ids", "1,2", "--out"]
    Path("link").symlink_to("target")
    assert main([*run, "link"]) == 0 and Path("link").is_symlink()
    os.mkfifo("pipe")
    read = []
    (reader := threading.Thread(target=lambda: read.append(Path("pipe").read_bytes()))).start()
    assert main([*run, "pipe"]) == 0 and Path("pipe").is_fifo()
    reader.join()
    assert read == [Path("target").read_bytes()]


def test_the_working_folder_can_be_written_into(monkeypatch):
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    assert main(["synth", "kimi-k2-tiny", ".", "--layers", "1"]) == 0
    assert kimi_ref.load(".").config.text.layers == 1


def test_sigterm_leaves_nothing_behind():
    Path("out").mkdir()
    command = [sys.executable, "-m", "kimi_ref", "kit", "kimi-k3-small", "out/kit"]
    with subprocess.Popen(command) as process:
        while not any(Path("out").rglob("config.json")) and process.poll() is None:
            time.sleep(0.02)
        process.terminate()
    assert (process.returncode, list(Path("out").iterdir())) == (128 + signal.SIGTERM, [])


def test_running_out_of_memory_is_a_clear_error(monkeypatch, capsys):
    monkeypatch.setattr(
        "kimi_ref.parity.diff.open_dump", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    assert main(["diff", "checkpoint", "dump.safetensors"]) == 4
    assert capsys.readouterr().err.startswith("kimi-ref: ran out of memory")


@pytest.mark.parametrize("caught", [False, True])
def test_a_recording_that_crashes_leaves_no_older_one_to_pass_for_it(model, caught):
    with pytest.raises(InputError), kimi_ref.record(model, "dump.safetensors"):
        cache = model(ids(8)).cache
        try:
            model(ids(1) + 10**6, cache=cache)
        except InputError:
            if not caught:
                raise
    with pytest.raises(InputError, match="did not finish"):
        kimi_ref.diff(model, "dump.safetensors")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_port_in_c_that_crashes_leaves_no_older_dump_to_pass_for_it(model):
    write_raw(kimi_ref.trace(model, input_ids=ids(8)), Path("raw"))
    assert main(["diff", "checkpoint", "raw"]) == 0
    program = 'int main(void) { kimi_dump dump; kimi_dump_open(&dump, "raw"); return 1; }'
    Path("port.c").write_text(f'#include "{C_HEADER}"\n{program}')
    subprocess.run(["cc", "port.c", "-o", "crashes"], check=True)
    assert subprocess.run(["./crashes"]).returncode == 1
    assert main(["diff", "checkpoint", "raw"]) == 2
