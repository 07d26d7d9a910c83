"""Apple's MLX: mlx-vlm, with the towers, and mlx-lm, for text alone."""

import json
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor

from kimi_ref.backends.base import Backend, Capabilities, Options
from kimi_ref.backends.engine_inputs import plan_steps
from kimi_ref.backends.mlx.deviations import OF_MLX_LM, OF_MLX_VLM, REPAIRS
from kimi_ref.backends.mlx.dialect import mlx_config
from kimi_ref.backends.mlx.taps import MlxHooks
from kimi_ref.backends.mlx.weights import MlxWeights
from kimi_ref.errors import InputError
from kimi_ref.files import read_json, staged
from kimi_ref.model import Kimi
from kimi_ref.vision.geometry import checked_grids, token_counts
from kimi_ref.weights.writing.writer import write_checkpoint

_PRECISIONS = ("float32", "bfloat16", "float16")
_NEVER_NARROWED = ("A_log", "dt_bias", "e_score_correction_bias")  # as MLX's converter has it


class _Mlx(Backend):
    extra = "mlx"

    def __init__(
        self, model: Kimi, artifact: Path | None = None, options: Options | None = None
    ) -> None:
        """An artifact is a checkpoint folder that MLX loads."""
        import mlx.core as mx
        from mlx.utils import tree_map_with_path

        super().__init__(model, artifact, options)
        self.capabilities = Capabilities(batches=True, steps=True, chunks=True)
        self.precision = precision = self.options.precision or "float32"
        if precision not in _PRECISIONS:
            raise InputError(f"precision: {self.name} runs in {', '.join(_PRECISIONS)}")
        self._dtype = getattr(mx, precision)
        with TemporaryDirectory(prefix="kimi-ref-") as scratch:
            folder = artifact or Path(scratch) / "checkpoint"
            if artifact is None:
                self.write_checkpoint(model, folder)
            read_json(folder / "config.json")
            try:
                self._network = self._load(folder)
            except (ValueError, TypeError, KeyError, RuntimeError, OSError) as error:
                cause, where = shorten(str(error), 300), artifact or "this model"
                raise InputError(f"{where}: {self.packages[0]} cannot load it: {cause}") from error
        if precision != "float32" and mx.default_device() == mx.cpu and self._has_plain_experts():
            raise InputError(
                f"precision: on a CPU, MLX runs experts in {precision} only if they are quantised"
            )

        def cast(path: str, value: Any) -> Any:
            if not mx.issubdtype(value.dtype, mx.floating):
                return value
            return value.astype(mx.float32 if path.endswith(_NEVER_NARROWED) else self._dtype)

        self._network.update(tree_map_with_path(cast, self._network.parameters()))

    def _has_plain_experts(self) -> bool:
        modules = self._network.named_modules()
        return any(path.endswith("switch_mlp.up_proj") and "scales" not in m for path, m in modules)

    @classmethod
    def write_checkpoint(cls, model: Kimi, folder: Path) -> None:
        with staged(folder) as scratch:
            write_checkpoint(model, scratch, decoded=True)
            document = mlx_config(read_json(scratch / "config.json"), model.config)
            (scratch / "config.json").write_text(json.dumps(document, indent=2) + "\n")

    def weights(self) -> Mapping[str, Tensor] | None:
        return MlxWeights(self.model, self._network, self.artifact) if self.artifact else None

    @abstractmethod
    def _load(self, folder: Path) -> Any: ...

    @abstractmethod
    def _forward(
        self, inputs: Mapping[str, Tensor], steps: list[tuple[int, int]], hooks: MlxHooks
    ) -> None: ...

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        steps, hooks = plan_steps(self.name, self.model, inputs), MlxHooks(self.model)
        with hooks.attached(self._network):
            self._forward(inputs, steps, hooks)
        return hooks.taps(len(inputs["input_ids"]) if steps else 0, [b - a for a, b in steps])


class MlxLm(_Mlx):
    name = "mlx-lm"
    packages = ("mlx-lm", "mlx")
    # Its Kimi-VL does not load a released checkpoint: it forgets to split `kv_b_proj`.
    releases = ("kimi-k2", "kimi-k2.5", "kimi-linear", "kimi-k3")
    deviations = OF_MLX_LM

    def _load(self, folder: Path) -> Any:
        from mlx_lm.utils import load_model

        return load_model(folder)[0]

    def _forward(
        self, inputs: Mapping[str, Tensor], steps: list[tuple[int, int]], hooks: MlxHooks
    ) -> None:
        from mlx_lm.models.cache import make_prompt_cache

        if "pixel_values" in inputs:
            raise InputError("pixel_values: mlx-lm has no towers; use the backend `mlx`")
        ids, cache = _to_mlx(inputs["input_ids"]), make_prompt_cache(self._network)
        for start, stop in steps:
            hooks.keep("logits", self._network(ids[:, start:stop], cache=cache))


class MlxVlm(_Mlx):
    name = "mlx"
    packages = ("mlx-vlm", "mlx")
    releases = ("kimi-vl", "kimi-k2.5", "kimi-linear", "kimi-k3")
    deviations = OF_MLX_VLM

    def __init__(
        self, model: Kimi, artifact: Path | None = None, options: Options | None = None
    ) -> None:
        super().__init__(model, artifact, options)
        if vision := model.config.vision:
            self.capabilities = replace(self.capabilities, images=True, clips=vision.max_frames > 1)

    def _load(self, folder: Path) -> Any:
        from mlx_vlm.utils import load_model

        return load_model(folder)

    def _embed(
        self, ids: Tensor, patches: Tensor | None = None, grids: Tensor | None = None
    ) -> Any:
        """One prompt, as mlx-vlm's own batching embeds them one by one."""
        if patches is None or grids is None or not len(grids):
            return self._network.get_input_embeddings(_to_mlx(ids)).inputs_embeds
        with ExitStack() as stack:
            for name in REPAIRS.keys() & self.options.corrections:
                REPAIRS[name](self._network.vision_tower, stack)
            return self._network.get_input_embeddings(
                _to_mlx(ids),
                _to_mlx(patches.float()).astype(self._dtype),
                image_grid_hws=_to_mlx(grids),
            ).inputs_embeds

    def _prompts(self, inputs: Mapping[str, Tensor]) -> Iterator[Any]:
        config, patches = self.model.config, inputs.get("pixel_values")
        if patches is None or config.vision is None:
            yield self._embed(inputs["input_ids"])
            return
        grids = torch.tensor(checked_grids(inputs["grid_thws"], config.vision))
        ends = list(accumulate(token_counts(inputs["grid_thws"], config.vision), initial=0))
        first_patch = list(accumulate(grids.prod(1).tolist(), initial=0))
        # Its processors give stills as (h, w), but one array cannot hold those beside a clip.
        grids = grids[:, 1:] if (grids[:, 0] == 1).all() else grids
        placeholders = torch.full((1, ends[-1]), config.media_token_id or 0)
        first = 0
        for row in inputs.get("input_ids", placeholders):
            last = bisect_left(ends, ends[first] + int((row == config.media_token_id).sum()))
            pixels = patches[first_patch[first] : first_patch[last]]
            yield self._embed(row[None], pixels, grids[first:last])
            first = last

    def _forward(
        self, inputs: Mapping[str, Tensor], steps: list[tuple[int, int]], hooks: MlxHooks
    ) -> None:
        import mlx.core as mx
        from mlx_vlm.models.cache import make_prompt_cache

        embeddings, text = mx.concatenate(list(self._prompts(inputs))), self._network.language_model
        if not steps:
            del hooks.parts[f"{self.model.text_prefix}model.embed_tokens"]
            return
        ids, cache = _to_mlx(inputs["input_ids"]), make_prompt_cache(text)
        for start, stop in steps:
            output = text(ids[:, start:stop], inputs_embeds=embeddings[:, start:stop], cache=cache)
            hooks.keep("logits", output.logits)


def _to_mlx(tensor: Tensor) -> Any:
    import mlx.core as mx

    return mx.array((tensor if tensor.is_floating_point() else tensor.int()).cpu().numpy())
