"""Which of a model's own names the recorder keeps."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.entry import is_media
from kimi_ref.parity.dumps.names import NameMap
from kimi_ref.weights.part import parse_ranges

# Outside the numbered layers, a layer and its children, and what routers choose.
STANDARD = re.compile(r"((?!\.\d+\.).)*(\.\d+\.\w+)?|.*\.topk_(idx|weight)")
# What drafters read: the stream after each layer and as the next one reads it, and the final norm.
DRAFTER = re.compile(r"(.*\.)?(layers\.\d+(\.input_layernorm\.input)?|model\.norm(\.input)?)")
NAMED_SETS = {"standard", "all", "drafter"}
_IN_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)(\.)?")


def _block_size(model: nn.Module) -> int | None:
    """Of attention residuals: from a config like Moonshot's, or from the golden model's."""
    for config in (getattr(module, "config", None) for module in model.modules()):
        golden = getattr(getattr(config, "text", None), "block_size", None)
        if size := getattr(config, "attn_res_block_size", golden):
            return size
    return None


class Selection:
    def __init__(
        self, model: nn.Module, globs: list[str], names: NameMap, layers: str | Iterable[int] | None
    ) -> None:
        self.globs, self.names, self.layers = globs, names, None
        if layers is None:
            return
        self.layers = set(parse_ranges(layers) if isinstance(layers, str) else layers)
        found = (_IN_LAYER.search(name) for name, _ in model.named_modules() if not is_media(name))
        present = {int(match[1]) for match in found if match}
        if not self.layers or not self.layers <= present:
            raise InputError(f"layers: expected some of the model's {len(present)}, from 0")
        # A layer reads the one before it and, with attention residuals, each earlier block's last.
        size = _block_size(model) or len(present) + 1
        self._feeding = {n - 1 for n in (*self.layers, *range(size, max(self.layers), size))}

    def in_layers(self, name: str) -> bool:
        """Whether it is in the chosen layers, or is something that they are computed from."""
        if self.layers is None or is_media(name):
            return True
        if not (match := _IN_LAYER.search(name)):
            return False
        return int(match[1]) in self.layers or (int(match[1]) in self._feeding and not match[2])

    def has_weight(self, name: str) -> bool:
        match = None if is_media(name) else _IN_LAYER.search(name)
        return self.layers is None or bool(match and int(match[1]) in self.layers)

    def _matches(self, glob: str, name: str) -> bool:
        if glob in ("standard", "all") and self.names.asks_for(name):
            return True
        if glob == "drafter":
            return bool(DRAFTER.fullmatch(name))
        if name.endswith(".input") and not glob.endswith(".input"):
            return False
        if glob == "standard":  # the wrapper's output is the logits again
            return bool(STANDARD.fullmatch(name)) and name != "language_model"
        return glob == "all" or fnmatchcase(name, glob)

    def selects(self, name: str) -> bool:
        """Whatever the name map says."""
        return self.in_layers(name) and any(self._matches(glob, name) for glob in self.globs)

    def wants(self, name: str) -> bool:
        if self.names.sets_aside(name) or not self.in_layers(name):
            return False
        if ":" in name:  # a module's further outputs mean something only to a name map
            return self.names.asks_for(name) and (
                self.wants(name.partition(":")[0])
                or bool({"standard", "all"} & {*self.globs})
                or (name.startswith("logits:") and "drafter" in self.globs)
            )
        return self.selects(name)
