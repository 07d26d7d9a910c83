"""What makes seeded weights look trained: the traits that decide how round-off behaves.

Trained models have heavy-tailed matrices, a few outlying channels, massive values in the residual
stream, sharp heads, small branches, dead experts, offset router biases and decays of every speed.
Each trait here follows from a weight's name and the seed, so any rows can still be made alone.
"""

import math
import zlib
from functools import cache

import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.weights.part import layer_of

SINK_TOKEN = 0  # its embedding is massive, as the state of a trained model's first token is
SINK_VALUE, MASSIVE_VALUE = 1000.0, 40.0  # in that token and in all, beside values near 1
OUTLIER_GAIN, OUTLIER_SPACING = 8.0, 128  # one channel in so many is so much larger
SHARP_HEAD_GAIN, SMALL_BRANCH_GAIN, MASSIVE_CHANNEL_GAIN = 2.5, 0.1, 0.1
FAINT_GAIN, FAINT_SPACING = 2**-8, 8  # one token in so many is so small that a norm's eps shows
BIAS_OFFSET = 2.0
LARGEST_DRAW = math.log(2**16) / math.sqrt(2)  # of `heavy_tailed`

_BRANCH_OUTPUTS = ("o_proj", "down_proj", "w2", "wo", "fc1")
_STREAM_NORMS = ("input_layernorm.weight", "post_attention_layernorm.weight", "model.norm.weight")


@cache
def _laplace_quantiles() -> Tensor:
    uniform = (torch.arange(-(2**15), 2**15, dtype=torch.float64) + 0.5) / 2**15
    return (uniform.sign() * -torch.log1p(-uniform.abs()) / math.sqrt(2)).float()


def heavy_tailed(bits: Tensor) -> Tensor:
    """Random int16 -> float32 from Laplace's distribution, with a root mean square of 1."""
    return _laplace_quantiles()[bits.int() + 2**15]


def _pick(name: str, seed: int, count: int) -> int:
    return zlib.crc32(f"{seed} {name}".encode()) % count


def _outliers(name: str, seed: int, channels: int) -> slice:
    return slice(_pick(name, seed, min(channels, OUTLIER_SPACING)), None, OUTLIER_SPACING)


def _massive_channel(config: Config) -> int:
    return config.text.width // 3


def row_gains(name: str, rows: int, config: Config, seed: int) -> Tensor:
    """[rows]: the size of each output channel of a matrix, from 0.1 to `OUTLIER_GAIN`."""
    gains, module = torch.ones(rows), name.split(".")[-2]
    if module in _BRANCH_OUTPUTS:
        gains[_outliers(name, seed, rows)] = OUTLIER_GAIN
    if module == "o_proj" and (layer_of(name) or 0) % 4 == 1:
        gains *= SMALL_BRANCH_GAIN
    if name.endswith(("self_attn.q_proj.weight", "self_attn.q_b_proj.weight")):
        gains[: rows // config.text.mla.heads] = SHARP_HEAD_GAIN
    return gains


def trained_embeddings(embeddings: Tensor, tokens: Tensor, config: Config) -> Tensor:
    """embeddings [N, D] are those of the ids `tokens` [N]. Edits them in place."""
    embeddings[:, _massive_channel(config)] += MASSIVE_VALUE
    embeddings[tokens == SINK_TOKEN, config.text.width // 2] = -SINK_VALUE
    embeddings[tokens % FAINT_SPACING == FAINT_SPACING - 1] *= FAINT_GAIN
    return embeddings


def trained_vector(name: str, values: Tensor, config: Config, seed: int) -> Tensor:
    """A whole norm weight, bias or `A_log`, from its uniform draw. Edits it in place."""
    if name.endswith("A_log") and (kda := config.text.kda):
        # Kimi-Linear draws its rates from 1 to 16. A bounded gate only saturates at those.
        fastest = 16.0 if kda.gate_lower_bound is None else 4.0
        rates = torch.linspace(math.log(fastest), math.log(0.25), kda.heads, dtype=torch.float64)
        values.view(-1)[: kda.heads] = rates
    elif name.endswith("e_score_correction_bias"):
        values += BIAS_OFFSET
        # A score is at most 1, so this expert is never chosen. Few experts can spare none.
        values[_pick(name, seed, len(values))] -= 1.5 if len(values) > 10 else 0
    elif name.endswith(".weight"):
        values[_outliers(name, seed, len(values))] *= OUTLIER_GAIN / 2
        if name.endswith(_STREAM_NORMS):
            values[_massive_channel(config)] = MASSIVE_CHANNEL_GAIN
    return values
