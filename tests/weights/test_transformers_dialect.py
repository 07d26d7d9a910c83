"""The tests marked parity save with transformers itself."""

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.cli import main
from kimi_ref.parity.port_weights.compare import compare_weights
from kimi_ref.weights.config.read import parse_config
from tests.weights.edits import ABSENT, assert_same_model, changed, editing_tensors

SAVED_K25 = {
    "image_token_id": 125,
    "projection_layer_norm_eps": 1e-5,
    "vision_config.model_type": "kimi_k25_vision",
    "vision_config.hidden_act": "gelu_pytorch_tanh",
    "vision_config.hidden_size": 24,
    "vision_config.intermediate_size": 56,
    "vision_config.num_attention_heads": 2,
    "vision_config.num_hidden_layers": 2,
    "vision_config.pos_emb_height": 6,
    "vision_config.pos_emb_width": 6,
    "vision_config.pos_emb_time": 4,
}


def test_saved_names_are_read_and_problems_keep_their_spelling(copied, recorded):
    folder = copied("kimi-k2.5")
    with editing_tensors(folder) as tensors:
        for name in list(tensors):
            saved = name.replace("model.layers.", "model.blocks.")
            saved = saved.replace("patch_embed.proj", "encoder.patch_embed.proj")
            tensors[saved.replace("mm_projector.pre_", "model.mm_projector.pre_")] = tensors.pop(
                name
            )
    assert_same_model(kimi_ref.load(folder), recorded("kimi-k2.5"))
    with editing_tensors(folder) as tensors:
        tensors["model.mm_projector.pre_norm.bias"] = torch.zeros(3)
    with pytest.raises(InputError, match=r"misshapen tensor model\.mm_projector\.pre_norm\.bias"):
        kimi_ref.load(folder)


def test_one_tensor_under_two_spellings_is_refused(copied):
    folder = copied("kimi-linear")
    with editing_tensors(folder) as tensors:
        tensors["model.layers.0.block_sparse_moe.up_proj.weight"] = torch.zeros(96, 48)
    with pytest.raises(InputError, match=r"unknown tensor model\.layers\.0\.block_sparse_moe"):
        kimi_ref.load(folder)


def test_transformers_sizes_win_over_stale_released_ones(document):
    saved = changed(document("kimi-k2.5"), SAVED_K25 | {"vision_config.vt_num_hidden_layers": 27})
    assert parse_config(saved) == parse_config(document("kimi-k2.5"))
    with pytest.raises(InputError, match=r"media_placeholder_token_id: is 125, but .* 163605"):
        parse_config(changed(saved, {"image_token_id": 163605}))


def test_rope_parameters_are_read_and_may_not_contradict(document):
    released = document("kimi-k2")
    both = changed(released, {"rope_parameters": released["rope_scaling"] | {"rope_theta": 5e4}})
    saved = changed(both, dict.fromkeys(["rope_scaling", "rope_theta", "scoring_func"], ABSENT))
    assert parse_config(saved) == parse_config(both) == parse_config(released)
    for key in ("rope_theta", "rope_scaling.factor"):
        with pytest.raises(InputError, match=f"{key}: is 7"):
            parse_config(changed(both, {key: 7}))


@pytest.mark.parity
@pytest.mark.parametrize("release", ["kimi-k2", "kimi-k2.5", "kimi-linear"])
def test_what_transformers_saves_loads_as_the_same_model(release, tmp_path):
    import transformers

    given = tmp_path / "given"
    assert main(["synth", f"{release}-tiny", str(given), "--for", "transformers"]) == 0
    auto = "AutoModelForImageTextToText" if release == "kimi-k2.5" else "AutoModelForCausalLM"
    theirs = getattr(transformers, auto).from_pretrained(given, dtype=torch.float32)
    ours = kimi_ref.load(f"{release}-tiny", torch.float32)
    for original in (True, False):
        folder = tmp_path / str(original)
        theirs.save_pretrained(folder, save_original_format=original, max_shard_size="300KB")
        assert_same_model(kimi_ref.load(folder, torch.float32), ours)
    assert max(result.distance for result in compare_weights(ours, theirs)[1]) < 1e-7


def born_in_transformers(kind):
    import transformers

    text = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 12}
    text |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6, "q_lora_rank": None}
    text |= {"moe_intermediate_size": 16, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    text |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    if kind == "linear":
        text |= {"num_local_experts": 6, "linear_num_heads": 3, "linear_head_dim": 8}
        text["layer_types"] = ["linear_attention", "full_attention", "linear_attention"]
        text["mlp_layer_types"] = ["sparse", "dense", "sparse"]
        return transformers.KimiLinearForCausalLM(transformers.KimiLinearConfig(**text))
    text |= {"n_routed_experts": 6, "first_k_dense_replace": 1}
    if kind == "deepseek":
        return transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**text))
    vision = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "pos_emb_height": 3, "pos_emb_width": 3}
    vision["rope_parameters"] = {"rope_type": "axial", "rope_theta": 100.0}
    config = transformers.Kimi_K25Config(
        text_config=text, vision_config=vision, projection_hidden_size=16, image_token_id=60
    )
    return transformers.Kimi_K25ForConditionalGeneration(config)


@pytest.mark.parity
@pytest.mark.parametrize("kind", ["deepseek", "linear", "vision"])
@torch.no_grad()
def test_a_model_born_in_transformers_gives_the_same_logits(kind, tmp_path):
    torch.manual_seed(0)
    theirs = born_in_transformers(kind).eval()
    for tensor in theirs.state_dict().values():
        tensor.normal_(std=0.3)
    theirs.save_pretrained(tmp_path)
    ids, ours, media = torch.tensor([[5, 60, 60, 9, 31, 2, 17]]), {}, {}
    if kind == "vision":
        pixels, grid = torch.randn(8, 3, 14, 14) / 9, torch.tensor([[1, 2, 4]])
        ours = {"pixel_values": pixels, "grid_thws": grid}
        media = {"pixel_values": pixels, "image_grid_thw": grid}
    logits = kimi_ref.load(tmp_path, torch.float32)(ids, **ours).logits
    torch.testing.assert_close(logits, theirs(ids, **media).logits, rtol=1e-5, atol=1e-5)
