"""A verdict from the model's outputs alone: logits, or the log-probabilities of a few tokens."""
