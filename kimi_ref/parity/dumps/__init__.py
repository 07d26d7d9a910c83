"""A backend's tensors, however they were saved, as one lazy mapping."""

from kimi_ref.parity.dumps.dump import Dump, MalformedTensor, open_dump
from kimi_ref.parity.dumps.inference import with_inferred_names

__all__ = ["Dump", "MalformedTensor", "open_dump", "with_inferred_names"]
