"""A public import path; the code is in `parity/taps/`."""

from kimi_ref.parity.taps.probing import probing_inputs

__all__ = ["probing_inputs"]
