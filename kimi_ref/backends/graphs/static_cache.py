"""Driving our decoder: a fixed chunk of tokens per call, over a cache of fixed size."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_ref.backends.base import Capabilities
from kimi_ref.backends.graphs.graph import Named
from kimi_ref.backends.graphs.text import TextRequest, by_token, cache_tap, join, text_taps
from kimi_ref.errors import InputError
from kimi_ref.export.graphs import UPDATED, empty_cache
from kimi_ref.limits import check_limit
from kimi_ref.model import Kimi
from kimi_ref.parity.run.taps import tap_table


def has_static_cache(graph: Named) -> bool:
    return "cache.0.state" in graph.inputs or "cache.0.latent" in graph.inputs


class StaticCacheText:
    takes_embeddings = True

    def __init__(self, model: Kimi, graph: Named, max_tokens: int | None) -> None:
        self.model, self.graph, self.config = model, graph, model.config.text
        self.cache = list(empty_cache(self.config, 0, torch.float32))
        graph.require(["inputs_embeds", "cache_position", *self.cache], "a static-cache decoder")
        updated = {UPDATED + name for name in self.cache}
        needed = {"inputs_embeds", "cache_position", *self.cache} - set(graph.inputs)
        if absent := needed | (updated - set(graph.outputs)):
            raise InputError(f"{graph.path}: this model's decoder would have {min(absent)}")
        self.taps = text_taps(model, graph, updated)
        latent = next((name for name in self.cache if name.endswith("latent")), None)
        chunk, slots = graph.size("inputs_embeds", 1), latent and graph.size(latent, 1)
        if not chunk or (latent and not slots):
            raise InputError(f"{graph.path}: its chunk and its cache must have fixed sizes")
        self.chunk, self.slots = chunk, int(slots or 0)
        check_limit(graph.path, self.slots + chunk, "tokens")
        self.capabilities = Capabilities(
            steps=True, chunks=True, max_tokens=self.slots or max_tokens
        )

    def run(self, request: TextRequest) -> dict[str, Tensor]:
        cache = empty_cache(self.config, self.slots, torch.float32)
        calls = []
        for first, last in pairwise(accumulate(request.step_lengths, initial=0)):
            for start in range(first, last, self.chunk):
                end = min(start + self.chunk, last)
                padding = self.chunk - (end - start)
                chunk = {
                    "inputs_embeds": F.pad(request.inputs_embeds[:, start:end], (0, 0, 0, padding)),
                    "cache_position": F.pad(torch.arange(start, end), (0, padding), value=-1),
                }
                outputs = self.graph(chunk | cache)
                cache = {name: outputs[UPDATED + name] for name in self.cache}
                # Only the padding is cut, so that surplus or missing rows still show.
                real = slice(None, -padding or None)
                calls.append(
                    {tap: by_token(outputs[n], 1)[:, real] for n, tap in self.taps.items()}
                )
        # Without taps, the steps judge the cache: it holds the round-off of all earlier layers.
        if len(self.taps) == 1:
            return join(calls)
        return join(calls) | self._cache_taps(cache, request.input_ids.shape[1])

    def _cache_taps(self, cache: dict[str, Tensor], tokens: int) -> dict[str, Tensor]:
        table, taps = tap_table(self.model.config), {}
        for name, value in cache.items():
            if tap := table.get(cache_tap(self.model, *name.split(".")[1:])):
                taps[tap.name] = value[:, :tokens] if tap.rows == "tokens" else value
        return taps
