"""Drawn models and their inputs."""

from functools import cache

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

import kimi_ref
from kimi_ref.model import Kimi
from kimi_ref.presets import RELEASES
from kimi_ref.testing import configs

SEEING = [name for name, preset in RELEASES.items() if preset.config.vision]
every_release = pytest.mark.parametrize("release", RELEASES)
every_tower = pytest.mark.parametrize("release", SEEING)
# For tests that build a model in each example, and run once for each release.
few = settings(max_examples=settings().max_examples // 4)
seeds = st.integers(0, 2**16)


@cache
def tiny(release, dtype=torch.float64, **overrides):
    """Shared between tests, so never to be changed."""
    return kimi_ref.load(f"{release}-tiny", dtype, **overrides)


def draw_model(data, release):
    """Also seeds torch, for the inputs that follow."""
    torch.manual_seed(data.draw(seeds))
    model = Kimi(data.draw(configs(release))).double().requires_grad_(False)
    for name, x in model.named_parameters():
        if x.ndim > 1:
            x.normal_(0, (x[0].numel() if "patch_embed.proj" in name else x.shape[-1]) ** -0.5)
        else:
            x.normal_({"weight": 1, "dt_bias": -2}.get(name.rpartition(".")[2], 0), 0.3)
    return model


def grids(config):
    sides = st.sampled_from([4, 2, 6, 8])
    frames = st.sampled_from([2, 1, 3, 4]) if config.vision.max_frames > 1 else st.just(1)
    return st.lists(st.tuples(frames, sides, sides), min_size=1, max_size=3).map(
        lambda drawn: [(1, 2, 6), *drawn]
    )


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def words(model, *shape):
    """Ids that are neither the placeholder nor padding."""
    return torch.randint(model.config.text.vocab_size - 3, shape)


def media(item_grids):
    grid_thws = torch.tensor(item_grids)
    patches = int(grid_thws.prod(1).sum())
    return {"pixel_values": normal(patches, 3, 14, 14), "grid_thws": grid_thws}


def prompt(model, length=14):
    """Two rows. With a tower, the first holds a still and the second a clip, if it takes one."""
    inputs = {"input_ids": words(model, 2, length)}
    if vision := model.config.vision:
        inputs["input_ids"][:, 3] = model.config.media_token_id
        inputs |= media([(1, 2, 8), (min(3, vision.max_frames), 4, 4)])
    return inputs


def assert_same(actual, expected):
    """Far tighter than anything that passed through float32 could be."""
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
