"""A public import path; the code is in `parity/judge/`."""

from kimi_ref.parity.judge.replay import row_errors

__all__ = ["row_errors"]
