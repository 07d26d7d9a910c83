"""Experts and keys are judged by their margin, whether or not the dump records them."""

import pytest
import torch

import kimi_ref
from benchmarks.detection.engines import wrap
from benchmarks.detection.ports import honest_port
from benchmarks.detection.trials import drawn_inputs, model_of
from kimi_ref.parity.run.copies import copy_of
from tests.judge.runs import LAYER, ids, model, only, probed

GATE = "model.layers.1.mlp.gate"


def _tied(precision, gap):
    """K2 whose third expert, for token 5, beats the fourth by `gap`; and the two."""
    tied = copy_of(model("kimi-k2", precision))
    x = kimi_ref.trace(model("kimi-k2"), f"{GATE}.input", input_ids=ids())[f"{GATE}.input"]
    router = model("kimi-k2").get_submodule(GATE)
    best = (router.score(x[:, 5], router.weight)[0] + router.e_score_correction_bias).topk(4)
    bias = tied.get_submodule(GATE).e_score_correction_bias.clone()
    bias[best.indices[3]] += best.values[2] - best.values[3] - gap
    tied.get_submodule(GATE).e_score_correction_bias = torch.nn.Parameter(bias, False)
    return tied, best.indices


def _choosing_the_runner_up(gap):
    port, best = _tied("float32", gap)

    def choose(right, biased):
        return right(biased).index_put((torch.tensor(5),), best[[0, 1, 3]])

    wrap(port.get_submodule(GATE).choose, choose)
    return _tied("float64", gap)[0], kimi_ref.trace(port, input_ids=ids())


SUBSETS = {
    "recorded": lambda dump: dump,
    "unrecorded": lambda dump: {n: v for n, v in dump.items() if ".topk_" not in n},
    "layers": lambda dump: only(dump, *(f"model.layers.{n}" for n in range(3)), "logits"),
    "logits": lambda dump: only(dump, "logits"),
}


@pytest.mark.parametrize("subset", SUBSETS)
def test_a_flip_within_round_off_is_followed_and_counted(subset):
    golden, dump = _choosing_the_runner_up(5e-7)
    report = kimi_ref.diff(golden, SUBSETS[subset](dump), diagnose=False)
    assert (report.verdict, report.flips) == ("pass", 1), report


@pytest.mark.parametrize("subset", SUBSETS)
def test_a_flip_beyond_round_off_fails(subset):
    golden, dump = _choosing_the_runner_up(1e-3)
    assert kimi_ref.diff(golden, SUBSETS[subset](dump), diagnose=False).verdict == "fail"


@pytest.mark.parametrize("wrong", [lambda row: row[0], lambda row: 10, lambda row: -1])
def test_a_repeated_or_impossible_expert_fails(wrong):
    dump = probed("kimi-k2", "bfloat16")
    row = dump[f"{GATE}.topk_idx"][3]
    row[1] = wrong(row)
    assert kimi_ref.diff(model("kimi-k2"), dump).first_failure == f"{GATE}.topk_idx"


def test_experts_may_come_in_any_order_but_keep_their_weights():
    dump = probed("kimi-k2")
    dump[f"{GATE}.topk_idx"] = dump[f"{GATE}.topk_idx"].flip(1)
    assert kimi_ref.diff(model("kimi-k2"), dump).first_failure == f"{GATE}.topk_weight"
    dump[f"{GATE}.topk_weight"] = dump[f"{GATE}.topk_weight"].flip(1)
    assert kimi_ref.diff(model("kimi-k2"), dump).verdict == "pass"


def test_bfloat16_flips_of_experts_and_keys_pass_unrecorded():
    dump = probed("kimi-k3.1", "bfloat16")
    assert kimi_ref.diff(model("kimi-k3.1"), dump).flips > 0
    report = kimi_ref.diff(model("kimi-k3.1"), SUBSETS["unrecorded"](dump))
    assert report.verdict == "pass" and report.flips > 0, report


def test_a_key_from_the_future_fails():
    dump, tap = probed("kimi-k3.1"), "language_model.model.layers.3.self_attn.indexer.topk_idx"
    dump[tap][0, 40, 0] = 41
    assert kimi_ref.diff(model("kimi-k3.1"), dump, diagnose=False).first_failure == tap


def test_ties_in_two_layers_of_one_token_are_no_proof_of_a_fault():
    """Here the first flip moves the second router's scores, so neither helps when tried alone."""
    golden, port = model_of("kimi-k3.1", 13), model_of("kimi-k3.1", 13, "bfloat16")
    dump = kimi_ref.trace(honest_port(port, "kimi-k3.113"), **drawn_inputs(golden, 13))
    taps = [LAYER(0), f"{LAYER(2)}.input_layernorm", LAYER(2)]
    assert kimi_ref.diff(golden, only(dump, *taps), diagnose=False).verdict != "fail"
