"""A running server, judged by the log-probabilities in its replies."""
