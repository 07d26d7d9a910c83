"""llama.cpp, through llama-cpp-python, on GGUF files."""

import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from kimi_ref.backends.base import Backend, Capabilities, Options
from kimi_ref.backends.engine_inputs import plan_steps
from kimi_ref.backends.llamacpp import worker
from kimi_ref.backends.llamacpp.deviations import DEVIATIONS, TOWER_REPAIRS, repair_tower
from kimi_ref.backends.llamacpp.taps import TEXT_TAPS, TOWER_TAPS, text_taps, tower_taps
from kimi_ref.backends.llamacpp.writer import write_gguf
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.vision.geometry import checked_grids, token_counts
from kimi_ref.weights.gguf.files import find_files
from kimi_ref.weights.gguf.layout import in_tower, is_experts
from kimi_ref.weights.gguf.reader import GgufWeights

__all__ = ["write_gguf"]

# ggml casts the activations to the matrix's type before each product. Narrowest first.
_FLOAT_TYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


def _levels(pixels: Tensor) -> Tensor:
    return ((pixels.float() + 1) * 127.5).round().clamp(0, 255)


class LlamaCpp(Backend):
    name = "llamacpp"
    packages = ("llama-cpp-python", "gguf")
    suffixes = (".gguf",)
    releases = ("kimi-vl", "kimi-k2", "kimi-k2.5", "kimi-linear", "kimi-k3", "kimi-k3.1")
    deviations = DEVIATIONS

    def __init__(
        self, model: Kimi, artifact: Path | None = None, options: Options | None = None
    ) -> None:
        super().__init__(model, artifact, options)
        self._scratch = TemporaryDirectory(prefix="kimi-ref-")
        if artifact is None:
            if (precision := self.options.precision or "float32") not in _FLOAT_TYPES:
                raise InputError(f"precision: llamacpp runs in {', '.join(_FLOAT_TYPES)}")
            artifact = Path(self._scratch.name) / "gguf"
            write_gguf(model, artifact, _FLOAT_TYPES[precision])
        shards, self._tower = find_files(artifact, vision=bool(model.config.vision))
        self._file = shards[0]
        self._weights = GgufWeights(model, shards, self._tower)
        repairs = TOWER_REPAIRS.intersection(self.options.corrections)
        if self._tower and self._weights.projector == "kimivl" and repairs:
            given, self._tower = self._tower, Path(self._scratch.name) / "repaired.gguf"
            repair_tower(given, self._tower, model.config, repairs)
        self.capabilities = Capabilities(images=bool(self._tower), steps=True, chunks=True)
        self.precision, self.declare = _arithmetic(self._weights.matrix_types())

    @classmethod
    def write_checkpoint(cls, model: Kimi, folder: Path) -> None:
        write_gguf(model, folder)

    def weights(self) -> Mapping[str, Tensor] | None:
        return self._weights if self.artifact else None

    def fitted(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """llama.cpp takes 8-bit pictures."""
        return {n: _levels(x) / 127.5 - 1 if n == "pixel_values" else x for n, x in inputs.items()}

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        steps = plan_steps(self.name, self.model, inputs)
        arrays: dict[str, Tensor] = {}
        taps: dict[str, Tensor] = {}
        request: dict[str, Any] = {"image_tokens": [], "spans": []}
        if "pixel_values" in inputs:
            arrays = self._pictures(_levels(inputs["pixel_values"]).byte(), inputs["grid_thws"])
            assert self.model.config.vision
            request["image_tokens"] = list(
                token_counts(inputs["grid_thws"], self.model.config.vision)
            )
        if steps:
            if len(ids := inputs["input_ids"]) != 1:
                raise InputError(f"input_ids: llamacpp runs one sequence, not {len(ids)}")
            media = (ids[0] == (self.model.config.media_token_id or 0)) & bool(arrays)
            arrays["ids"] = ids[0].masked_fill(media, -1)
            # One batch holds either ids or features.
            edges = {0, *(end for _, end in steps), *(media.diff().nonzero()[:, 0] + 1).tolist()}
            request["spans"] = list(pairwise(sorted(edges)))
        tower, text = self._evaluate(request, arrays)
        return taps | tower_taps(tower, self.model) | text_taps(text, self.model)

    def _pictures(self, patches: Tensor, grid_thws: Tensor) -> dict[str, Tensor]:
        if not (self._tower and self.model.config.vision):
            raise InputError(f"pixel_values: there is no mmproj file beside {self._file}")
        grids = checked_grids(grid_thws, self.model.config.vision)
        if any(t > 1 for t, _, _ in grids):
            raise InputError("grid_thws: llamacpp takes stills, not clips")
        items = patches.split([h * w for _, h, w in grids])
        return {
            f"image{n}": rearrange(item, "(h w) c y x -> (h y) (w x) c", h=grids[n][1])
            for n, item in enumerate(items)
        }

    def _evaluate(
        self, request: dict[str, Any], arrays: Mapping[str, Tensor]
    ) -> list[dict[str, list[Tensor]]]:
        text = self.model.config.text
        yarn = "yarn-betas" in self.options.corrections and text.mla.rope and text.mla.rope.yarn
        request = request | {
            "yarn_betas": [yarn.beta_fast, yarn.beta_slow] if yarn else None,
            "model": str(self._file),
            "tower": str(self._tower),
            "threads": torch.get_num_threads(),
            "tower_taps": list(TOWER_TAPS),
            "text_taps": [tap for tap in TEXT_TAPS if tap != worker.MLA_OUTPUT or not text.kda],
        }
        with TemporaryDirectory(prefix="kimi-ref-") as scratch:
            folder = Path(scratch)
            (folder / "request.json").write_text(json.dumps(request))
            saved: dict[str, Any] = {name: value.cpu().numpy() for name, value in arrays.items()}
            np.savez(folder / "inputs.npz", **saved)
            done = subprocess.run(
                [sys.executable, "-P", worker.__file__, scratch],
                capture_output=True,
                env=os.environ | {"GGML_NO_BACKTRACE": "1"},  # it would start a debugger
            )
            log = " / ".join(done.stderr.decode(errors="replace").strip().splitlines()[-4:])
            if done.returncode == worker.CANNOT_LOAD:
                raise InputError(f"{self._file}: llama.cpp cannot load it or its tower: {log}")
            if done.returncode < 0:
                raise RuntimeError(f"llama.cpp died ({signal.strsignal(-done.returncode)}): {log}")
            if done.returncode:
                raise RuntimeError(f"llama.cpp failed: {log}")
            return [_read_graph(folder / f"{part}.npz") for part in ("tower", "text")]


def _arithmetic(types: Mapping[str, str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """The precision of each half, and the declarations, that these tensors' types bring."""

    def narrowest(tower: bool, at_most: str) -> str:
        found = {at_most, *(kind for name, kind in types.items() if in_tower(name) == tower)}
        return next(precision for precision, kind in _FLOAT_TYPES.items() if kind in found)

    # The tower's pixels and its table of GELU are float16, whatever the weights.
    precision = {"text": narrowest(False, "F32"), "vision": narrowest(True, "F16")}
    if not (quantised := [n for n, kind in types.items() if kind not in _FLOAT_TYPES.values()]):
        return precision, ()
    only_experts = all(map(is_experts, quantised))
    return precision, ("int8-expert-activations" if only_experts else "int8-activations",)


def _read_graph(path: Path) -> dict[str, list[Tensor]]:
    graph = defaultdict(list)
    with np.load(path) as arrays:
        for key in arrays.files:
            graph[key.split()[0]].append(torch.from_numpy(arrays[key]))
    return graph
