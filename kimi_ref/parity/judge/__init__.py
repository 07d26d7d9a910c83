"""Is an error within what round-off can do? It sees only tensors, and never runs a model."""
