"""The backend that every graph runtime is, once it can load and call one graph."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from kimi_ref.backends.base import TAKEN, Backend, Capabilities, Options, refuse_other_inputs
from kimi_ref.backends.checking.reproduction import runnable_inputs
from kimi_ref.backends.graphs.artifact import open_artifact
from kimi_ref.backends.graphs.graph import ExportedGraph, GraphFile, Named
from kimi_ref.backends.graphs.growing_cache import GrowingCacheText, takes_cache
from kimi_ref.backends.graphs.static_cache import StaticCacheText, has_static_cache
from kimi_ref.backends.graphs.text import TextRequest
from kimi_ref.backends.graphs.vision import Tower
from kimi_ref.errors import InputError
from kimi_ref.export import Manifest, export
from kimi_ref.export.manifest import fingerprint
from kimi_ref.export.toolchains import toolchain
from kimi_ref.files import refuse_lfs_pointer
from kimi_ref.model import Kimi
from kimi_ref.parity.probes.combined import probing_inputs
from kimi_ref.text.prompt import merge_media
from kimi_ref.vision.geometry import token_counts


def _role(graph: Named) -> str:
    if "pixel_values" in graph.inputs:
        return "vision"
    if graph.outputs == ["inputs_embeds"] and list(graph.inputs) == ["input_ids"]:
        return "embedding"
    if has_static_cache(graph):
        return "decoder"
    if "input_ids" in graph.inputs or "inputs_embeds" in graph.inputs:
        return "decode" if takes_cache(graph) else "prefill"
    if graph.path.stem.endswith("lm_head") and len(graph.inputs) == len(graph.outputs) == 1:
        return "head"
    raise InputError(
        f"{graph.path}: cannot supply the input {', '.join(graph.graph.inputs)}. A name map must "
        "tie one input to pixel_values, input_ids or inputs_embeds"
    )


class GraphBackend(Backend):
    format: ClassVar[str]  # of the export that it runs
    graph: ClassVar[type[ExportedGraph]]

    def __init__(
        self, model: Kimi, artifact: Path | None = None, options: Options | None = None
    ) -> None:
        super().__init__(model, artifact, options)
        path = self._export() if artifact is None else Path(artifact)
        files, manifest = open_artifact(path, self.readable())
        if manifest:
            self._check_weights(path, files, manifest)
            self.precision = manifest.precision
        graphs = self._by_role(files)
        self.embedding = graphs.get("embedding")
        self.tower = Tower(model, graphs["vision"]) if "vision" in graphs else None
        self.text: StaticCacheText | GrowingCacheText | None = None
        if "decoder" in graphs:
            max_tokens = manifest.max_tokens if manifest else None
            self.text = StaticCacheText(model, graphs["decoder"], max_tokens)
        elif "prefill" in graphs or "decode" in graphs:
            self.text = GrowingCacheText(model, *map(graphs.get, ("prefill", "decode", "head")))
        elif "head" in graphs:
            raise InputError(f"{graphs['head'].path}: a head needs the prefill graph beside it")
        self.capabilities = (
            self.text.capabilities if self.text else Capabilities(text=bool(self.embedding))
        )
        if self.tower:
            if self.text and not self.text.takes_embeddings:
                raise InputError(
                    f"{path}: no text graph takes the vision graph's result as inputs_embeds; "
                    "check them one at a time"
                )
            bound = self.tower.graph.bound("pixel_values", 0)
            self.capabilities = replace(
                self.capabilities,
                images=True,
                clips=self.tower.config.max_frames > 1,
                max_patches=manifest.max_patches if manifest else bound,
            )

    @classmethod
    def readable(cls) -> tuple[str, ...]:
        """The suffixes that it can run, in order of preference."""
        return cls.suffixes

    def _export(self) -> Path:
        """With taps, and no larger than the shapes that `check` tries call for."""
        self._scratch = tempfile.TemporaryDirectory(prefix="kimi-ref-")
        export(
            self.model,
            folder := Path(self._scratch.name) / "export",
            self.format,
            taps=True,
            precision=self.options.precision or "float32",
            chunk=4,
            max_tokens=probing_inputs(self.model.config)["input_ids"].shape[1] + 128,
        )
        return folder

    def _check_weights(self, artifact: Path, files: list[GraphFile], manifest: Manifest) -> None:
        halves = {"vision" if file.path.stem == "vision" else "text" for file in files}
        for half, digest in manifest.weights.items():
            if half in halves and fingerprint(self.model, half) != digest:
                raise InputError(
                    f"{artifact}: was exported from other weights ({manifest.source or 'unnamed'}):"
                    f" its {half} half is not this model's. Check the source and its seed"
                )

    def _load(self, file: GraphFile) -> Named:
        try:
            refuse_lfs_pointer(file.path)
            with toolchain():
                return Named(self.graph(file), file.path, self.options.names)
        except InputError:
            raise
        except Exception as error:  # each runtime has its own kinds
            cause = " ".join(str(error).split())[:400] or type(error).__name__
            raise InputError(f"{file.path}: {self.name} cannot load it: {cause}") from error

    def _by_role(self, files: list[GraphFile]) -> dict[str, Named]:
        loaded = [self._load(file) for file in files]
        present = {name for one in loaded for name in (*one.graph.inputs, *one.graph.outputs)}
        if stray := [name for name in self.options.names if name not in present]:
            raise InputError(
                f"names: no graph has {', '.join(stray)}; there are {', '.join(sorted(present))}"
            )
        graphs: dict[str, Named] = {}
        for graph in loaded:
            if (other := graphs.setdefault(role := _role(graph), graph)) is not graph:
                raise InputError(f"{graph.path}: is a {role} graph, and so is {other.path.name}")
        if "decoder" in graphs and (other_kind := graphs.keys() & {"prefill", "decode", "head"}):
            path = graphs[min(other_kind)].path
            raise InputError(f"{path}: does not go with {graphs['decoder'].path.name}")
        return graphs

    def _features(self, taps: Mapping[str, Tensor], grid_thws: Tensor) -> Tensor | None:
        """What goes into the prompt, unless the tower's result is absent or misshapen."""
        assert self.tower
        name = self.tower.config.projector_name
        rows = sum(token_counts(grid_thws, self.tower.config))
        result = taps.get(name, taps.get("vision_tower"))
        if result is None or len(result) != rows:
            return None
        # transformers exports no projector, so ours stands in.
        return result if name in taps else self.model.projector(result.to(self.model.like))

    def fitted(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A lone decode graph needs a step: the prompt's last token, or its only one again."""
        inputs = dict(inputs)
        only_decodes = isinstance(self.text, GrowingCacheText) and self.text.prefill is None
        if only_decodes and "input_ids" in inputs and len(inputs.get("step_lengths", ())) < 2:
            if inputs["input_ids"].shape[1] == 1:
                per_token = inputs.keys() & {"input_ids", "attention_mask"}
                inputs |= {name: inputs[name].repeat(1, 2) for name in per_token}
            inputs["step_lengths"] = torch.tensor([inputs["input_ids"].shape[1] - 1, 1])
        return inputs

    @torch.no_grad()
    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs = runnable_inputs(self, inputs)
        refuse_other_inputs(self.name, inputs)
        ids, pixel_values, grid_thws, mask, steps = map(inputs.get, TAKEN)
        taps: dict[str, Tensor] = {}
        if self.tower and pixel_values is not None and grid_thws is not None:
            taps |= self.tower.run(pixel_values, grid_thws)
        if ids is None or not self.capabilities.text:
            return taps
        if self.embedding:
            embeddings = self.embedding({"input_ids": ids})["inputs_embeds"]
            taps[f"{self.model.text_prefix}model.embed_tokens"] = embeddings
        else:
            embeddings = self.model.embed(ids, None, None)
        if self.text is None:
            return taps
        if grid_thws is not None:
            if (features := self._features(taps, grid_thws)) is None:
                return taps
            prompt = self.model.plan(ids, None, grid_thws, mask).prompt
            assert prompt
            embeddings = merge_media(embeddings, features.to(embeddings), prompt.source.cpu())
        mask = torch.ones_like(ids) if mask is None else mask.long()
        lengths = [ids.shape[1]] if steps is None else steps.tolist()
        return taps | self.text.run(TextRequest(ids, embeddings, mask, lengths))
