"""The golden models of the honest, faults and targets suites, by name."""

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch

import kimi_ref
from benchmarks.detection.harsh import Weights, edited
from benchmarks.detection.trained import assembled, siglip, smollm2
from kimi_ref.config import Config, TextConfig
from kimi_ref.model import Kimi
from kimi_ref.presets import RELEASES, Storage, get_preset

MANY_HEADS = "many-heads"  # K2's 64 heads, with 8 of 32 experts for each token
SEEDED = (*RELEASES, MANY_HEADS)
FROM_SCRATCH = ("trained-linear", "trained-k3")  # tiny presets that have learnt bytes of English
CHECKPOINTS = Path(__file__).parents[2] / "tests" / "cases"
WITH_KDA = tuple(name for name, preset in RELEASES.items() if preset.config.text.kda)
WITH_TOWER = tuple(name for name, preset in RELEASES.items() if preset.config.vision)
TRAINED = {
    "smollm2-early": partial(smollm2, range(1, 3)),  # the first token's activations grow to 700
    "smollm2-middle": partial(smollm2, range(11, 13)),  # and here to 24,000
    "siglip": partial(siglip, 2),  # the largest activation is 100 times the median from the start
}
SMOLLM2 = ("smollm2-early", "smollm2-middle")


def _shallow(text: TextConfig) -> TextConfig:
    """The fewest layers that keep every mechanism."""
    if not text.kda:
        return replace(text, layers=2, moe_layers=(1,))
    sparse = (2,) if text.indexer else ()
    return replace(text, layers=3, moe_layers=(1, 2), kda_layers=(0, 1), sparse_layers=sparse)


@lru_cache(maxsize=32)
def _seeded(name: str, seed: int) -> tuple[Config, Weights]:
    preset = get_preset(f"{'kimi-k2' if name == MANY_HEADS else name}-tiny")
    text = _shallow(preset.config.text)
    if name == MANY_HEADS:
        mla = replace(text.mla, heads=64, nope_dim=8, rope_dim=8, v_dim=8)
        text = replace(text, mla=mla, moe=replace(text.moe, experts=32, top_k=8, expert_width=8))
    config = replace(preset.config, text=text)
    source = replace(preset, config=config, storage=Storage())
    return config, kimi_ref.load(source, torch.float32, seed=seed, on_demand=False).state_dict()


@lru_cache(maxsize=len(TRAINED) + len(FROM_SCRATCH))
def _trained(name: str, device: str) -> Kimi:
    if name in FROM_SCRATCH:
        return kimi_ref.load(CHECKPOINTS / name, on_demand=False).to(device)
    config, weights = TRAINED[name]()
    return assembled(config, edited(weights, (), 0)).to(device)


def golden_model(
    name: str, edits: tuple[str, ...] = (), seed: int = 0, device: str = "cpu"
) -> Kimi:
    """In float64. Trained models are shared between calls, and take no edits."""
    if name not in SEEDED:
        return _trained(name, device)
    config, weights = _seeded(name, seed % 4)
    return assembled(config, edited(weights, edits, seed)).to(device)
