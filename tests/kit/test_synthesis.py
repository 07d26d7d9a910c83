"""The `-small` presets, checkpoints from a user's config, and the files beside the weights."""

import json
from dataclasses import replace

import pytest
import torch

import kimi_ref
from kimi_ref.cli import main
from kimi_ref.media import media_config
from kimi_ref.presets import RELEASES, get_preset
from kimi_ref.weights.config.write import config_document
from kimi_ref.weights.loading.checkpoint import SINGLE, read_headers, stored_bytes
from kimi_ref.weights.loading.loader import open_source, read_config
from kimi_ref.weights.loading.trained import SINK_TOKEN
from kimi_ref.weights.names import stored_tensors
from tests.weights.edits import assert_same_model

each_release = pytest.mark.parametrize("release", RELEASES)


@each_release
def test_small_presets_have_real_heads_that_split_over_eight_ranks(release):
    small, real = get_preset(f"{release}-small"), RELEASES[release].config
    text, vision = small.config.text, small.config.vision
    assert text.mla == replace(real.text.mla, heads=8, q_rank=real.text.mla.q_rank and 256)
    assert text.kda == (real.text.kda and replace(real.text.kda, heads=8))
    assert text.indexer == (real.text.indexer and replace(real.text.indexer, top_k=512))
    assert text.width % (1024 if text.block_size else 512) == text.moe.experts % 8 == 0
    if vision:
        head = real.vision.attention_width // real.vision.heads
        assert (vision.heads, vision.attention_width, vision.layers) == (8, 8 * head, 3)
    assert sum(map(stored_bytes, stored_tensors(small.config, small.storage).values())) < 350e6


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-k2.5", "kimi-linear", "kimi-k3"])
def test_small_presets_look_trained_in_every_storage(release):
    weights = open_source(f"{release}-small").weights
    text = weights.config.text
    prefix = "language_model.model." if weights.config.vision else "model."
    moe = f"{prefix}layers.1.{text.moe.name}"
    down = f"{moe}.experts.0.{'down_proj' if text.moe.name == 'mlp' else 'w2'}.weight"

    embedding = weights.read(f"{prefix}embed_tokens.weight", rows=slice(0, 4)).abs()
    assert embedding[SINK_TOKEN].max() > 500 * embedding.median()
    assert embedding.amin(0).max() > 30 * embedding.median()
    assert 5 < (rows := weights.read(down).norm(dim=1)).max() / rows.median() < 12
    assert weights.read(down, rows=slice(100, 200)).equal(weights.read(down)[100:200])
    plain = weights.read(f"{prefix}layers.0.mlp.up_proj.weight")
    assert plain.pow(4).mean() / plain.square().mean() ** 2 > 5  # a Gaussian has 3
    bias = weights.read(f"{moe}.gate.e_score_correction_bias")
    assert bias.median() > 1.5 and bias.median() - bias.min() > 1


def test_small_kimi_linear_decays_past_sglangs_clamp_and_hardly_at_all():
    model = kimi_ref.load("kimi-linear-small", torch.float32, layers="0")
    seen = []
    model.decoder.layers[0].self_attn.decay.register_forward_hook(lambda *a: seen.append(a[-1]))
    taps = kimi_ref.trace(model, input_ids=torch.arange(16)[None])
    summed = seen[0].sum(1) / torch.tensor(2.0).log()  # the clamp is at 2 to the -126
    assert summed.min() < -2 * 126 and summed.max() > -0.1
    assert taps["model.layers.0"].isfinite().all()


def _config(tmp_path, name="kimi-k3-tiny", quantisation=None, text=(), **top):
    document = config_document(get_preset(name).config, quantisation) | top
    document.get("text_config", document).update(text)
    (tmp_path / "port").mkdir()
    (tmp_path / "port/config.json").write_text(json.dumps(document))
    return tmp_path / "port/config.json"


def _synth(capsys, *arguments):
    status = main(["synth", *map(str, arguments)])
    return status, capsys.readouterr().err


def test_a_users_config_gets_a_checkpoint_with_its_sizes_storage_and_keys(tmp_path, capsys):
    sizes = {"hidden_size": 48, "max_position_embeddings": 512, "eos_token_id": 7}
    file = _config(tmp_path, text=sizes, auto_map={"AutoConfig": "absent.Config"}, engine="mine")
    assert _synth(capsys, file, tmp_path / "a") == (0, "")
    assert _synth(capsys, file.parent, tmp_path / "b") == (0, "")
    assert_same_model(kimi_ref.load(tmp_path / "a"), kimi_ref.load(tmp_path / "b"))
    written = json.loads((tmp_path / "a/config.json").read_text())
    assert sizes.items() <= written["text_config"].items()
    assert written["engine"] == "mine" and "auto_map" not in written
    assert {h.dtype for h in read_headers(tmp_path / "a" / SINGLE).values()} == {"BF16", "F32"}


def test_a_cut_reaches_the_users_keys(tmp_path, capsys):
    file = _config(tmp_path, "kimi-k2.5-tiny", "int4", text={"eos_token_id": 200, "kept": 1})
    assert _synth(capsys, file, tmp_path / "a", "--vocab", 64, "--vision-layers", 1)[0] == 0
    written = json.loads((tmp_path / "a/config.json").read_text())
    text, tower = written["text_config"], written["vision_config"]
    assert (text["vocab_size"], text["eos_token_id"], text["kept"]) == (64, None, 1)
    assert tower["vt_num_hidden_layers"] == tower["num_hidden_layers"] == 1
    assert any(name.endswith("_packed") for name in read_headers(tmp_path / "a" / SINGLE))


def test_keys_that_restate_an_edited_size_follow_it(tmp_path, capsys):
    file = _config(tmp_path, "kimi-k2.5-tiny", text={"num_attention_heads": 2})
    file.write_text(file.read_text().replace('"vt_hidden_size": 32', '"vt_hidden_size": 16'))
    assert _synth(capsys, file, tmp_path / "a") == (0, "")
    written = json.loads((tmp_path / "a/config.json").read_text())
    assert written["text_config"]["num_key_value_heads"] == 2
    assert written["vision_config"]["hidden_size"] == written["projection_hidden_size"] == 16


def test_special_ids_past_a_users_vocabulary_move_with_a_warning(tmp_path, capsys):
    file = _config(tmp_path, media_placeholder_token_id=163605)
    status, warned = _synth(capsys, file, tmp_path / "a")
    assert status == 0 and "id is now 253, not 163605" in warned
    assert read_config(tmp_path / "a").media_token_id == 253


@pytest.mark.parametrize(
    ("cut", "lost"),
    [
        (["--layers", 2], ["MLA, which needs 4 layers", "indexer", "attention residuals"]),
        (["--layers", 1], ["the experts, which needs 2"]),
        (["--experts", 3], ["the choice of experts"]),
        (["--layers", 4, "--experts", 4], []),
    ],
)
def test_a_cut_warns_of_the_mechanisms_that_it_leaves_out(tmp_path, capsys, cut, lost):
    status, warned = _synth(capsys, "kimi-k3.1-tiny", tmp_path, *cut)
    assert status == 0 and bool(warned) == bool(lost)
    assert all(words in warned for words in lost)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "llama"}, "model_type: 'llama' is not supported"),
        ({"hidden_size": None}, "hidden_size: expected a whole number"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]}}, "blocks"),
    ],
)
def test_a_config_that_cannot_be_synthesised_is_named(tmp_path, capsys, changes, cause):
    file = _config(tmp_path, "kimi-k2-tiny", **changes)
    status, printed = _synth(capsys, file, tmp_path / "out")
    assert status == 2 and f"{file}: " in printed and cause in printed
    assert [path.name for path in tmp_path.iterdir()] == ["port"]


@pytest.mark.parametrize("release", [name for name in RELEASES if RELEASES[name].config.vision])
def test_the_written_preprocessor_config_states_the_releases_own(tmp_path, release):
    kimi_ref.write_checkpoint(kimi_ref.load(f"{release}-tiny"), tmp_path)
    assert (tmp_path / "preprocessor_config.json").is_file()
    assert media_config(tmp_path) == media_config(release)


def test_a_folders_own_tokenizer_and_preprocessing_are_written_back(tmp_path):
    kimi_ref.write_checkpoint(kimi_ref.load("kimi-vl-tiny"), tmp_path / "a")
    (tmp_path / "a/tokenizer.json").write_text('{"mine": 1}')
    (tmp_path / "a/preprocessor_config.json").write_text('{"in_token_limit": 64}')
    kimi_ref.write_checkpoint(kimi_ref.load(tmp_path / "a"), tmp_path / "b")
    assert (tmp_path / "b/tokenizer.json").read_text() == '{"mine": 1}'
    assert media_config(tmp_path / "b").image_patches == 64


@pytest.mark.parity
@each_release
def test_transformers_loads_the_tokenizer_with_no_remote_code(tmp_path, release):
    transformers = pytest.importorskip("transformers")
    name = "kimi-k2-small" if release == "kimi-k2" else f"{release}-tiny"
    assert main(["synth", name, str(tmp_path), "--layers", "1"]) == 0
    config = read_config(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)
    text = "Tab\there, naïve 月之暗面 🌙\U0010ffff\n"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert len(tokenizer) == config.text.vocab_size
    if config.vision:
        ids = tokenizer.encode("<|media_content|><|media_pad|><|media_end|>")
        assert len(ids) == 3 and ids[1] == config.media_token_id
    assert config.pad_token_id in (None, tokenizer.pad_token_id)
