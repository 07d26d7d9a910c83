"""The three graphs, as thin modules around the golden modules."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from kimi_ref.common.precision import wide
from kimi_ref.config import TextConfig
from kimi_ref.model import Kimi
from kimi_ref.parity.run.taps import Tap, hook
from kimi_ref.text.cache import Cache, KDACache, MLACache
from kimi_ref.text.layout import Layout
from kimi_ref.vision.geometry import Geometry, plan_geometry

CACHE, UPDATED = "cache.", "updated_"


def empty_cache(config: TextConfig, slots: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """The decoder's cache inputs before its first call: `cache.<layer>.<field>`."""
    cache = {}
    for layer in range(config.layers):
        shapes: dict[str, tuple[int, ...]]
        if (kda := config.kda) and layer in config.kda_layers:
            shapes = {"state": (kda.heads, kda.head_dim, kda.head_dim)}
            shapes |= dict.fromkeys(
                KDACache._fields[1:], (kda.conv_width - 1, kda.heads * kda.head_dim)
            )
        else:
            shapes = {"latent": (slots, config.mla.kv_rank)}
            shapes["shared_key"] = slots, config.mla.rope_dim
            if config.indexer and layer in config.sparse_layers:
                shapes["index_keys"] = slots, config.indexer.head_dim
        for field, shape in shapes.items():
            zeros = torch.zeros(1, *shape, dtype=wide(dtype) if field == "state" else dtype)
            cache[f"{CACHE}{layer}.{field}"] = zeros
    return cache


class _SkipIdleCasts(TorchFunctionMode):
    """The golden model's casts for 16 bits would be a quarter of a float32 graph's nodes."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.to and not kwargs and len(args) == 2 and args[1] is args[0].dtype:
            return args[0]
        return func(*args, **(kwargs or {}))


class GraphModule(nn.Module):
    """Takes a dict like `examples`, and returns a dict of `outputs`."""

    examples: dict[str, Tensor]
    outputs: list[str]
    dynamic_shapes: tuple[dict[str, dict[int, Any]]] | None = None

    def __init__(self, model: Kimi, taps: Sequence[Tap]) -> None:
        super().__init__()
        self.hooks = {tap.name: partial(hook, model, tap) for tap in taps}

    @contextmanager
    def recording(self) -> Iterator[dict[str, Tensor]]:
        taps: dict[str, Tensor] = {}
        with ExitStack() as hooked:
            for name, attach in self.hooks.items():
                hooked.enter_context(attach(partial(taps.setdefault, name)))
            yield taps

    def compute(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        raise NotImplementedError

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        with _SkipIdleCasts():
            results = self.compute(inputs)
        return {name: results[name] for name in self.outputs}

    def trace(self) -> ExportedProgram:
        program = torch.export.export(self, (self.examples,), dynamic_shapes=self.dynamic_shapes)
        program.graph.eliminate_dead_code()
        program.graph_module.recompile()
        return program


class VisionGraph(GraphModule):
    """Patches and their `Geometry` -> features [M, text width]."""

    def __init__(
        self, model: Kimi, taps: Sequence[Tap], dtype: torch.dtype, max_patches: int | None
    ) -> None:
        super().__init__(model, taps)
        config = model.config.vision
        assert config
        self.tower, self.projector = model.vision_tower, model.projector
        rows, columns = config.merge_size
        # Two tokens: the tracer takes a size of 1 for a constant.
        geometry = plan_geometry(torch.tensor([[1, rows, columns]] * 2), config, dtype)
        size = config.patch_size
        pixels = torch.zeros(len(geometry.item), 3, size, size, dtype=dtype)
        self.examples = {"pixel_values": pixels, **geometry._asdict()}
        self.outputs = ["image_features", *self.hooks]
        patches = Dim("patches", max=max_patches)
        tokens = Dim("media_tokens", max=max_patches and max_patches // (rows * columns))
        axes = {name: {0: tokens if "merge" in name else patches} for name in self.examples}
        self.dynamic_shapes = (axes,)

    def compute(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        geometry = Geometry(*(inputs[field] for field in Geometry._fields))
        with self.recording() as taps:
            features = self.projector(self.tower(inputs["pixel_values"], geometry))
        return {"image_features": features, **taps}


class EmbeddingGraph(GraphModule):
    """input_ids [1, T] -> inputs_embeds [1, T, D]."""

    def __init__(self, model: Kimi, max_tokens: int) -> None:
        super().__init__(model, ())
        self.embed_tokens = model.decoder.embed_tokens
        del model.decoder.embed_tokens  # or the decoder's file would hold the table too
        self.examples = {"input_ids": torch.zeros(1, 2, dtype=torch.long)}
        self.outputs = ["inputs_embeds"]
        self.dynamic_shapes = ({"input_ids": {1: Dim("tokens", max=max_tokens)}},)

    def compute(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"inputs_embeds": self.embed_tokens(inputs["input_ids"])}


class DecoderGraph(GraphModule):
    """One chunk of C tokens over a static cache of S slots; every shape is fixed.

    inputs_embeds [1, C, D]; cache_position [C], consecutive, then -1 on padding
    -> logits [1, C, vocabulary], NaN past the last slot, and the updated cache.
    """

    def __init__(
        self, model: Kimi, taps: Sequence[Tap], dtype: torch.dtype, chunk: int, max_tokens: int
    ) -> None:
        super().__init__(model, taps)
        self.decoder, self.head = model.decoder, model.head
        self.config, self.slots = model.config.text, max_tokens
        cache = empty_cache(self.config, max_tokens, dtype)
        self.examples = {
            "inputs_embeds": torch.zeros(1, chunk, self.config.width, dtype=dtype),
            "cache_position": torch.arange(chunk),
            **cache,
        }
        self.outputs = ["logits", *(UPDATED + name for name in cache), *self.hooks]

    def _past(self, inputs: Mapping[str, Tensor], layer: int) -> Any:
        kind: Any = KDACache if layer in self.config.kda_layers else MLACache
        return kind(*(inputs.get(f"{CACHE}{layer}.{field}") for field in kind._fields))

    def compute(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        position = inputs["cache_position"]
        start, real, slots = position[:1], position >= 0, torch.arange(self.slots)
        # The golden model appends the chunk to the whole cache, whose free slots are padding.
        sequences = torch.cat([(slots < start).long(), real.long()]) - 1
        layout = Layout((position * real.long())[None], sequences[None])
        past = tuple(self._past(inputs, layer) for layer in range(self.config.layers))
        with self.recording() as taps:
            hidden, cache = self.decoder(inputs["inputs_embeds"], layout, Cache(layout, past))
            logits = self.head(hidden)
        results = {"logits": logits.masked_fill(position[:, None] >= self.slots, torch.nan)}

        written = (slots >= start) & (slots < start + real.long().sum())
        source = torch.where(written, slots - start + self.slots, slots)
        for layer, state in enumerate(cache.layers):
            for field, value in state._asdict().items():
                if value is not None:
                    kept = value.index_select(1, source) if isinstance(state, MLACache) else value
                    results[f"{UPDATED}{CACHE}{layer}.{field}"] = kept
        for tap, value in taps.items():
            if tap.endswith("indexer.topk_idx"):  # as positions, like the keys in the cache
                value = torch.where(value >= self.slots, value - self.slots + start, value)
            results[tap] = value
        return results
