"""The independent checks of Kimi-VL and K3.1, without the engines installed."""

import pytest
import torch
from safetensors.torch import load_file

import kimi_ref
from kimi_ref.parity.dumps.inputs import INPUTS
from kimi_ref.parity.mistakes import plant
from tests.engines.record import FOLDER

MLX = FOLDER / "kimi-vl/mlx-vlm-0.8.6.safetensors"
REPAIRED_MLX = FOLDER / "kimi-vl/mlx-vlm-0.8.6-repaired.safetensors"
LLAMACPP = FOLDER / "kimi-k3.1/llama-cpp-python-0.3.38.safetensors"
DECLARED = {REPAIRED_MLX: {"vision_eps": 1e-6}, LLAMACPP: {"l2_eps": 1e-5, "latent_eps": 1e-5}}
SPARSE = "language_model.model.layers.1.self_attn"


def golden(recording, **settings):
    return kimi_ref.load(recording.parent / "checkpoint", **settings)


def judge(model, recording, **options):
    # llama.cpp's tower takes its pixels and its GELU through float16.
    precision = {"vision": "float16"} if recording == LLAMACPP else None
    return kimi_ref.diff(model, recording, precision=precision, **options)


@pytest.mark.parametrize("recording", DECLARED, ids=lambda path: path.stem)
def test_every_tap_passes_once_the_deviations_are_declared(recording):
    report = judge(golden(recording, **DECLARED[recording]), recording)
    assert (report.verdict, report.part, report.unrecognised) == ("pass", None, {})
    assert {tap.name for tap in report.taps} == load_file(recording).keys() - INPUTS.keys()


def test_kimi_vl_gives_the_logits_of_mlx_from_pixels_alone():
    recorded = load_file(REPAIRED_MLX)
    media = {name: recorded[name] for name in ("pixel_values", "grid_thws")}
    logits = golden(REPAIRED_MLX, vision_eps=1e-6)(recorded["input_ids"], **media).logits
    torch.testing.assert_close(logits.float(), recorded["logits"], atol=2e-5, rtol=0)


def test_k31_keeps_the_keys_and_gives_the_logits_of_llamacpp():
    recorded, model = load_file(LLAMACPP), golden(LLAMACPP, **DECLARED[LLAMACPP])
    embeddings = model.decoder.embed_tokens(recorded["input_ids"])
    media = recorded["input_ids"] == model.config.media_token_id
    embeddings[media] = recorded["mm_projector"].double()
    taps = kimi_ref.trace(model, inputs_embeds=embeddings)
    ours, theirs = (run[f"{SPARSE}.indexer.topk_idx"].sort().values for run in (taps, recorded))
    assert ours.shape == (1, 26, 7)
    assert torch.equal(ours, theirs)
    torch.testing.assert_close(taps["logits"].float(), recorded["logits"], atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("recording", "settings", "tap", "mistake"),
    [
        (MLX, {}, "vision_tower.patch_embed", "position-table-edges-renormalised"),
        (REPAIRED_MLX, {}, "vision_tower.encoder.blocks.0.norm0", "vision-norm-eps"),
        (LLAMACPP, {}, "language_model.model.layers.0.self_attn", "kda-l2-eps"),
        (LLAMACPP, {"l2_eps": 1e-5}, SPARSE, "mla-latent-eps"),
    ],
)
def test_an_undeclared_deviation_is_found(recording, settings, tap, mistake):
    report = judge(golden(recording, **settings), recording)
    assert (report.first_failure, report.diagnosis) == (tap, [mistake])


@pytest.mark.parametrize(
    ("recording", "mistake"),
    [
        (REPAIRED_MLX, "mla-rope-split-halves"),
        (REPAIRED_MLX, "rope2d-axes-swapped"),
        (REPAIRED_MLX, "projector-norm-after-joining"),
        (LLAMACPP, "indexer-ignored"),
        (LLAMACPP, "indexer-relu-dropped"),
        (LLAMACPP, "indexer-head-weights-dropped"),
        (LLAMACPP, "indexer-query-width-major"),
        (LLAMACPP, "indexer-forces-first-key"),
    ],
)
def test_the_recordings_tell_other_readings_of_the_maths_apart(recording, mistake):
    recorded = load_file(recording)
    inputs = {name: value for name, value in recorded.items() if name in INPUTS}
    misread = kimi_ref.trace(plant(golden(recording, **DECLARED[recording]), mistake), **inputs)
    assert (misread["logits"] - recorded["logits"]).abs().max() > 0.05
