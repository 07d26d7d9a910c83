"""Forward hooks on transformers' models, under the golden model's names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.backends.graphs.transformers_cache import as_taps, cache_names
from kimi_ref.model import Kimi
from kimi_ref.parity.taps.table import tap_table

_RENAMES = {
    r"^model\.language_model": "language_model.model",
    r"^model\.(?=vision_tower|mm_projector)": "",
    r"^vision_tower\.layers": "vision_tower.encoder.blocks",
    r"^vision_tower\.final": "vision_tower.encoder.final",
    r"\.attn\.proj$": ".wo",
    r"\.(norm|fc)1$": r".\g<1>0",
    r"\.(norm|fc)2$": r".\g<1>1",
    r"\.in_proj$": ".proj.0",
    r"projector\.act$": "projector.proj.1",
    r"\.out_proj$": ".proj.2",
    r"\.forget_gate\.": ".",
    r"^lm_head$": "logits",
}
# These are what attention, KDA's core, the activations and the merge of media give.
_INPUTS = re.compile(r".*\.(wo|o_proj|o_norm|down_proj|fc1|layers\.0)")


def golden_path(path: str, model: Kimi) -> str:
    for pattern, replacement in _RENAMES.items():
        path = re.sub(pattern, replacement, path)
    if layer := re.match(r"(.*model\.layers\.(\d+)\.)mlp\b(.*)", path):
        layers = model.decoder.layers[int(layer[2]) :]
        return f"{layer[1]}{layers[0].feed_forward_name}{layer[3]}" if layers else path
    return path


class Recorder:
    """Collects each call's outputs, to join them over the steps and over the items."""

    def __init__(self, model: Kimi) -> None:
        self.model, self.table = model, tap_table(model.config)
        self.parts: dict[str, list[Tensor]] = defaultdict(list)

    def _keep(self, name: str, value: Tensor) -> None:
        if name in self.table:
            self.parts[name].append(value.clone())

    def _after(self, name: str, _: nn.Module, args: Any, output: Any) -> None:
        if _INPUTS.fullmatch(name):
            self._keep(f"{name}.input", args[0])
        if name.endswith(".gate"):
            self._keep(f"{name}.topk_weight", output[1])
            self._keep(f"{name}.topk_idx", output[2])
        elif name == "vision_tower":
            self._keep(name, output.pooler_output)
        elif isinstance(output, Tensor | tuple):
            self._keep(name, output[0] if isinstance(output, tuple) else output)

    @contextmanager
    def attached(self, network: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, module in network.named_modules():
                after = partial(self._after, golden_path(path, self.model))
                hooks.enter_context(module.register_forward_hook(after))
            yield

    def text_taps(self, batch: int, steps: list[int]) -> dict[str, Tensor]:
        taps = {}
        for name, parts in self.parts.items():
            if self.table[name].rows not in ("patches", "merged"):
                parts = [x.unflatten(0, (batch, -1)) if x.ndim == 2 else x for x in parts]
                if name.endswith("kv_b_proj"):  # it is given the cached tokens again at each step
                    parts = [x[:, 0, -n:] for x, n in zip(parts, steps, strict=True)]
                taps[name] = torch.cat(parts, dim=1)
        return taps

    def vision_taps(self, order: dict[str, Tensor]) -> dict[str, Tensor]:
        """`order` gives, for each kind of row, the order in which the rows were computed."""
        return {
            name: torch.cat(parts)[order[rows].argsort()].reshape(-1, *self.table[name].shape)
            for name, parts in self.parts.items()
            if (rows := self.table[name].rows) in order
        }


def cache_taps(cache: Any, model: Kimi) -> dict[str, Tensor]:
    tensors = {}
    for name in cache_names(model.config.text):
        _, _, layer, field, *indexed = name.split(".")
        value = getattr(cache.layers[int(layer)], field)
        tensors[name] = value[0] if indexed else value
    return as_taps(tensors, model)
