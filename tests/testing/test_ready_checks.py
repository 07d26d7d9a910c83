"""What `kimi-ref kernels` does around the libraries' kernels. None of this needs Triton."""

import json
import re
import sys
import types
from pathlib import Path

import pytest
import torch

from kimi_ref.backends.kernel_checks import LIBRARIES, caches, fla
from kimi_ref.backends.kernel_checks.running import ReadyCheck, pins_for, ready_checks
from kimi_ref.cli import main
from kimi_ref.testing import KernelMismatch, cases, interpret_triton
from tests.testing import honest


def test_the_manual_lists_every_check_and_marks_those_that_fail():
    manual = (Path(__file__).parent / "README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([a-z-]+)` \| [^|]* \|" + r" ([^|]*) \|" * 3 + "$", manual, re.M)
    for column, library in enumerate(LIBRARIES, 1):
        listed = {row[0]: "fails" in row[column] for row in rows if row[column] != "-"}
        assert listed == {name: bool(x.known) for name, x in ready_checks(library).items()}
        for check in ready_checks(library).values():
            cases(check.mechanism, **check.pins)  # refuses a pin that is not drawn


def test_a_pin_leaves_alone_what_a_kernel_cannot_vary():
    checks = ready_checks("vllm", ["kda-prefill", "mla-decode"])
    pins = pins_for(checks, {"tokens": 64, "heads": 128}).values()
    assert [(x["tokens"], x["heads"]) for x in pins] == [(64, 128), (1, 128)]


def test_a_write_to_another_slot_is_seen():
    slots = caches.Slots(states := torch.arange(6.0).view(3, 2))
    assert torch.equal(slots.read(), states)
    slots.pool[0, 1] = 0
    with pytest.raises(KernelMismatch, match="no request owns"):
        slots.read()


def test_a_paged_cache_holds_the_visible_keys_in_order_and_nan_elsewhere():
    keys, visible = (
        torch.arange(10.0).view(2, 5, 1),
        torch.tensor([[0, 1, 1, 0, 1], [1, 0, 0, 0, 0]]),
    )
    cache, table, lengths = caches.paged(keys, visible.bool(), page_size=2)
    assert cache[table].flatten(1).nan_to_num(-1).tolist() == [[1, 2, 4, -1], [5, -1, -1, -1]]
    assert (lengths.tolist(), int(cache.isfinite().sum())) == ([3, 1], 4)


def absent(*args):
    import a_kernel_that_moved  # noqa: F401


@pytest.mark.parametrize(
    ("names", "status"), [(["right"], 0), (["right", "moved"], 3), (["moved", "wrong"], 1)]
)
def test_the_worst_outcome_decides(names, status, monkeypatch, capsys):
    kernels = {"right": honest.l2_norm, "wrong": lambda x, eps: x, "moved": absent}
    monkeypatch.setattr(fla, "CHECKS", {n: ReadyCheck("l2_norm", x) for n, x in kernels.items()})
    monkeypatch.setattr("kimi_ref.backends.kernel_checks.running.prepare", lambda *args: None)
    options = ["--device=cpu", "--examples=2", "--pin=key_dim=[5]", "--no-shrink", "--json"]
    assert main(["kernels", "fla", *names, *options]) == status
    for name, outcome in json.loads(capsys.readouterr().out)["checks"].items():
        expected = {"right": ("pass", 2), "wrong": ("fail", 1), "moved": ("inconclusive", 0)}[name]
        assert (outcome["verdict"], outcome["cases"]) == expected
        assert name != "wrong" or outcome["case"]["key_dim"] == 5


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("vllm kda", "kda: no such check; vllm has kda-prefill, "),
        ("vllm experts --pin key_dim=8", "key_dim: none of these checks draws it"),
        ("vllm kda-decode --pin tokens=8", "tokens: none of these checks draws it"),
        ("sglang --backward", "have no gradients"),
        ("vllm", "vllm: is not installed"),
    ],
)
def test_bad_input_is_refused_by_name(words, text, monkeypatch, capsys):
    monkeypatch.setattr("kimi_ref.backends.kernel_checks.running.find_spec", lambda name: None)
    assert main(["kernels", *words.split()]) == 2
    assert text in capsys.readouterr().err


def test_interpreting_is_refused_once_triton_is_set_to_compile(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.language.standard", types.SimpleNamespace(zeros=print))
    with pytest.raises(RuntimeError, match="already imported"):
        interpret_triton()
