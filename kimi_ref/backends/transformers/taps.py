"""Which of transformers' modules the backend records, and its cache as taps."""

import re
from typing import Any

from torch import Tensor, nn

from kimi_ref.backends.graphs.transformers_cache import as_taps, cache_fields
from kimi_ref.model import Kimi
from kimi_ref.parity.dumps.engines import TRANSFORMERS_TOWER
from kimi_ref.parity.run.taps import tap_table
from kimi_ref.weights.loading.dialects import respeller

# The inputs of these are the outputs of attention, KDA's core, the activations and the merge of
# media, none of which is a module.
_TAPPED_INPUTS = re.compile(r".*\.(wo|o_proj|o_norm|down_proj|fc1|layers\.0)")


def name_map(network: nn.Module, model: Kimi) -> dict[str, str | None]:
    """For `record`: every module that has a tap, and none of the others."""
    table, respell = tap_table(model.config), respeller(model.config)
    names: dict[str, str | None] = {}
    for path, _ in network.named_modules():
        tap = respell(path)
        ends = ["", ".topk_idx", ".topk_weight"]
        ends += [".input"] if _TAPPED_INPUTS.fullmatch(tap) else []
        names |= {path + end: tap + end if tap + end in table else None for end in ends}
    # These two only repeat the final norm and the logits.
    return names | TRANSFORMERS_TOWER | {"model": None, "lm_head": None}


def cache_taps(cache: Any, model: Kimi) -> dict[str, Tensor]:
    tensors = {}
    for name, (layer, field) in cache_fields(model.config.text).items():
        value = getattr(cache.layers[layer], field)
        tensors[name] = value[0] if layer in model.config.text.kda_layers else value
    return as_taps(tensors, model)
