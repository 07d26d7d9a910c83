"""What the engines' backends do before an engine is needed: dialects, files and refusals."""

from dataclasses import replace

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends import Shape, get_backend
from kimi_ref.backends.engine_inputs import plan_steps
from kimi_ref.presets import get_preset
from kimi_ref.settings import replace_field
from kimi_ref.weights.gguf.files import find_files
from kimi_ref.weights.gguf.layout import architecture
from tests.export.small import small_model

IMAGE = Shape(tokens=4, grids=((1, 2, 4),), steps=(3, 1))


@pytest.mark.parametrize("release", get_backend("mlx").releases)
def test_the_mlx_dialect_is_still_a_checkpoint_of_the_same_model(release, tmp_path):
    model = small_model(release)
    get_backend("mlx").write_checkpoint(model, tmp_path / "mlx")
    again = kimi_ref.load(tmp_path / "mlx")
    assert again.config == model.config
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_mlx_has_no_dialect_for_k31(tmp_path):
    with pytest.raises(InputError, match="indexer"):
        get_backend("mlx").write_checkpoint(small_model("kimi-k3.1"), tmp_path / "mlx")
    assert not any(tmp_path.iterdir())


def test_steps_are_ranges_of_tokens():
    model = small_model("kimi-k3", device="meta").to_empty(device="cpu")
    assert plan_steps("mlx", model, IMAGE.inputs(model.config)) == [(0, 6), (6, 9), (9, 10)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position_ids": torch.arange(10)[None]}, "cannot run with position_ids"),
        ({"attention_mask": torch.arange(10)[None] > 0}, "cannot run with attention_mask"),
        ({"step_lengths": torch.tensor([6, 3])}, "not a split of 10 tokens"),
        ({"input_ids": torch.tensor([[253, 1]])}, "needs 2 placeholders.* there are 1"),
        ({"input_ids": torch.tensor([[256]])}, "out of range"),
        ({"grid_thws": torch.tensor([[1, 4, 4]])}, "pixel_values"),
    ],
)
def test_inputs_that_an_engine_cannot_take_are_refused(change, message):
    model = small_model("kimi-k3", device="meta").to_empty(device="cpu")
    with pytest.raises(InputError, match=message):
        plan_steps("mlx", model, IMAGE.inputs(model.config) | change)


@pytest.mark.parametrize(
    ("release", "field", "value", "message"),
    [
        ("kimi-k3", "text.kda.heads", 2, "as many KDA heads"),
        ("kimi-k3", "text.kda.full_rank_gate", False, "full-rank gate"),
        ("kimi-k3", "text.moe_layers", (1, 3), "dense layers before"),
        ("kimi-k3", "vision.interpolation", "bicubic", "K3's tower"),
        ("kimi-linear", "text.mla.q_rank", 8, "without a query latent"),
        ("kimi-k3.1", "text.sparse_layers", (3,), "in every MLA layer"),
    ],
)
def test_a_config_that_llamacpp_has_no_graph_for_is_refused(release, field, value, message):
    config = get_preset(f"{release}-tiny").config
    assert architecture(config) == release.replace(".", "")
    with pytest.raises(InputError, match=message):
        architecture(replace_field(config, field, value))


def test_llamacpp_takes_the_released_sizes():
    for release in get_backend("llamacpp").releases:
        config = get_preset(release).config
        assert architecture(config) == architecture(replace(config, vision=None))


SPLIT = ["k3-00001-of-00002.gguf", "k3-00002-of-00002.gguf"]
TOWERS = ["mmproj-F16.gguf", "mmproj-F32.gguf"]


def files_in(folder, names, artifact, vision=True):
    for name in names:
        (folder / name).touch()
    shards, tower = find_files(folder / artifact, vision)
    return [shard.name for shard in shards], tower and tower.name


@pytest.mark.parametrize(
    ("names", "artifact", "expected"),
    [
        (["q4.gguf", "q8.gguf"], "q8.gguf", (["q8.gguf"], None)),
        ([*SPLIT, TOWERS[0]], ".", (SPLIT, TOWERS[0])),
        ([*SPLIT, TOWERS[0]], SPLIT[1], (SPLIT, TOWERS[0])),
        ([*SPLIT, *TOWERS], TOWERS[1], (SPLIT, TOWERS[1])),
    ],
)
def test_shards_and_the_tower_are_found_beside_the_artifact(names, artifact, expected, tmp_path):
    assert files_in(tmp_path, names, artifact) == expected


def test_a_text_model_ignores_the_towers_of_other_models(tmp_path):
    assert files_in(tmp_path, ["a.gguf", *TOWERS], "a.gguf", vision=False) == (["a.gguf"], None)


@pytest.mark.parametrize(
    ("names", "artifact", "message"),
    [
        (["q4.gguf", "q8.gguf"], ".", "found 2"),
        (TOWERS, TOWERS[0], "found 0"),
        (["q8.gguf", *TOWERS], "q8.gguf", "could each be its tower"),
        ([], "absent.gguf", "no such file"),
    ],
)
def test_an_ambiguous_folder_is_refused(names, artifact, message, tmp_path):
    with pytest.raises(InputError, match=message):
        files_in(tmp_path, names, artifact)
