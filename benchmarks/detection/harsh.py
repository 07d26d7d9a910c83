"""Edits that give seeded weights the bad conditioning of trained ones."""

import random
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

Weights = dict[str, Tensor]
SINK_TOKEN = 0  # every drawn prompt starts with it
FLOAT32 = ("A_log", "dt_bias", "e_score_correction_bias")  # as the releases store them
BRANCH_OUTPUTS = ("o_proj.weight", ".down_proj.weight", "wo.weight", "fc1.weight")
BRANCH_OUTPUTS += ("routed_expert_up_proj.weight", "experts.down_proj")


def _named(weights: Weights, *endings: str) -> Iterator[Tensor]:
    return (value for name, value in weights.items() if name.endswith(endings))


def sink(weights: Weights, draw: random.Random) -> None:
    """Two massive channels in one token, and in one entry of the tower's position table."""
    size = draw.choice([100, 1000, 4000])
    for table in _named(weights, "embed_tokens.weight", "pos_emb.weight"):
        row = table.view(-1, table.shape[-1])[SINK_TOKEN]
        row[draw.sample(range(len(row)), 2)] = torch.tensor([size, -0.6 * size]).to(row)


def massive(weights: Weights, draw: random.Random) -> None:
    """One massive channel in every token and patch."""
    size = draw.choice([50, 300, 3000])
    for table in _named(weights, "embed_tokens.weight", "pos_emb.weight"):
        channel = table[..., draw.randrange(table.shape[-1])]
        channel.mul_(0.05 * size).add_(size)


def heavy_tails(weights: Weights, draw: random.Random) -> None:
    """Each matrix keeps its norm, but a few entries hold most of it."""
    generator = torch.Generator().manual_seed(draw.getrandbits(32))
    for value in weights.values():
        if value.ndim > 1:
            spread = value * (1.3 * torch.randn(value.shape, generator=generator)).exp()
            value.copy_(spread * value.norm() / spread.norm())


def norm_gains(weights: Weights, draw: random.Random) -> None:
    """Two gains of each norm are far above the rest."""
    factor = draw.choice([8, 30])
    for gains in _named(
        weights, "layernorm.weight", ".norm.weight", "norm0.weight", "norm1.weight"
    ):
        gains[draw.sample(range(len(gains)), 2)] *= factor


def outlying_channels(weights: Weights, draw: random.Random) -> None:
    """Every branch writes two channels 100 times as large as the rest."""
    places = [draw.random() / 2, 0.5 + draw.random() / 2]
    for matrix in _named(weights, *BRANCH_OUTPUTS):
        matrix[..., [int(place * matrix.shape[-2]) for place in places], :] *= 100


def sharp_attention(weights: Weights, draw: random.Random) -> None:
    factor = draw.choice([4, 10])
    for matrix in _named(weights, "q_proj.weight", "q_b_proj.weight"):
        matrix *= factor
    for matrix in _named(weights, "wqkv.weight"):
        matrix[: len(matrix) // 3] *= factor


def small_branches(weights: Weights, draw: random.Random) -> None:
    """Branches add little to the stream, so the add rounds most of their digits away."""
    factor = draw.choice([0.1, 0.01])
    for value in _named(weights, *BRANCH_OUTPUTS, "wo.bias", "fc1.bias"):
        value *= factor


def dead_experts(weights: Weights, draw: random.Random) -> None:
    """One expert in five is never chosen, and one in five gives nothing or nearly nothing."""
    for bias in _named(weights, "e_score_correction_bias"):
        bias[0::5] -= 4
    for down in _named(weights, "experts.down_proj"):
        down[1::5] *= draw.choice([0, 1e-3])


def offset_biases(weights: Weights, draw: random.Random) -> None:
    """One offset on every router bias, which changes no choice."""
    for bias in _named(weights, "e_score_correction_bias"):
        bias += draw.choice([4, 16, 100])


def slow_decays(weights: Weights, draw: random.Random) -> None:
    for bias in _named(weights, "dt_bias"):
        bias -= 9


def fast_decays(weights: Weights, draw: random.Random) -> None:
    for bias in _named(weights, "dt_bias"):
        bias += 5
    for a_log in _named(weights, "A_log"):
        a_log += 2


def by_name(*functions: Callable) -> dict[str, Callable]:
    return {function.__name__.replace("_", "-"): function for function in functions}


EDITS: dict[str, Callable[[Weights, random.Random], None]] = by_name(
    sink,
    massive,
    heavy_tails,
    norm_gains,
    outlying_channels,
    sharp_attention,
    small_branches,
    dead_experts,
    offset_biases,
    slow_decays,
    fast_decays,
)
KDA_EDITS = ("slow-decays", "fast-decays")


def edited(weights: Weights, edits: Iterable[str], seed: int) -> Weights:
    """Copies that a bfloat16 port holds exactly, so that loading them is no source of error."""
    weights = {name: value.to("cpu", torch.float32, copy=True) for name, value in weights.items()}
    for edit in edits:
        EDITS[edit](weights, random.Random(f"{edit} {seed}"))
    return {n: v if n.endswith(FLOAT32) else v.bfloat16().float() for n, v in weights.items()}
