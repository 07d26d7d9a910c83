"""A backend's tensors, however they were saved, as one lazy mapping."""

from kimi_ref.parity.dumps.dump import Dump, MalformedTensor, open_dump

__all__ = ["Dump", "MalformedTensor", "open_dump"]
