"""Real backends and exported graphs, each turned into traces for the judge."""
