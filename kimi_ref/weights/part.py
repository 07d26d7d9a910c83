"""A part of a model: some of its layers, or only its vision or its text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.limits import check_limit

# What PEFT, torch.compile, DDP, FSDP and recomputation add to a module's names.
_WRAPPERS = re.compile(
    r"^(base_model\.model\.|module\.)+|"
    r"(?<![^.])(base_layer|_orig_mod|_\w+_wrapped_module|modules_to_save\.\w+)\."
    r"|\.(_orig_mod|_\w+_wrapped_module)$"
)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def is_vision(name: str) -> bool:
    return name.startswith(("vision_tower", "mm_projector", "multi_modal_projector"))


def layer_of(name: str) -> int | None:
    """The decoder layer that a weight or tap belongs to."""
    match = re.match(r"(?:language_model\.)?model\.layers\.(\d+)", name)
    return int(match[1]) if match else None


def parse_ranges(text: str) -> list[int]:
    """'0-2,5' -> [0, 1, 2, 5]"""
    numbers: list[int] = []
    for piece in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", piece)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"layers: expected numbers and ranges such as 0-2,5, got {text!r}")
        check_limit("layers", int(match[2] or match[1]), "layers")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


def format_ranges(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] -> '0-2,5'"""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)


@dataclass(frozen=True)
class Part:
    layers: frozenset[int] | None = None  # decoder layers, without the embedding or the head
    only: str | None = None  # "vision" or "text"

    @classmethod
    def of(cls, config: Config, layers: str | Iterable[int] | None, only: str | None) -> "Part":
        if only not in (None, "vision", "text"):
            raise InputError(f"only: expected 'vision' or 'text', got {only!r}")
        if only == "vision" and (config.vision is None or layers is not None):
            raise InputError("only: 'vision' needs a model with a tower, and no decoder layers")
        if layers is None:
            return cls(None, only)
        chosen = frozenset(parse_ranges(layers) if isinstance(layers, str) else layers)
        if not chosen or not chosen <= set(range(config.text.layers)):
            raise InputError(f"layers: the model has layers 0-{config.text.layers - 1}")
        return cls(chosen, "text")

    @property
    def whole(self) -> bool:
        return self.only is None

    def holds(self, name: str) -> bool:
        """Whether a weight or tap belongs to this part."""
        if self.layers is not None:
            return layer_of(name) in self.layers
        return self.only is None or is_vision(name) == (self.only == "vision")
