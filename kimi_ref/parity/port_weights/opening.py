"""Opens a port's weights, whatever holds them, as those of the source or of a pruned copy."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from kimi_ref.model import Kimi
from kimi_ref.weights.gguf.files import find_files, is_gguf
from kimi_ref.weights.gguf.reader import GgufWeights
from kimi_ref.weights.loading.foreign import open_foreign
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.names import with_experts
from kimi_ref.weights.part import Part

_EXPERT = re.compile(r"\.experts\.(\d{1,9})\.")


class Opened(NamedTuple):
    weights: Weights  # whose config is the source's, or has fewer experts
    is_checkpoint: bool  # it claims to be whole
    gguf: GgufWeights | None = None


def open_port(model: Kimi, given: Any, part: Part) -> Opened:
    if isinstance(given, str | os.PathLike) and is_gguf(path := Path(given).expanduser()):
        with_tower = bool(model.config.vision) and (part.whole or part.only == "vision")
        given = GgufWeights(model, *find_files(path, with_tower), part)
    if isinstance(given, GgufWeights):
        return Opened(Weights(str(given.where), given.config, given), False, given)
    weights, is_checkpoint = open_foreign(given, model.config, part)
    headers = weights.source.headers
    routers = {
        x.shape[0] for name, x in headers.items() if name.endswith(".gate.weight") and x.shape
    }
    if (pruned := with_experts(model.config, routers)) != model.config:
        # A router that has merely lost some rows leaves their experts behind.
        numbers = (int(found[1]) for found in map(_EXPERT.search, headers) if found)
        if max(numbers, default=0) < min(routers):
            weights, is_checkpoint = open_foreign(given, pruned, part)
    return Opened(weights, is_checkpoint)
