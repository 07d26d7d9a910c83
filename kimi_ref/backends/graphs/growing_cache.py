"""Driving transformers' text graphs: a prefill, then a decode graph whose cache grows."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from kimi_ref.backends.base import Capabilities
from kimi_ref.backends.graphs.graph import Named
from kimi_ref.backends.graphs.text import TextRequest, by_token, join, text_taps
from kimi_ref.backends.graphs.transformers_cache import as_taps, cache_fields, counters, from_golden
from kimi_ref.model import Kimi

_GIVEN = ("input_ids", "inputs_embeds", "position_ids", "cache_position", "attention_mask")


def takes_cache(graph: Named) -> bool:
    return any(name.startswith("cache.") and "length" not in name for name in graph.inputs)


def _token_input(graph: Named) -> str:
    return "inputs_embeds" if "inputs_embeds" in graph.inputs else "input_ids"


class GrowingCacheText:
    """Any of the graphs may be absent. Without a prefill, the golden model fills the cache."""

    def __init__(
        self, model: Kimi, prefill: Named | None, decode: Named | None, head: Named | None
    ) -> None:
        self.model, self.prefill, self.decode, self.head = model, prefill, decode, head
        self.cache = list(cache_fields(model.config.text))
        graphs = [graph for graph in (prefill, decode) if graph]
        supplied = [*_GIVEN, *counters(model.config.text, 0), *self.cache]
        for graph in graphs:
            graph.require(supplied, "a text graph")
        self.taps = {graph: text_taps(model, graph, supplied) for graph in graphs}
        self.takes_embeddings = prefill is not None and "inputs_embeds" in prefill.inputs
        batches = all(graph.size(_token_input(graph), 0) != 1 for graph in graphs)
        bounds = [prefill.bound(_token_input(prefill), 1)] if prefill else []
        if decode:
            cached = (decode.bound(name, 2) for name in decode.inputs if name.endswith(".keys"))
            bounds += [tokens + 1 for tokens in cached if tokens]
        self.capabilities = Capabilities(
            batches=batches,
            padding=batches and all("attention_mask" in graph.inputs for graph in graphs),
            steps=decode is not None,
            chunks=decode is not None and decode.size(_token_input(decode), 1) != 1,
            max_tokens=min(filter(None, bounds), default=None),
        )

    def _call(
        self, graph: Named, request: TextRequest, start: int, end: int, cache: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """One step -> its taps and the new cache."""
        mask = request.attention_mask[:, :end]
        outputs = graph(
            {
                "input_ids": request.input_ids[:, start:end],
                "inputs_embeds": request.inputs_embeds[:, start:end],
                "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, start:],
                "cache_position": torch.arange(start, end),
                "attention_mask": mask,
                **counters(self.model.config.text, start),
                **cache,
            }
        )
        taps = {tap: by_token(outputs[name], len(mask)) for name, tap in self.taps[graph].items()}
        hidden = taps.get(f"{self.model.text_prefix}model.norm")
        if self.head and hidden is not None and "logits" not in taps:
            (taps["logits"],) = self.head(dict.fromkeys(self.head.inputs, hidden)).values()
        return taps, {name: value for name, value in outputs.items() if name.startswith("cache.")}

    def _golden_cache(self, request: TextRequest, end: int) -> dict[str, Tensor]:
        embeddings, mask = request.inputs_embeds[:, :end], request.attention_mask[:, :end]
        cache = self.model(inputs_embeds=embeddings, attention_mask=mask).cache
        return from_golden(cache, self.model.config.text)

    def run(self, request: TextRequest) -> dict[str, Tensor]:
        (_, prompt), *steps = pairwise(accumulate(request.step_lengths, initial=0))
        first, cache = (
            self._call(self.prefill, request, 0, prompt, {}) if self.prefill else ({}, {})
        )
        later = []
        for start, end in steps:
            assert self.decode
            if not set(self.cache) <= set(cache):
                cache = self._golden_cache(request, start)
            taps, cache = self._call(self.decode, request, start, end, cache)
            later.append(taps)
        taps = join([first, *later])
        if later and "logits" not in first and "logits" in later[0]:
            taps["logits"] = join(later)["logits"]
            taps["logit_positions"] = torch.arange(prompt, steps[-1][1])
        # What a cache holds after padding is each implementation's own choice.
        if request.attention_mask.all():
            taps |= as_taps(cache, self.model)
        return taps
