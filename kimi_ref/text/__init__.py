"""The language model.

Axes: B batch, T new tokens, S keys (cached, then new), H heads, D width, E experts.
"""
