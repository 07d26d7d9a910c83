"""From a checkpoint or a seed to a model."""
