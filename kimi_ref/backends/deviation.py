"""A known way in which a backend departs from the release, and how to see past it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kimi_ref.config import Config


@dataclass(frozen=True)
class Deviation:
    """The judge is never told of these. They serve the docs, and tests that undo all but one."""

    name: str
    releases: tuple[str, ...]
    summary: str
    # The named settings that make the golden model do the same. Without them, the backend
    # repairs itself when the deviation is among its `Options.corrections`.
    settings: Callable[[Config], dict[str, Any]] | None = None


def embedded_pads(*releases: str) -> Deviation:
    summary = "an unmasked pad token keeps its embedding in a prompt with media"
    return Deviation("pad-embedding", releases, summary, lambda _: {"zero_pad_embeddings": False})
