import json
from operator import attrgetter

import pytest
from hypothesis import given

from kimi_ref import InputError
from kimi_ref.presets import PRESETS, RELEASES
from kimi_ref.settings import apply_settings, replace_field
from kimi_ref.testing import configs
from kimi_ref.weights.config.quantisation import parse_quantisation
from kimi_ref.weights.config.read import parse_config, parse_with_defaults, release_of
from kimi_ref.weights.formats import FORMATS
from kimi_ref.weights.loading.inspection import inspect_checkpoint
from kimi_ref.weights.loading.loader import read_config
from kimi_ref.weights.writing.writer import config_document
from tests.weights.edits import ABSENT, changed, edit_json

KDA, VISION = "text_config.linear_attn_config.", "vision_config."


def assert_states_its_format(document, preset):
    formats = [scheme.format for scheme in parse_quantisation(document).schemes]
    assert next(iter(formats), None) == FORMATS.get(preset.storage.quantisation)


@pytest.mark.parametrize("name", [name for name in RELEASES if name != "kimi-vl"])
def test_released_configs_equal_their_presets(released, name):
    preset = RELEASES[name]
    document = json.loads((released / f"{preset.repo.split('/')[1]}.config.json").read_text())
    assert parse_config(document) == preset.config
    assert release_of(document) == preset
    assert_states_its_format(document, preset)


@pytest.mark.parametrize("name", PRESETS)
def test_presets_are_written_as_their_own_release(name):
    preset = PRESETS[name]
    document = json.loads(json.dumps(config_document(preset.config, preset.storage.quantisation)))
    assert parse_config(document) == preset.config
    assert document["model_type"] == preset.model_type
    assert_states_its_format(document, preset)


@given(configs())
def test_drawn_configs_survive_json(config):
    assert parse_config(json.loads(json.dumps(config_document(config)))) == config


def test_settings_are_not_written_and_other_departures_are_refused():
    config = PRESETS["kimi-k3-tiny"].config
    assert config_document(apply_settings(config, {"latent_eps": 1e-5})) == config_document(config)
    with pytest.raises(InputError, match=r"cannot express its text\.moe_layers"):
        config_document(replace_field(config, "text.moe_layers", (1, 2, 4)))


def leaves(document, prefix=""):
    for key, value in document.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key


# Without one of these a mechanism is left out, and the tensors that are stored contradict that.
SHOWN_BY_TENSORS = [
    *("attn_res_block_size", "latent_moe_use_norm", "routed_expert_hidden_size"),
    *("mla_use_output_gate", "use_full_rank_gate"),
]


@pytest.mark.parametrize("name", RELEASES)
def test_no_field_that_changes_the_maths_can_go_missing_unnoticed(name):
    config = PRESETS[f"{name}-tiny"].config
    document, silent = config_document(config), []
    assert parse_with_defaults(document, "config.json")[1] == {}
    for path in leaves(document):
        try:
            found, taken = parse_with_defaults(changed(document, {path: ABSENT}), "config.json")
        except InputError as error:  # there is no default, or other keys contradict it
            assert "config.json: " in str(error)
            continue
        if path in taken:
            assert found == parse_config(changed(document, taken))
        elif found != config:
            silent.append(path.rpartition(".")[2])
    assert set(silent) <= set(SHOWN_BY_TENSORS)


@pytest.mark.parametrize(
    ("release", "key", "field", "value"),
    [
        ("kimi-k3", f"{KDA}gate_lower_bound", "text.kda.gate_lower_bound", None),
        ("kimi-k3", f"{VISION}pos_emb_interpolation_mode", "vision.interpolation", "bilinear"),
        ("kimi-k3", "text_config.rms_norm_eps", "text.norm_eps", 1e-6),
        ("kimi-k2", "routed_scaling_factor", "text.moe.routed_scale", 2.5),
        ("kimi-linear", "routed_scaling_factor", "text.moe.routed_scale", 1),
        ("kimi-k2", "rope_scaling", "text.mla.rope.yarn", None),
    ],
)
def test_an_absent_key_gets_moonshots_default_and_inspect_says_so(
    copied, release, key, field, value
):
    edit_json((folder := copied(release)) / "config.json", {key: ABSENT})
    assert attrgetter(field)(read_config(folder)) == value
    inspection = inspect_checkpoint(folder)
    assert inspection.ok and inspection.defaults == {key: value}
    assert f"lacks {key}, so the default holds: {json.dumps(value)}" in str(inspection)


def test_k25s_tower_before_k3s_text_is_read_as_it_was_written():
    config = replace_field(
        PRESETS["kimi-k3-tiny"].config, "vision", RELEASES["kimi-k2.5"].config.vision
    )
    assert parse_config(config_document(config)) == config


def test_other_peoples_published_configs_open(released):
    configs = {p.parent.name: read_config(p.parent) for p in released.glob("*/*/config.json")}
    assert configs["Kimi-K3-0.40B"].text.kda.gate_lower_bound is None
    assert configs["k3-neuron-pruned"].text.kda.gate_lower_bound == -5


@pytest.mark.parametrize("junk", [None, "7", -1, 0, 1.5, 1e400, [], [0], {}, True, 2**70])
def test_any_value_in_any_field_is_read_or_refused(junk):
    for name in ("kimi-k3.1-tiny", "kimi-k2-tiny"):
        preset = PRESETS[name]
        document = config_document(preset.config, preset.storage.quantisation)
        refused = 0
        for path in leaves(document):
            try:
                parse_config(damaged := changed(document, {path: junk}))
                parse_quantisation(damaged)
            except InputError:
                refused += 1
        assert refused > 10


@pytest.mark.parametrize(
    ("release", "changes", "field", "value"),
    [
        ("kimi-k2", {"q_lora_rank": None}, "text.mla.q_rank", None),
        ("kimi-k2", {"rope_scaling": None}, "text.mla.rope.yarn", None),
        ("kimi-k2", {"rope_scaling.mscale": 0.7}, "text.mla.rope.yarn.mscale", 0.7),
        ("kimi-k2", {"rope_scaling.beta_fast": ABSENT}, "text.mla.rope.yarn.beta_fast", 32),
        ("kimi-k2", {"n_group": 2, "topk_group": 1}, "text.moe.groups", 2),
        ("kimi-k2", {"n_shared_experts": None}, "text.moe.shared_experts", 0),
        ("kimi-k2", {"n_routed_experts": None}, "text.moe_layers", ()),
        ("kimi-k2", {"rms_norm_eps": 1e-3}, "text.mla.latent_eps", 1e-6),
        ("kimi-linear", {"moe_layer_freq": 2}, "text.moe_layers", (2,)),
        ("kimi-linear", {"first_k_dense_replace": 0}, "text.moe_layers", (0, 1, 2, 3)),
        ("kimi-linear", {"num_hidden_layers": 2}, "text.kda_layers", (0, 1)),
        ("kimi-linear", {"linear_attn_config": None}, "text.kda_layers", ()),
        (
            "kimi-linear",
            {"linear_attn_config.gate_lower_bound": -3},
            "text.kda.gate_lower_bound",
            -3,
        ),
        ("kimi-k3", {f"{KDA}gate_lower_bound": None}, "text.kda.gate_lower_bound", None),
        ("kimi-k3", {"text_config.activation_situ_linear_beta": None}, "text.gating.up_cap", None),
        ("kimi-k3", {"text_config.rms_norm_eps": 1e-3}, "text.kda.norm_eps", 1e-3),
        ("kimi-k3", {"text_config.rms_norm_eps": 1e-3}, "text.moe.norm_eps", 1e-3),
        ("kimi-k3", {f"{VISION}init_pos_emb_width": 9}, "vision.table_size", (6, 9)),
        ("kimi-k3", {f"{VISION}merge_kernel_size": [1, 3]}, "vision.merge_size", (1, 3)),
        ("kimi-k3", {f"{VISION}norm_type": "layernorm"}, "vision.norm_eps", 1e-5),
    ],
)
def test_other_settings_are_read(document, release, changes, field, value):
    config = parse_config(changed(document(release), changes))
    assert attrgetter(field)(config) == value
    assert parse_config(config_document(config)) == config


@pytest.mark.parametrize(
    ("release", "changes"),
    [
        ("kimi-k2", {"model_type": "deepseek_v3", "hidden_size": 136.0, "something_new": [1]}),
        ("kimi-k2", {"num_key_value_heads": 1, "topk_group": None, "attention_bias": None}),
        ("kimi-linear", {"topk_method": "greedy", "rope_theta": None, "rope_scaling": {"a": 1}}),
        ("kimi-k3", {f"{VISION}text_hidden_size": 7168, f"{VISION}mm_hidden_size": None}),
    ],
)
def test_fields_that_moonshots_code_never_reads_are_harmless(document, release, changes):
    assert parse_config(changed(document(release), changes)) == parse_config(document(release))


@pytest.mark.parametrize(
    ("release", "key", "value", "cause"),
    [
        ("kimi-k2", "model_type", "llama", "'llama' is not supported"),
        ("kimi-k2", "hidden_act", "gelu", "'gelu' is not supported"),
        ("kimi-k2", "topk_method", "greedy", "'greedy' is not supported"),
        ("kimi-k2", "attention_bias", True, "not supported"),
        ("kimi-k2", "rope_interleave", False, "not supported"),
        ("kimi-k2", "rope_scaling.type", "linear", "'linear' is not supported"),
        ("kimi-k2", "rope_scaling.attention_factor", 1.2, "not supported"),
        ("kimi-k2", "qk_rope_head_dim", 7, "must be even"),
        ("kimi-k2", "n_group", 3, "cannot choose 1 of 3 groups"),
        ("kimi-k2", "num_experts_per_tok", 5, "cannot choose 5 of 4"),
        ("kimi-k2", "rms_norm_eps", "1e-6", "expected a finite number"),
        ("kimi-k3", f"{KDA}kda_layers", [0, 1, 2], "at least 1"),
        ("kimi-k3", f"{KDA}kda_layers", [1, 2, 3, 4], "each of 1 to 5 once"),
        ("kimi-k3", f"{KDA}gate_lower_bound", 5, "negative"),
        ("kimi-k3", f"{VISION}activation_func", "relu", "'relu' is not supported"),
        ("kimi-k3", f"{VISION}vt_num_attention_heads", 8, "multiple of 4"),
        ("kimi-k2", "num_hidden_layers", 10**9, "over the limit"),
        ("kimi-k2", "n_routed_experts", 10**6, "over the limit"),
        ("kimi-k2", "vocab_size", 10**12, "over the limit"),
        ("kimi-k2", "num_attention_heads", 2**20, "over the limit"),
        ("kimi-k3", f"{KDA}num_heads", 2**20, "over the limit"),
        ("kimi-k3", f"{VISION}patch_size", 2**20, "over the limit"),
        ("kimi-k3", f"{VISION}merge_kernel_size", [1024, 1024], "over the limit"),
    ],
)
def test_refusals_name_the_key_and_the_cause(document, release, key, value, cause):
    with pytest.raises(InputError, match=f"config.json: {key}: .*{cause}"):
        parse_config(changed(document(release), {key: value}))


@pytest.mark.parametrize(
    ("key", "value"), [("index_rope_dim", 64), ("index_topk_freq", 2), ("dsa_layers", [3, 4])]
)
def test_indexers_that_no_release_has_are_refused(key, value):
    document = config_document(PRESETS["kimi-k3.1-tiny"].config)
    with pytest.raises(InputError, match=key):
        parse_config(changed(document, {f"text_config.dsa_config.{key}": value}))
