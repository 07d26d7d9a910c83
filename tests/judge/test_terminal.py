"""What someone who watches `kimi-ref diff` sees while it diagnoses, and what their Ctrl-C does."""

import json
import os
import pty
import signal
import sys
import termios
import time
from contextlib import contextmanager, redirect_stderr

import pytest
import torch

import kimi_ref
from kimi_ref.cli import main
from kimi_ref.parity import judging
from kimi_ref.parity.arithmetic.declarations import to_fp8
from kimi_ref.parity.diagnosis import search
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.edits import change_input, find
from tests.judge.runs import ids, model

TAP, MISTAKE = "model.layers.1.self_attn", "mla-rope-reversed"


@contextmanager
def terminal():
    """Makes standard error one, and gives a function that returns all that it has shown."""
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 200))
    os.set_blocking(screen, False)
    with (
        os.fdopen(device, "w") as stderr,
        os.fdopen(screen, "rb", 0) as reader,
        redirect_stderr(stderr),
    ):
        seen = bytearray()

        def shown():
            sys.stderr.flush()
            time.sleep(0.05)
            seen.extend(reader.read(2**16) or b"")
            return seen.decode(errors="replace")

        yield shown


@pytest.fixture
def command(tmp_path):
    port = kimi_ref.plant(model("kimi-k2", "float32"), MISTAKE, at="model.layers.1")
    kimi_ref.save_trace(kimi_ref.trace(port, input_ids=ids(8)), tmp_path / "dump.safetensors")
    return ["diff", "kimi-k2-tiny", str(tmp_path / "dump.safetensors"), "--json"]


def once_before(monkeypatch, owner, name, action):
    function = getattr(owner, name)

    def first_call(*args):
        monkeypatch.setattr(owner, name, function)
        action()
        return function(*args)

    monkeypatch.setattr(owner, name, first_call)


def ctrl_c():
    signal.default_int_handler(signal.SIGINT, None)


def test_the_failure_is_shown_before_diagnosis_and_then_its_progress(command, monkeypatch, capsys):
    early = []
    with terminal() as shown:
        once_before(monkeypatch, search._Search, "matches", lambda: early.append(shown()))
        once_before(monkeypatch, search._Search, "attempt", lambda: time.sleep(1.1))
        assert main(command) == 1
        assert f"FAIL at {TAP}: " in early[0] and "against a budget" in early[0]
        assert "diagnosing: " not in early[0] and "diagnosing: " in shown()
    assert json.loads(capsys.readouterr().out)["diagnosis"] == [MISTAKE]


def test_ctrl_c_during_diagnosis_keeps_the_verdict(command, monkeypatch, capsys):
    assert main([*command, "--no-diagnose"]) == 1
    undiagnosed = capsys.readouterr().out
    once_before(monkeypatch, search._Search, "_residual", ctrl_c)
    assert main(command) == 1
    assert capsys.readouterr() == (undiagnosed, "")  # and off a terminal, nothing else is printed
    assert json.loads(undiagnosed)["first_failure"] == TAP


def test_a_second_ctrl_c_quits(command, monkeypatch, capsys):
    def twice():
        once_before(monkeypatch, judging, "judge_tap", ctrl_c)
        ctrl_c()

    once_before(monkeypatch, search._Search, "attempt", twice)
    with terminal() as shown:
        assert main(command) == 130
        assert f"FAIL at {TAP}" in shown() and "Ctrl-C again" in shown()
    assert not capsys.readouterr().out


def test_a_program_s_own_call_is_interrupted_as_ever(command, monkeypatch):
    once_before(monkeypatch, search._Search, "attempt", ctrl_c)
    with terminal() as shown:
        with pytest.raises(KeyboardInterrupt):
            kimi_ref.diff(model("kimi-k2"), command[2])
        assert "FAIL" not in shown()


def test_a_failure_that_the_config_may_explain_is_put_in_doubt(recordings, monkeypatch):
    golden = kimi_ref.load(recordings / "kimi-k2/checkpoint")
    port = copy_of(golden, torch.float32)
    for linear in find(port.decoder, torch.nn.Linear):
        change_input(linear, to_fp8)
    dump = kimi_ref.trace(port, "*.layers.0*", input_ids=ids() % 128)
    once_before(monkeypatch, search._Search, "attempt", ctrl_c)
    with terminal() as shown:
        report = kimi_ref.diff(golden, dump, layers=[0], interactive=True)
        assert "FAIL at" in shown() and "--declare" in shown().partition("FAIL at")[2]
    assert (report.verdict, report.declared) == ("inconclusive", ())
