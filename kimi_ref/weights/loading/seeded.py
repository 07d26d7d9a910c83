"""Seeded tensors in a release's stored format. Any rows of any tensor can be made on their own.

The values leave no mechanism idle: norms and biases are away from their defaults, SiTU's caps
saturate, attention is peaked, and decays run from fast to slow. They are uniform, unless they
are asked to look trained (see `trained.py`).
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.presets import Storage
from kimi_ref.weights.formats import Header, TensorShape
from kimi_ref.weights.loading import trained
from kimi_ref.weights.names import UNUSED, stored_as, stored_tensors, weight_of, weight_shape
from kimi_ref.weights.safetensors_io import DTYPES

# The root mean square of each format's uniformly drawn codes.
CODE_RMS = {"U8": 2.93, "BF16": 4.64, "F32": 448 / math.sqrt(3)}
TRAINED_FP8_RMS = 448 / (trained.LARGEST_DRAW * trained.OUTLIER_GAIN)  # so that none overflows
PIECE = 2**16  # values converted at a time, within the CPU's cache


def _split(name: str) -> tuple[str, str]:
    weight = weight_of(name)
    return weight, name.removeprefix(weight)


def _value_range(name: str, shape: TensorShape, config: Config) -> tuple[float, float]:
    """The centre and half-width of a weight's uniform distribution."""
    module, _, leaf = name.rpartition(".")
    fixed = {"A_log": (0.0, 0.7), "dt_bias": (-3.0, 4.0), "e_score_correction_bias": (0.0, 0.15)}
    if leaf in fixed:
        return fixed[leaf]
    if len(shape) == 1:
        return (0.0, 0.3) if leaf == "bias" else (1.0, 0.5)
    module = module.rpartition(".")[2]
    if module in ("embed_tokens", "pos_emb"):
        return 0.0, math.sqrt(3)
    gate, up = (3.0, 12.0) if config.text.gating.kind == "situ" else (2.0, 1.0)
    down = 1.5 / (gate * up)
    gains = {"gate_proj": gate, "w1": gate, "up_proj": up, "w3": up, "down_proj": down, "w2": down}
    gain = (gains | {"q_b_proj": 1.3}).get(module, 1.0)
    return 0.0, gain * math.sqrt(3 / math.prod(shape[1:]))


class SeededHeaders(Mapping[str, Header]):
    """Answers by name, since listing K3's half a million tensors takes a second."""

    def __init__(self, config: Config, storage: Storage) -> None:
        self.config, self.storage = config, storage
        self._last: tuple[str, dict[str, Header]] = "", {}  # readers ask for each possible part

    @cached_property
    def table(self) -> dict[str, Header]:
        return stored_tensors(self.config, self.storage)

    def __getitem__(self, name: str) -> Header:
        if name.endswith(UNUSED):
            return self.table[name]
        weight, suffix = _split(name)
        if weight != (last := self._last)[0]:
            shape = weight_shape(weight, self.config)
            self._last = last = weight, stored_as(weight, shape, self.config, self.storage)
        return last[1][suffix]

    def __iter__(self) -> Iterator[str]:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table)


class Seeded:
    def __init__(
        self, config: Config, storage: Storage, seed: int = 0, trained: bool = False
    ) -> None:
        self.config, self.seed, self.trained = config, seed, trained
        self.headers = SeededHeaders(config, storage)

    def _bits(self, name: str, rows: slice, dtype: torch.dtype) -> Tensor:
        shape = self.headers[name].shape
        first, last, _ = rows.indices(shape[0])
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        (skipped, offset), size = divmod(first * row_bytes, 8), (last - first) * row_bytes
        key = hashlib.sha256(f"{self.seed} {name}".encode()).digest()
        stream = np.random.PCG64(int.from_bytes(key)).advance(skipped)
        raw = torch.from_numpy(stream.random_raw((offset + size + 7) // 8).view(np.uint8))
        return raw[offset : offset + size].view(dtype).view(-1, *shape[1:])

    def _uniform(
        self, name: str, rows: slice, centre: float, half: float, dtype: torch.dtype
    ) -> Tensor:
        bits = self._bits(name, rows, torch.int16)
        values = bits.view(dtype) if dtype.itemsize == 2 else torch.empty_like(bits, dtype=dtype)
        for source, target in zip(*(x.view(-1).split(PIECE) for x in (bits, values)), strict=True):
            piece = source.float().mul_(half / 2**15)
            target.copy_(piece.add_(centre) if centre else piece)
        return values

    def _row_gains(self, weight: str, rows: slice) -> Tensor:
        shape = weight_shape(weight, self.config)
        gains = trained.row_gains(weight, shape[0], self.config, self.seed)[rows]
        return gains.view(-1, *[1] * len(shape[1:]))

    def _scales(self, name: str, rows: slice, rms: float) -> Tensor:
        """They give the codes the spread that plain weights would have."""
        weight, suffix = _split(name)
        dtype = self.headers[name].dtype
        scale = rms / (TRAINED_FP8_RMS if self.trained and dtype == "F32" else CODE_RMS[dtype])
        # An FP8 scale serves many rows, so there the codes carry the rows' gains.
        gains = self._row_gains(weight, rows) if self.trained and suffix == "_scale" else None
        if dtype == "U8":
            exponents = self._uniform(name, rows, 127 + math.log2(scale), 1, torch.float32)
            return (exponents if gains is None else exponents + gains.log2()).round_().byte()
        scales = self._uniform(name, rows, scale, 0.4 * scale, DTYPES[dtype])
        return scales if gains is None else (scales * gains).to(scales.dtype)

    def _trained_matrix(self, name: str, rows: slice, rms: float) -> Tensor:
        shape, dtype = self.headers[name]
        values = trained.heavy_tailed(self._bits(name, rows, torch.int16))
        values *= self._row_gains(name, rows) * (TRAINED_FP8_RMS if dtype == "F8_E4M3" else rms)
        if name.endswith("embed_tokens.weight"):
            values = trained.trained_embeddings(values, torch.arange(shape[0])[rows], self.config)
        return values.to(DTYPES[dtype])

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        shape, dtype = self.headers[name]
        if name.endswith(UNUSED):
            return self._uniform(name, rows, 0.5, 0.5, DTYPES[dtype])
        weight, suffix = _split(name)
        decoded_shape = weight_shape(weight, self.config)
        if suffix == "_shape":
            return torch.tensor(decoded_shape, dtype=torch.int32)[rows]
        if suffix == "_packed":
            return self._bits(name, rows, DTYPES[dtype])
        centre, half = _value_range(weight, decoded_shape, self.config)
        if suffix:
            return self._scales(name, rows, half / math.sqrt(3))
        if len(decoded_shape) > 1 and self.trained:
            return self._trained_matrix(name, rows, half / math.sqrt(3))
        if len(decoded_shape) > 1:
            half = 448 if dtype == "F8_E4M3" else half
            return self._uniform(name, rows, centre, half, DTYPES[dtype])
        values = self._uniform(name, slice(None), centre, half, DTYPES[dtype])
        if name.endswith("A_log") and len(shape) == 1:
            values[decoded_shape[0] :] = 0
        if self.trained:
            values = trained.trained_vector(name, values, self.config, self.seed)
        return values[rows]
