"""Compares a port's own weights with the source's."""

from kimi_ref.parity.port_weights.compare import WeightResult, compare_weights
from kimi_ref.parity.port_weights.conversion import Comparison

__all__ = ["Comparison", "WeightResult", "compare_weights"]
