"""A backend's tensors, however they were saved, as one lazy mapping."""

from kimi_ref.parity.dumps.dump import Dump, open_dump

__all__ = ["Dump", "open_dump"]
