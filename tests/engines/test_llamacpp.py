from dataclasses import replace

import pytest

import kimi_ref
from kimi_ref.backends import Shape, check
from kimi_ref.backends.llamacpp import LlamaCpp
from kimi_ref.config import KDAConfig
from kimi_ref.settings import replace_field
from tests.engines.pinned import check_alone, needs_pinned
from tests.export.small import assert_passes, needs, small_model, small_preset

pytestmark = [pytest.mark.parity, pytest.mark.slow]

MIXED = Shape(tokens=70, grids=((1, 2, 8), (1, 10, 4)), steps=(4, 1))


@pytest.fixture(autouse=True)
def installed():
    needs("llamacpp")


def variant(release, changes):
    preset = small_preset(release)
    for field, value in changes.items():
        preset = replace(preset, config=replace_field(preset.config, field, value))
    return kimi_ref.load(preset)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("release", LlamaCpp.releases)
def test_it_passes_with_its_deviations_declared(release, precision):
    model, examples = kimi_ref.load(f"{release}-tiny"), 8 if precision == "float32" else 0
    result = check(model, "llamacpp", correct="all", precision=precision, examples=examples)
    assert_passes(result)
    assert result.report.precision["text"] == precision


@pytest.mark.parametrize("release", LlamaCpp.releases)
def test_every_layer_is_tapped(release):
    model = kimi_ref.load(f"{release}-tiny")
    backend = LlamaCpp(model)
    inputs = MIXED.within(backend.capabilities, model.config).inputs(model.config)
    standard = kimi_ref.trace(model, **inputs).keys() - inputs.keys()
    assert standard <= backend.run(inputs).keys()


@pytest.mark.parametrize("release", ["kimi-linear", "kimi-k3", "kimi-k3.1"])
@pytest.mark.parametrize(
    ("deviation", "layer", "mistake"),
    [("l2-eps", 0, "kda-l2-eps"), ("latent-eps", 1, "mla-latent-eps")],
)
def test_each_eps_is_found_with_its_value(release, deviation, layer, mistake):
    # In wider heads, the L2 eps moves the output by no more than float32's round-off.
    model = variant(release, {"text.kda.head_dim": 8})
    result = check_alone(model, "llamacpp", deviation, cases=[Shape(tokens=40)], shrink=False)
    assert result.first_failure == f"{model.text_prefix}model.layers.{layer}.self_attn"
    constants = {found.name: found.constant for found in result.report.explanations}
    assert constants[mistake] == pytest.approx(1e-5, rel=0.1)


@pytest.mark.parametrize("release", ["kimi-k2.5", "kimi-k3", "kimi-k3.1"])
def test_the_embedding_of_an_unmasked_pad_is_found(release):
    model, cases = small_model(release), [Shape(tokens=3, grids=((1, 2, 2),), stray_pad=True)]
    result = check_alone(model, "llamacpp", "pad-embedding", cases=cases, shrink=False)
    assert result.first_failure == "language_model.model.layers.0.input_layernorm"
    assert_passes(check(model, "llamacpp", correct="all", cases=cases))


@pytest.mark.parametrize(
    ("release", "deviation", "tap"),
    [
        ("kimi-k2", "yarn-betas", "model.layers.0.self_attn"),
        ("kimi-k2.5", "latent-eps", "language_model.model.layers.0.self_attn"),
        ("kimi-vl", "latent-eps", "language_model.model.layers.0.self_attn"),
        ("kimi-vl", "kimivl-graph", "vision_tower.patch_embed"),
        ("kimi-vl", "qk-order", "vision_tower.encoder.blocks.0.wo"),
    ],
)
def test_each_deviation_of_the_older_releases_is_found_at_its_tap(release, deviation, tap):
    model = small_model(release)
    cases = [Shape(tokens=40, grids=((1, 4, 8),) if model.config.vision else ())]
    assert check_alone(model, "llamacpp", deviation, cases=cases, shrink=False).first_failure == tap


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"text.moe.shared_experts": 0}, "a shared expert"),
        ({"text.mla.rope.yarn.mscale": 0.7}, "mscale"),
        ({"vision.mlp_bias": False}, "biases"),
    ],
)
def test_what_it_has_no_graph_for_is_refused(changes, reason):
    with pytest.raises(kimi_ref.InputError, match=reason):
        check(variant("kimi-k2.5", changes), "llamacpp")


@pytest.mark.parametrize(
    "changes",
    [
        {"text.moe.groups": 2, "text.moe.top_groups": 1},
        {"text.moe.top_k": 1},
        {"text.moe.scoring": "softmax", "text.moe.renormalize": False},
        {"text.moe.latent_width": None, "text.moe.latent_norm": False, "text.block_size": None},
        {"text.gating.up_cap": None, "text.mla.output_gate": False},
        {"text.kda": KDAConfig(heads=3, head_dim=16, conv_width=3, full_rank_gate=True)},
        {"vision.table_size": (3, 7)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_settings_that_no_release_uses(changes):
    assert_passes(check(variant("kimi-k3.1", changes), "llamacpp", correct="all", cases=[MIXED]))


def test_kimi_linear_renormalises_whatever_its_config_says():
    needs_pinned("llamacpp")
    model = variant("kimi-linear", {"text.moe.renormalize": False})
    result = check(model, "llamacpp", correct="all", cases=[Shape(tokens=9)], shrink=False)
    assert result.first_failure == "model.layers.1.block_sparse_moe.gate.topk_weight"
    assert "router-renormalisation" in result.diagnosis


def test_the_indexer_at_its_released_size_drops_the_same_keys():
    sizes = {"text.indexer.heads": 32, "text.indexer.head_dim": 128, "text.indexer.top_k": 2048}
    cases = [Shape(tokens=2200, steps=(1,))]  # llama.cpp cuts this into batches of 512
    result = check(variant("kimi-k3.1", sizes), "llamacpp", correct="all", cases=cases)
    assert_passes(result)
    assert any(tap.name.endswith("indexer.topk_idx") for tap in result.report.taps)


def test_a_tower_runs_on_its_own():
    cases = [Shape(tokens=0, grids=((1, 4, 6), (1, 2, 2)))]
    assert_passes(check(small_model("kimi-k3"), "llamacpp", cases=cases))
