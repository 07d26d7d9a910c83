"""For kernel authors: Hypothesis strategies, and checks against the golden functions."""

from kimi_ref.testing.model_configs import configs, presets

__all__ = ["configs", "presets"]
