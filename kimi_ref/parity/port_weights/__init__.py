"""Compares a port's own weights with the source's."""

from kimi_ref.parity.port_weights.compare import WeightResult, compare_weights

__all__ = ["WeightResult", "compare_weights"]
