"""The tiny presets leave no mechanism idle, and each named setting has its effect."""

from dataclasses import replace
from operator import attrgetter

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.presets import PRESETS, RELEASES
from kimi_ref.settings import SETTINGS, replace_field
from tests.model import plain
from tests.model.drawing import assert_same, every_release, media, normal, prompt, tiny, words


def calls(model, ending):
    """The arguments and result of each module whose path ends so, on a prompt of 40 ids."""
    found = []
    hooks = [
        module.register_forward_hook(lambda _, args, out: found.append((args, out)))
        for path, module in model.named_modules()
        if path.endswith(ending)
    ]
    model(**prompt(model, 40))
    for hook in hooks:
        hook.remove()
    assert found
    return found


@every_release
def test_a_tiny_preset_has_its_releases_kinds_of_module(release):
    def kinds(config):
        with torch.device("meta"):
            modules = type(tiny(release))(config).named_modules()
        return {("".join(filter(str.isalpha, path)), type(module)) for path, module in modules}

    full = RELEASES[release].config
    shallow = replace_field(full, "text.layers", 4)
    assert kinds(tiny(release).config) == kinds(replace_field(shallow, "vision.layers", 1))


@every_release
def test_no_norm_or_bias_is_left_at_its_default(release):
    for name, x in tiny(release).named_parameters():
        assert x.std() > (0.02 if x.ndim == 1 else 0), name


@every_release
def test_axes_that_could_be_swapped_differ_in_size(release):
    text = tiny(release).config.text
    mla = attrgetter("heads", "q_rank", "kv_rank", "nope_dim", "rope_dim", "v_dim")(text.mla)
    sizes = [*mla, text.width, text.dense_width, text.moe.experts, text.moe.expert_width]
    assert len(set(sizes)) == len(sizes)


def test_both_situ_caps_saturate_in_every_mlp():
    model = tiny("kimi-k3")
    gating = model.config.text.gating
    for ending in ("layers.0.mlp.activation", "shared_experts.activation", ".experts.activation"):
        gate, up = map(torch.cat, zip(*(args for args, _ in calls(model, ending)), strict=True))
        assert (gate > gating.gate_cap).double().mean() > 0.02
        assert (up.abs() > gating.up_cap).double().mean() > 0.01


@pytest.mark.parametrize("release", ["kimi-linear", "kimi-k3"])
def test_every_kda_layer_has_fast_and_slow_decays(release):
    for _, log_decay in calls(tiny(release), "self_attn.decay"):
        assert (log_decay > -0.02).double().mean() > 0.05
        assert (log_decay < -0.7).double().mean() > 0.05


@every_release
def test_the_routers_bias_changes_some_choices(release):
    model = tiny(release)
    top_k = model.config.text.moe.top_k
    for (scores, chosen), _ in calls(model, "gate.weigh"):
        assert not torch.equal(scores.topk(top_k).indices.sort().values, chosen.sort().values)


def test_tiny_k31_drops_keys_and_not_merely_the_oldest():
    model = tiny("kimi-k3.1")
    top_k = model.config.text.indexer.top_k
    for _, (chosen, keys) in calls(model, "self_attn.indexer"):
        assert chosen.shape[2] == top_k < keys.shape[1] / 3
        assert (chosen[:, -1] >= 0).all()
        assert chosen[:, -1].min() < keys.shape[1] - top_k


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-k2.5"])
def test_yarn_leaves_some_frequencies_and_stretches_others(release):
    mla = tiny(release).config.text.mla
    stretched, usual = (
        plain.yarn(rope, mla.rope_dim)[0] for rope in (mla.rope, replace(mla.rope, yarn=None))
    )
    assert stretched[0] == usual[0]
    assert stretched[-1] == pytest.approx(usual[-1] / mla.rope.yarn.factor)


@pytest.mark.parametrize("name", [name for name in SETTINGS if name.endswith("eps")])
def test_an_eps_setting_reaches_its_norms(name):
    usual, model = tiny("kimi-k3.1"), tiny("kimi-k3.1", **{name: 0.5})
    assert attrgetter(SETTINGS[name].field)(model.config) == 0.5
    ids, items = words(model, 1, 30), media([(1, 2, 2)])
    ids[0, 1] = model.config.media_token_id
    logits = model(ids, **items).logits
    assert_same(logits[0], plain.logits(model, ids[0], **items))
    assert not torch.allclose(logits, usual(ids, **items).logits)


def test_attending_across_items_adds_the_mask_to_the_scores():
    block = tiny("kimi-k2.5", attend_across_items=True).vision_tower.encoder.blocks[0]
    (q, k, v), item = normal(3, 7, 2, 16), torch.tensor([0, 0, 0, 1, 1, 2, 2])
    scores = torch.einsum("nhd,mhd->hnm", q, k) / 4 + (item[:, None] == item)
    assert_same(block.core(q, k, v, item), torch.einsum("hnm,mhd->nhd", scores.softmax(-1), v))


def test_an_excluded_score_of_zero_lets_other_groups_in():
    preset = PRESETS["kimi-k2-tiny"]
    grouped = replace(preset, config=replace_field(preset.config, "text.moe.groups", 2))
    biased = torch.arange(10.0)[None] - 20
    for overrides, group in [({}, 1), ({"excluded_score": 0.0}, 0)]:
        router = kimi_ref.load(grouped, **overrides).decoder.layers[1].mlp.gate
        assert (router.choose(biased) // 5 == group).all()


def test_the_pad_tokens_embedding_is_zeroed_only_beside_media():
    usual, unzeroed = tiny("kimi-k3"), tiny("kimi-k3", zero_pad_embeddings=False)
    ids, items = torch.tensor([[255, 253, 1]]), media([(1, 2, 2)])
    assert not usual(ids, **items).logits[0, 0].any()
    assert_same(unzeroed(ids, **items).logits[0, 0], usual(ids[:, :1]).logits[0, 0])
    assert usual(ids[:, :1]).logits.any()


def test_absorbed_mla_never_expands_the_latent():
    absorbed = tiny("kimi-k2", absorbed_mla=True)
    for (_, keys, values, *_), _ in calls(absorbed, "self_attn.core"):
        assert keys.shape[2] == values.shape[2] == 1


def test_a_setting_for_an_absent_mechanism_changes_nothing():
    assert tiny("kimi-k2", l2_eps=0.1, vision_eps=0.1).config == tiny("kimi-k2").config


@pytest.mark.parametrize(
    "setting",
    [{"latent": 1e-5}, {"latent_eps": -1}, {"l2_eps": "1e-5"}, {"absorbed_mla": 1}],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(InputError, match=f"^{next(iter(setting))}: "):
        kimi_ref.load("kimi-k3-tiny", **setting)
