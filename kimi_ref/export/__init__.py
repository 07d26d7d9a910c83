"""The golden model as three graphs for on-device runtimes: vision, embedding and decoder."""

from kimi_ref.export.graphs import empty_cache
from kimi_ref.export.manifest import Manifest
from kimi_ref.export.writer import export

__all__ = ["Manifest", "empty_cache", "export"]
