"""From `config.json` and checkpoints, or from a seed, to a model."""
