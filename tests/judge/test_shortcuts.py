"""Reuse and screens make diagnosis quicker at full width. Neither may change what it finds."""

from collections import Counter
from functools import cache

import pytest
import torch

import kimi_ref
from benchmarks.detection.trials import _inputs, _up_to
from kimi_ref.parity.diagnosis import screen, search
from kimi_ref.parity.mistakes import MISTAKES, plant
from kimi_ref.parity.run.edits import change_output
from kimi_ref.weights.loading import reuse
from kimi_ref.weights.loading.loader import origin_of
from kimi_ref.weights.loading.reuse import Matrix, Reuse, streamed_product
from kimi_ref.weights.loading.store import Weights
from tests.judge.runs import ids, model

O_PROJ = "model.layers.0.self_attn.o_proj.weight"


@cache
def streamed(release):
    return kimi_ref.load(f"{release}-tiny", on_demand=True)


def first_layer_with(mistake, release="kimi-linear"):
    port = plant(model(release, "bfloat16"), mistake)
    return _up_to(kimi_ref.trace(port, input_ids=ids()), model(release), "model.layers.0")


@pytest.fixture
def decodings(monkeypatch):
    """How often each matrix is decoded in float64."""
    counts, blocks = Counter(), Weights.blocks

    def counted(self, name, dtype=torch.float64, first=None):
        counts[name] += dtype == torch.float64
        yield from blocks(self, name, dtype, first)

    monkeypatch.setattr(Weights, "blocks", counted)
    return counts


def test_a_kept_product_is_only_given_for_the_same_matrix_input_and_bias(decodings):
    golden = streamed("kimi-k2")
    other = kimi_ref.load("kimi-k2-tiny", on_demand=True, seed=1)
    ours, theirs = (Matrix(origin_of(m).weights, O_PROJ, torch.float64) for m in (golden, other))
    rows, columns = golden.decoder.layers[0].self_attn.o_proj.weight.shape
    x, bias = torch.rand(3, columns, dtype=torch.float64), torch.ones(rows, dtype=torch.float64)
    nudged = x.index_fill(1, torch.tensor(5), 0.5)
    calls = [(ours, x, None), (ours, nudged, None), (ours, x[:1], None), (theirs, x, None)]
    calls += [(ours, x, bias), (ours, x, 2 * bias)]
    expected = [streamed_product(*call) for call in calls]
    decodings.clear()
    with Reuse().active(keep_products=True):
        for _ in range(3):
            for call, right in zip(calls, expected, strict=True):
                found = streamed_product(*call)
                assert torch.equal(found, right)
                found.zero_()  # as a user's hook may
        assert decodings[O_PROJ] == len(calls)
        x.copy_(nudged)
        assert torch.equal(streamed_product(ours, x, None), expected[1])


@pytest.mark.parametrize("mistake", ["kda-decay-base-2", "gate-and-up-swapped"])
def test_reuse_leaves_the_report_as_it_is_and_spares_the_weights(monkeypatch, decodings, mistake):
    dump = first_layer_with(mistake)
    before = {"kda": "self_attn.q_proj", "gat": "mlp.up_proj"}[mistake[:3]]
    report = kimi_ref.diff(streamed("kimi-linear"), dump)
    assert report.diagnosis == [mistake]
    assert decodings[f"model.layers.0.{before}.weight"] == 1
    monkeypatch.setattr(reuse, "PRODUCT_BYTES", 0)
    monkeypatch.setattr(reuse, "MATRIX_BYTES", 0)
    assert kimi_ref.diff(streamed("kimi-linear"), dump).to_dict() == report.to_dict()
    assert decodings[f"model.layers.0.{before}.weight"] > 3


@pytest.fixture
def run_in_full(monkeypatch):
    """Has tiny models screened, and lists the mistakes that are then run in full."""
    names, attempt = [], search._Search.attempt

    def listed(self, suspect):
        names.append(suspect.mistake.name)
        return attempt(self, suspect)

    monkeypatch.setattr(screen, "CHANNELS", 16)
    monkeypatch.setattr(search._Search, "attempt", listed)
    return names


def test_a_screen_leaves_few_mistakes_to_run_in_full(run_in_full, decodings):
    report = kimi_ref.diff(streamed("kimi-linear"), first_layer_with("kda-decay-base-2"))
    assert report.diagnosis == ["kda-decay-base-2"]
    assert len(run_in_full) <= 3 and max(decodings.values()) <= 4


def test_a_fault_outside_the_screen_s_channels_is_still_named(run_in_full, monkeypatch):
    def in_later_channels(site):
        change_output(site.module, lambda x: x * (1 + (torch.arange(x.shape[-1]) >= 16)))

    like = MISTAKES["kda-beta-dropped"]
    fields = vars(like) | {"name": "later-channels", "apply": in_later_channels}
    monkeypatch.setitem(MISTAKES, "later-channels", type(like)(**fields))
    report = kimi_ref.diff(streamed("kimi-linear"), first_layer_with("later-channels"))
    assert report.diagnosis == ["later-channels"] and "kda-beta-dropped" not in run_in_full


@pytest.mark.parametrize("mistake", ["kda-decay-base-2", "gate-and-up-swapped"])
def test_a_sampled_run_is_screened_too(run_in_full, mistake):
    port = plant(model("kimi-linear", "bfloat16"), mistake)
    dump = _up_to(kimi_ref.trace(port, input_ids=ids(80)), port, "model.layers.0")
    report = kimi_ref.diff(streamed("kimi-linear"), dump, sample=16)
    assert report.sampled and report.diagnosis == [mistake] and len(run_in_full) <= 4


def test_a_mistake_at_one_of_its_sites_gets_through_the_screen(run_in_full):
    at = "model.layers.0.self_attn.k_conv1d"
    port = plant(model("kimi-linear", "bfloat16"), "conv-taps-reversed", at=at)
    dump = _up_to(kimi_ref.trace(port, input_ids=ids()), port, "model.layers.0")
    (explanation,) = kimi_ref.diff(streamed("kimi-linear"), dump).explanations
    assert explanation.name == "conv-taps-reversed" and at in explanation.fix


# One for each way in which a few tokens might fail to stand for all. The rest are opt-in.
TELLING = {
    "mla-not-causal",
    "mla-sees-next-key",
    "kda-state-lost-between-chunks",
    "kda-state-leaks-across-sequences",
    "kda-state-saved-past-prefix",
    "conv-history-of-first-sequence",
    "experts-weakest-dropped",
    "shared-experts-scale",
}
# No release has groups of experts.
NEED_GROUPS = {
    "router-groups-ranked-by-best",
    "router-groups-ignored",
    "router-excluded-score-zero",
}


def _case(name):
    return pytest.param(name, marks=[] if name in TELLING else [pytest.mark.slow])


def _release_with(mistake):
    releases = ("kimi-linear", "kimi-k2", "kimi-k3.1", "kimi-k2.5", "kimi-vl")
    return next(r for r in releases if MISTAKES[mistake].sites(m := model(r), "", m.config))


@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("mistake", [_case(name) for name in MISTAKES if name not in NEED_GROUPS])
def test_a_screen_never_costs_a_name(monkeypatch, run_in_full, mistake, precision):
    release = _release_with(mistake)
    golden, port = streamed(release), plant(model(release, precision), mistake)
    inputs = _inputs(golden, 0, MISTAKES[mistake].needs)
    dump, right = (kimi_ref.trace(m, **inputs) for m in (port, model(release, precision)))
    first = next((tap for tap in dump if not torch.equal(dump[tap], right[tap])), "logits")
    dump = _up_to(dump, golden, first)
    if mistake not in kimi_ref.diff(golden, dump).diagnosis:
        monkeypatch.setattr(search, "screen_for", lambda *_: None)
        assert mistake not in TELLING and mistake not in kimi_ref.diff(golden, dump).diagnosis
