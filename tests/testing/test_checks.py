"""`check_kernel`, `assert_close` and `cases`, as a kernel's author meets them."""

import inspect
import io
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from tqdm import tqdm

from kimi_ref import InputError
from kimi_ref.config import MoEConfig
from kimi_ref.testing import (
    MECHANISM_NAMES,
    KernelMismatch,
    assert_close,
    cases,
    check_kernel,
    choices,
    golden,
)
from kimi_ref.text.kda import recurrent_kda
from tests.testing import honest

SMALL_KDA = {"tokens": [1, 3], "key_dim": 4, "value_dim": 3, "examples": 4}


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def test_the_printed_line_replays_the_failure():
    def kernel(x, eps):
        return honest.l2_norm(x, eps) * (1 if x.shape[1] < 7 else -1)

    with pytest.raises(KernelMismatch) as found:
        check_kernel(kernel, "l2_norm", dtype=torch.bfloat16)
    assert found.value.case.args[0].shape == (1, 7, 1, 2)
    line = str(found.value).splitlines()[-1].strip()
    with pytest.raises(KernelMismatch) as replayed:
        eval(line, {"check_kernel": check_kernel, "kernel": kernel, "torch": torch})
    assert str(replayed.value) == str(found.value)


def test_pins_hold_and_a_seed_decides_the_rest():
    def run(seed):
        pins = {"key_dim": 128, "tokens": range(3, 6), "layout": ["sliced", "transposed"]}
        return check_kernel(honest.l2_norm, "l2_norm", heads=2, examples=6, seed=seed, **pins)

    assert run(0) == run(0) != run(1)
    for case in run(0):
        x = case.args[0]
        assert (x.shape[3], x.shape[1] in range(3, 6), x.is_contiguous()) == (128, True, False)


@pytest.fixture
def ticking(monkeypatch):
    """Wraps a kernel so that each call takes a second on the search's clock."""
    calls = []
    monkeypatch.setattr("kimi_ref.testing.search.monotonic", lambda: len(calls))
    return lambda kernel: lambda *args: calls.append(None) or kernel(*args)


def test_a_time_limit_stops_the_search_and_says_how_far_it_got(ticking, capsys):
    passed = check_kernel(ticking(honest.l2_norm), "l2_norm", time_limit=2.5)
    said = "l2_norm: 3 cases passed before the time limit stopped the search."
    assert (len(passed), passed.out_of_time, str(passed)) == (3, True, said)
    assert capsys.readouterr().err == said + "\n"
    passed = check_kernel(ticking(honest.l2_norm), "l2_norm", time_limit=2.5, examples=3)
    assert (passed.out_of_time, str(passed)) == (False, "l2_norm: 3 cases passed.")


def test_a_time_limit_in_which_nothing_ran_is_no_pass():
    with pytest.raises(KernelMismatch, match="inconclusive: no case ran"):
        check_kernel(honest.l2_norm, "l2_norm", time_limit=1e-9)


@pytest.mark.parametrize("options", [{"shrink": False}, {"time_limit": 2.5}], ids=str)
def test_a_failure_that_is_not_shrunk_is_still_a_failure(ticking, options):
    seen = []

    def kernel(x, eps):
        seen.append(x.shape)
        return honest.l2_norm(x, eps) + (len(seen) >= 3)

    with pytest.raises(KernelMismatch, match="\nA failing case") as caught:
        check_kernel(ticking(kernel), "l2_norm", **options)
    assert (caught.value.cases_run, len(seen), caught.value.case.args[0].shape) == (3, 3, seen[2])
    assert "Cases run: 3," in caught.value.__notes__[0]


def test_a_terminal_gets_a_progress_bar_and_the_count(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr("kimi_ref.progress.tqdm", lambda *a, **k: tqdm(*a, **k | {"delay": 0}))
    check_kernel(honest.l2_norm, "l2_norm", examples=2)
    assert re.search(r"l2_norm: .* 0/2 .*l2_norm: 2 cases passed", terminal.getvalue(), re.DOTALL)


def test_a_few_cases_are_long_unless_a_pin_forbids_it():
    def lengths(**pins):
        passed = check_kernel(honest.l2_norm, "l2_norm", examples=10, key_dim=2, **pins)
        return sorted(case.choices["tokens"] for case in passed)

    assert lengths()[-2] <= 256 < lengths()[-1]
    assert lengths(tokens=range(1, 257))[-1] <= 256


@pytest.mark.parametrize("mechanism", MECHANISM_NAMES)
def test_the_manual_lists_the_arguments_in_order(mechanism):
    manual = (Path(__file__).parents[2] / "docs/kernels.md").read_text(encoding="utf-8")
    section = manual.partition("\n## Mechanisms\n")[2]
    [listed] = re.findall(rf"^\| `{mechanism}` \| (.*?) \|", section, re.MULTILINE)
    parameters = inspect.signature(golden(mechanism)).parameters.values()
    positional = [p.name for p in parameters if p.kind < p.KEYWORD_ONLY]
    assert re.sub(r" \[.*?\]", "", listed).split(", ") == positional


def test_the_choices_reach_what_broke_real_ports():
    kda = choices("kda")
    assert {1, 15, 16, 17, 63, 64, 65, 128, 129, 257} <= set(kda["tokens"])
    assert {3, 24, 128} <= set(kda["key_dim"])
    assert min(kda["amplitude"]) <= 1e-3
    assert all(True in kda[name] for name in ("repeated_key", "state", "padded", "packed"))
    assert 0.0 in choices("router")["tie_gap"]


@settings(max_examples=4)
@given(cases("kda", dtype=torch.bfloat16, tokens=[2, 17], key_dim=8, amplitude=1.0))
def test_the_strategies_serve_a_hypothesis_test_of_ones_own(case):
    out, state = honest.KERNELS["kda-tokens"](*case.args)
    assert_close((out, state), recurrent_kda, *case.args)
    with pytest.raises(KernelMismatch, match=r"^state\["):
        assert_close((out, -state), "kda", *case.args, chunk_size=8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_assert_close_derives_a_tolerance_for_any_pure_function(dtype):
    x, weight = normal(9, 300, dtype=dtype), normal(20, 300, dtype=dtype)
    split = x[:, :100] @ weight[:, :100].T + x[:, 100:] @ weight[:, 100:].T
    assert_close(split, F.linear, x, weight=weight)
    split[4] *= 1 + 100 * torch.finfo(dtype).eps
    with pytest.raises(KernelMismatch, match="1 of 9 rows") as caught:
        assert_close(split, F.linear, x, weight=weight)
    assert caught.value.row == (4,)


def test_a_massive_channel_does_not_hide_the_others():
    x, weight = normal(4, 160, dtype=torch.bfloat16), torch.ones(160, dtype=torch.bfloat16)
    x[:, 0] = 3000
    out = golden("rms_norm")(x, weight, 1e-6)
    assert_close(out, "rms_norm", x, weight, 1e-6)
    with pytest.raises(KernelMismatch, match="is off by"):
        assert_close(out * (torch.arange(160) == 0), "rms_norm", x, weight, 1e-6)


def test_tf32_passes_only_where_it_is_declared():
    def kernel(x, weight):
        return F.linear(x.half().float(), weight.half().float())  # TF32's ten bits

    args = normal(9, 64), normal(20, 64)
    assert_close(kernel, F.linear, *args, tf32=True)
    with pytest.raises(KernelMismatch):
        assert_close(kernel, F.linear, *args)


def test_float32_results_may_be_rounded_to_the_inputs_precision_but_no_further():
    def kernel(*args):
        chosen, weights = honest.router(*args)
        return chosen, weights.bfloat16()

    pins = {"amplitude": 1e-3, "routed_scale": 2.827, "examples": 5}
    assert check_kernel(kernel, "router", dtype=torch.bfloat16, **pins)
    with pytest.raises(KernelMismatch, match="weights"):
        check_kernel(kernel, "router", dtype=torch.float32, shrink=False, **pins)


def test_a_missing_result_fails_unless_it_is_ignored():
    def kernel(*args):
        return golden("kda")(*args)[0], None

    with pytest.raises(KernelMismatch, match=r"expected the results \(out, state\), got 1"):
        check_kernel(kernel, "kda", shrink=False, **SMALL_KDA)
    assert check_kernel(kernel, "kda", ignore="state", backward=True, **SMALL_KDA)


def test_a_kernel_outside_autograd_fails_backward():
    with pytest.raises(KernelMismatch, match="gradient of x"):
        check_kernel(lambda x, eps: honest.l2_norm(x.detach(), eps), "l2_norm", backward=True)


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda x: x.exp()[:, :1], "out has shape [3, 1], not [3, 4]"),
        (lambda x: x.exp().long(), "out is torch.int64, but should hold floats"),
        (lambda x: x.exp().numpy(), "expected tensors, got ndarray"),
        (lambda x: None, "expected the results (out), got 0"),
        (lambda x: x.exp() / (x != x[1, 2]), "out[1] is not finite"),
        (lambda x: x.exp_(), "the kernel changed its input"),
        (lambda x: x.view(5), "the kernel raised RuntimeError"),
        (lambda x: next(iter([])), "StopIteration: (lambda x: next(iter([]))"),
    ],
)
def test_a_malformed_result_is_a_mismatch_that_says_what_is_wrong(kernel, text):
    with pytest.raises(KernelMismatch, match=re.escape(text)):
        assert_close(kernel, torch.exp, normal(3, 4))


def test_a_write_beside_an_input_is_seen():
    def kernel(x, eps):
        if x.stride(-2) > x.shape[-1]:
            x.as_strided([1], [1], x.shape[-1]).zero_()
        return honest.l2_norm(x, eps)

    with pytest.raises(KernelMismatch, match="memory around it"):
        check_kernel(kernel, "l2_norm")


def test_inputs_on_which_zeros_would_pass_are_inconclusive():
    x = normal(3, 4, dtype=torch.float16) * 1e-4
    with pytest.raises(KernelMismatch, match="inconclusive"):
        assert_close(x * x, torch.square, x)
    with pytest.raises(KernelMismatch, match="inconclusive"):
        check_kernel(honest.situ, "situ", dtype=torch.float16, amplitude=1e-5, examples=3)


def routed(chosen, gap):
    """Four experts that score 0.5, and that only their biases tell apart."""
    config = MoEConfig(experts=4, top_k=2, expert_width=0, shared_experts=0)
    args = torch.zeros(1, 3), normal(4, 3), torch.tensor([0.2, gap, 0.0, -0.2]), config
    assert_close((torch.tensor([chosen]), torch.full((1, 2), 0.5)), "router", *args)


def test_experts_may_come_in_any_order_and_differ_on_a_near_tie():
    routed([1, 0], gap=1e-3)
    routed([0, 2], gap=1e-7)


@pytest.mark.parametrize(
    ("chosen", "text"),
    [([0, 2], "no near-tie"), ([0, 0], "not 2 different"), ([0, 4], "experts of 4")],
)
def test_any_other_choice_of_experts_fails(chosen, text):
    with pytest.raises(KernelMismatch, match=text):
        routed(chosen, gap=1e-4)


def indexed(chosen):
    """One query. Keys 1 and 2 tie for second place, and the best of all is hidden."""
    keys = torch.tensor([3.0, 2.0, 2.0, 1.0, 9.0]).view(1, 5, 1)
    args = torch.ones(1, 1, 1, 1), keys, torch.ones(1, 1, 1), keys.mT < 9, 2
    assert_close(torch.tensor([[chosen]]), "indexer", *args)


def test_keys_may_come_in_any_order_and_differ_on_a_tie():
    indexed([1, 0])
    indexed([0, 2])


@pytest.mark.parametrize(
    ("chosen", "text"),
    [
        ([0, 3], "no near-tie"),
        ([1, 2], "no near-tie"),
        ([0, 4], "not 2 different visible keys"),
        ([0, 0], "not 2 different visible keys"),
        ([0, -1], "not 2 different visible keys"),
        ([0, 5], "with -1, of 5"),
    ],
)
def test_any_other_choice_of_keys_fails(chosen, text):
    with pytest.raises(KernelMismatch, match=text):
        indexed(chosen)


def test_an_indexer_that_leaves_hidden_keys_at_zero_fails():
    with pytest.raises(KernelMismatch, match="chosen"):
        check_kernel(
            lambda *args: honest.indexer(*args, hidden=0), "indexer", tokens=[1, 2, 9], shrink=False
        )


@pytest.mark.parametrize("mechanism", ["kda", "mla", "router", "patch_embed", "mxfp4"])
def test_the_default_device_is_left_alone(mechanism):
    """GPU test suites often set one. On `meta`, any tensor that followed it would raise."""

    def kernel(*args):
        with torch.device("cpu"):
            return golden(mechanism)(*args)

    with torch.device("meta"):
        assert check_kernel(kernel, mechanism, examples=1, seed=2)


@pytest.mark.parametrize(
    ("mechanism", "options", "text"),
    [
        ("kad", {}, "kad: no such mechanism; there are kda, "),
        ("kda", {"head_dim": 4}, "head_dim: not drawn for kda; there are tokens"),
        ("kda", {"tokens": 0}, "tokens: expected an integer from 1 up"),
        ("kda", {"tokens": []}, "tokens: no values"),
        ("kda", {"layout": "strided"}, "layout: expected 'contiguous' or "),
        ("kda", {"dtype": "bfloat16"}, "dtype: expected one of"),
        ("kda", {"device": "gpu"}, "device: 'gpu' cannot be used"),
        ("kda", {"examples": 0}, "examples: expected at least 1"),
        ("kda", {"time_limit": 0}, "time_limit: expected a positive number"),
        ("kda", {"time_limit": float("nan")}, "time_limit: expected a positive number"),
        ("kda", {"ignore": "out"}, "ignore: out is the result that must be judged"),
        ("rope2d", {"rows": 3}, "rows: must be a multiple of 2"),
        ("rope2d", {"head_dim": 6}, "multiple of 4"),
        ("mxfp4", {"columns": 48}, "columns: must be a multiple of 32"),
        ("patch_embed", {"width": 3}, "width: must be a multiple of 2"),
        ("mxfp4", {"backward": True}, "backward: "),
        ("indexer", {"backward": True}, "backward: "),
    ],
)
def test_a_bad_option_is_refused_by_name(mechanism, options, text):
    with pytest.raises(InputError, match=re.escape(text)):
        check_kernel(print, mechanism, **options)


def test_assert_close_refuses_what_it_cannot_judge():
    x = normal(3, 4)
    with pytest.raises(InputError, match="golden: expected a mechanism's name or a function"):
        assert_close(x, x)
    with pytest.raises(InputError, match="needs the kernel itself"):
        assert_close(x.exp(), torch.exp, x, backward=True)
    with pytest.raises(InputError, match="not finite on these inputs"):
        assert_close(x.log(), torch.log, x)
