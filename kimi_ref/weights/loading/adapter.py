"""A LoRA adapter in PEFT's format, merged into the weights as they are read: W + scale * B A"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.files import read_json
from kimi_ref.weights.formats import Header
from kimi_ref.weights.formats.identify import PARTS
from kimi_ref.weights.loading.checkpoint import Checkpoint
from kimi_ref.weights.loading.dialects import Released
from kimi_ref.weights.loading.foreign import InMemory
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.names import weight_shapes
from kimi_ref.weights.part import unwrapped

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Settings with which an adapter is more than such a sum.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "velora_config": "VeLoRA",
    "lora_bias": "LoRA with a bias",
    "layer_replication": "layer replication",
    "trainable_token_indices": "trainable tokens",
    "fan_in_fan_out": "fan_in_fan_out",
}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")  # as it initialises
_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(\.(?!weight$)\w+)?(\.weight)?")
_WRAPPERS = re.compile(r"^base_model\.model\.|\._\w+_wrapped_module|\._orig_mod")
_STACKS_TURNED = (0, 19)  # before this version, PEFT took a stack for [experts, in, out]


def factor_name(name: str) -> str | None:
    """One spelling for a factor's name in a saved adapter and in a running model."""
    found = _FACTOR.fullmatch(_WRAPPERS.sub("", name))
    return found and f"{found[1]}.lora_{found[2] or ''}{found[3]}"


class Pair(NamedTuple):
    """The two factors of one parameter's update, as PEFT holds them."""

    names: tuple[str, str]
    a: Tensor  # [experts * rank, in]
    b: Tensor  # [out, rank * experts]
    experts: int  # 1 for a plain matrix
    turned: bool  # the update is (B A)^T
    scale: float

    def factors(self, a: Tensor, b: Tensor, expert: int) -> tuple[Tensor, Tensor]:
        """Views [rows, rank] and [rank, columns] of two tensors that are shaped like its own."""
        right, left = a.unflatten(0, (self.experts, -1))[expert], b[:, expert :: self.experts]
        return (right.T, left.T) if self.turned else (left, right)


class Update(NamedTuple):
    """What a pair adds to one weight of the release, which may be a part of its parameter."""

    pair: Pair
    expert: int
    rows: Tensor  # for each of the weight's rows, the parameter's; -1 if it has none

    def factors(self) -> tuple[Tensor, Tensor]:
        """In float64, with the scale in the first."""
        left, right = self.pair.factors(self.pair.a, self.pair.b, self.expert)
        return left.double()[self.rows] * self.pair.scale * (self.rows >= 0)[
            :, None
        ], right.double()


def _checked_settings(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise InputError(f"adapter: {folder} is not a folder that holds {CONFIG}")
    settings = read_json(folder / CONFIG)
    start = str(settings.get("init_lora_weights")).lower()
    kinds = [name for key, name in _VARIANTS.items() if settings.get(key)]
    kinds += [str(kind)] if (kind := settings.get("peft_type", "LORA")) != "LORA" else []
    kinds += [f"{start}, which changes the base"] if start.startswith(_CHANGES_THE_BASE) else []
    if kinds:
        raise InputError(f"{folder}: uses {kinds[0]}; only plain and rank-stabilised LoRA are read")
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{folder}: has no {WEIGHTS}; pickled adapters are not read")
    return settings


def _scale(settings: Mapping[str, Any], key: str, rank: int) -> float:
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", key))
        alpha = float(next(own, settings.get("lora_alpha", 8)))
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise InputError(f"{CONFIG}: lora_alpha or alpha_pattern: {error}") from error
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


class Adapter:
    """A source of the merged weights. Those that it changes are plain float64."""

    def __init__(self, base: Weights, folder: Path) -> None:
        self.base, self.folder, self._settings = base, folder, _checked_settings(folder)
        self._shapes, file = dict(weight_shapes(base.config)), Checkpoint(folder, {WEIGHTS: True})
        factors = {own: file.read(name) for name in file.headers if (own := factor_name(name))}
        self.pairs: list[Pair] = []
        self.updates: dict[str, list[Update]] = defaultdict(list)
        for stem in dict.fromkeys(name[:-1] for name in factors):
            if not all(factors.get(stem + x, torch.empty(0)).ndim == 2 for x in "AB"):
                raise InputError(f"{folder}: {stem}A and {stem}B must both be there, as matrices")
            self._add(stem, factors[f"{stem}A"], factors[f"{stem}B"], base.config)
        # Whole weights: PEFT's `modules_to_save`, and trained biases.
        whole = {name: file.read(name) for name in file.headers if not factor_name(name)}
        self._whole = Released(InMemory(whole), base.config)
        for name, header in self._whole.headers.items():
            if math.prod(self._shapes.get(name, [-1])) != math.prod(header.shape):
                raise InputError(
                    f"{folder}: {name} {list(header.shape)} is no weight of this model"
                )
        self.changed = [*{**self._whole.headers, **self.updates}]
        if not self.changed:
            raise InputError(f"{folder}: holds no tensor")
        parts = (n.removesuffix("weight") + x for n in self.changed for x in PARTS if x != "bias")
        gone = set(parts)
        self.headers = {name: x for name, x in base.source.headers.items() if name not in gone}
        self.headers |= {name: Header(self._shapes[name], "F64") for name in self.changed}

    def _readings(self, stem: str, config: Config) -> Iterator[tuple[str, int, bool]]:
        """Each parameter that a pair may belong to, with its count of experts and its layout.
        PEFT's names do not say which of a module's stacks is meant, so the shapes must."""
        module = unwrapped(stem).rpartition(".")[0]
        if not (module.endswith(".experts") and config.text.moe):
            yield f"{module}.weight", 1, stem.endswith("embedding_")
            return
        version = re.findall(r"\d{1,4}", str(self._settings.get("peft_version", 0)))
        turned = tuple(map(int, version[:2])) < _STACKS_TURNED
        yield from (
            (f"{module}.{x}_proj", config.text.moe.experts, turned) for x in ("gate_up", "down")
        )

    def _add(self, stem: str, a: Tensor, b: Tensor, config: Config) -> None:
        for name, experts, turned in self._readings(stem, config):
            if len(a) != b.shape[1] or not len(a) or len(a) % experts:
                continue
            height, width = (a.shape[1], len(b)) if turned else (len(b), a.shape[1])
            # Dialects only move whole rows, so the rows' numbers show where each one goes.
            numbers = torch.arange(height * experts).view(*[experts] * (experts > 1), height, 1)
            siblings = (re.sub(r"(?<=\.attn\.)[qkv](?=_proj)", x, name) for x in "qkv")
            given = dict.fromkeys(siblings, torch.full_like(numbers, -1)) | {name: numbers}
            placed = Released(InMemory(given), config)
            if all(self._shapes.get(n) == (x.shape[0], width) for n, x in placed.headers.items()):
                scale = _scale(self._settings, name.removesuffix(".weight"), len(a) // experts)
                self.pairs.append(
                    pair := Pair((f"{stem}A", f"{stem}B"), a, b, experts, turned, scale)
                )
                for released in placed.headers:
                    rows = placed.read(released).flatten()
                    update = Update(
                        pair, int(rows.max()) // height, (rows % height).where(rows >= 0, -1)
                    )
                    self.updates[released].append(update)
                return
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise InputError(
            f"{self.folder}: {stem}A and B, of shapes {shapes}, fit no weight of this model"
        )

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        if name in self._whole.headers:
            merged = self._whole.read(name).view(self._shapes[name])[rows].double()
        elif name in self.updates:
            merged = self.base.read(name, torch.float64, rows)
        else:
            return self.base.source.read(name, rows)
        for left, right in map(Update.factors, self.updates.get(name, ())):
            merged = merged.addmm(left[rows], right)
        return merged


def adapted(weights: Weights, folder: str | os.PathLike[str]) -> Weights:
    return replace(weights, source=Adapter(weights, Path(folder).expanduser().absolute()))
