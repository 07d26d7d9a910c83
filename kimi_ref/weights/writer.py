"""A public import path; the code is in `weights/writing/`."""

from kimi_ref.weights.writing.writer import write_checkpoint

__all__ = ["write_checkpoint"]
