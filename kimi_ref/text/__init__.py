"""The language model. Start at `decoder`, then `mla` or `kda` for attention, and `moe`.

Axes: B batch, T new tokens, S keys (the cached tokens, then the new), H heads, D the model's width,
K and V the width of a head's keys and values, E experts, N tokens of the whole batch.
"""
